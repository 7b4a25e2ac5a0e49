"""A KV file as the live route: its cache, and what the reference decodes from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from driftmatrix.kv.cache import KV
from driftmatrix.kv.dumps import Declared, open_dump
from driftmatrix.kv.dumps.layouts import layout_name
from driftmatrix.kv.file import Dump
from driftmatrix.kv.spool import Spool
from driftmatrix.paths import local
from driftmatrix.routes.recorded.half_blocks import HalfBlocks, find_half_blocks
from driftmatrix.routes.recorded.replicas import disagreement, worst_replicas
from driftmatrix.routes.route import Route
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Exchanges, Prefilled, Request


@dataclass(frozen=True)
class KvFileRoute(Route):
    offset: int = 0
    """The position of the file's first token."""

    reruns = False
    decodes_with_reference = True

    @property
    def path(self) -> Path:
        return local(self.cell.file or "")

    @cached_property
    def dump(self) -> Dump:
        given, weights = self.cell.kv, self.session.weights
        blocks = str(local(given.blocks)) if isinstance(given.blocks, str) else given.blocks
        ids = given.ids and str(local(given.ids))
        declared = Declared(given.layout, given.rope, given.length, ids, blocks, given.row, given.dtype)
        model, model_type = given.model or self.cell.model, weights.checkpoint.config["model_type"]
        return open_dump(self.path, weights.shape, model, declared, model_type)

    def requests(self) -> list[Request]:
        self.session.check_prompt(str(self.cell.file), self.dump.ids)
        stop = self.session.tokenizer.eos_ids if self.cell.eos == "stop" else frozenset()
        return [Request(self.path.name, self.dump.ids, self.cell.output, stop)]

    def longest_prompt(self) -> tuple[int, str]:
        return len(self.requests()[0].ids), str(self.cell.file)

    def serve(self, requests: Sequence[Request]) -> Exchanges:
        kv = (
            Spool(self.session.out, worst_replicas(self.dump.ranks, self._oracle))
            if self._disagreement
            else self.dump.kv
        )
        kv = self._half_blocks.applied(kv) if self._half_blocks else kv
        prefilled = Prefilled(kv, self.dump.last_logits, unread=self.dump.unread)
        for request in requests:
            yield request, self.session.reference(self.cell).stepwise().decode(request, prefilled, offset=self.offset)

    def notes(self) -> list[Statement]:
        reordered = state("note.half_blocks", block=self._half_blocks.block) if self._half_blocks else None
        return [*super().notes(), *filter(None, [self._disagreement, reordered])]

    @cached_property
    def _half_blocks(self) -> HalfBlocks | None:
        is_vllm = self.cell.kv.layout and layout_name(self.cell.kv.layout) == "vllm"
        return find_half_blocks(self.path, self.dump.kv[0], self._oracle[0]) if is_vllm else None

    @cached_property
    def _disagreement(self) -> Statement | None:
        return disagreement(self.dump.ranks, self._oracle) if self.dump.ranks else None

    @cached_property
    def _oracle(self) -> KV:
        return self.session.reference(self.cell).oracle_prefill(self.dump.ids).kv

    def from_offset(self, offset: int) -> Route:
        return replace(self, offset=offset)
