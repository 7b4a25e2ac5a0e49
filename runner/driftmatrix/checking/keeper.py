"""Saves what a cell was asked to keep of live, in the run's folder."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path

from driftmatrix.errors import RouteError
from driftmatrix.explain.case import Case
from driftmatrix.explain.operators import Inspection
from driftmatrix.kv.file import write_kv_file
from driftmatrix.plan.cell import Cell
from driftmatrix.trace import Request, Trace
from driftmatrix.trace.file import write_trace_file


@dataclass(frozen=True)
class Keeper:
    cell: Cell
    cell_id: str
    out: Path
    _written: defaultdict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    _with_activations: set[int] = field(default_factory=set)
    _indices: dict[Hashable, int] = field(default_factory=dict)
    _kept: dict[int, dict[str, object]] = field(default_factory=dict)

    def case(self, case: Case) -> dict[str, object]:
        """Returns the fields of the request's record that name the files."""
        index, request, live = self._index(case), case.request, case.live
        if index in self._kept:  # the cell is checked again, at another precision
            return self._kept[index]
        fields = self._kept[index] = {}
        if self.cell.keep_kv and live.produced:
            path = Path("kv", f"{self.cell_id}-{index}.safetensors")
            write_kv_file(self.out / path, live.produced.kv, request.ids, live.produced.logits, self.cell.model)
            fields["kv_file"] = path.as_posix()
        if self.cell.keep_traces:
            fields["trace_files"] = [self.trace(index, request, live)]
        return fields

    def inspected(self, case: Case, inspection: Inspection) -> dict[str, object]:
        """A run that was made only to show its activations is kept too, if they were asked for or show a fault."""
        index = self._index(case)
        is_wanted = self.cell.activations is True or inspection.faults or case.judgement.verdict == "drift"
        keeps = self.cell.keep_traces or (self.cell.engine.is_held and inspection.faults)  # for a reproducer
        if not (keeps and case.live.activations and is_wanted):
            return {}
        if index not in self._with_activations:
            self.trace(index, case.request, case.live)
        return {"trace_files": self._written[index]}

    def _index(self, case: Case) -> int:
        """The request's place in the cell. One that was added for more evidence comes after all others."""
        if (key := (case.request.name, case.request.ids[:64])) not in self._indices:
            own, taken = case.requests.index(case.request), self._indices.values()
            self._indices[key] = max(taken) + 1 if own in taken else own
        return self._indices[key]

    def trace(self, index: int, request: Request, trace: Trace) -> str:
        """A repeat that differs from the earlier ones gets a file of its own."""
        if trace.tokens is None:
            raise RouteError("keep_traces needs token ids, and live gave text alone. Remove keep_traces.")
        repeat = f"-{len(self._written[index])}" if self._written[index] else ""
        path = Path("traces", f"{self.cell_id}-{index}{repeat}.safetensors")
        write_trace_file(self.out / path, request, trace, self.cell.model, self.cell.claim)
        self._written[index].append(path.as_posix())
        self._with_activations.update([index] * bool(trace.activations))
        return path.as_posix()
