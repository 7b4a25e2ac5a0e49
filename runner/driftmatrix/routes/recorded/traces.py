"""The file that `driftmatrix traces` was given: a trace file, a log, or a cache alone."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from driftmatrix.errors import InputError, RouteError
from driftmatrix.kv import file as kv_file
from driftmatrix.kv.dumps.containers import format_of
from driftmatrix.kv.dumps.scaled_file import open_scaled
from driftmatrix.kv.file import Dump
from driftmatrix.kv.safetensors_file import SafetensorsFile, check_checksums
from driftmatrix.paths import local
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.names import PRECISIONS, Precision
from driftmatrix.plan.recordings import sides_in
from driftmatrix.records.types import Provenance
from driftmatrix.routes.recorded.kv_file import KvFileRoute
from driftmatrix.routes.recorded.log import LogRoute
from driftmatrix.routes.recorded.rollouts import RolloutRoute
from driftmatrix.routes.recorded.route import RecordedRoute
from driftmatrix.routes.route import Route
from driftmatrix.session import Session
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Exchanges, Request, Trace
from driftmatrix.trace.file import FORMAT, Activations, answer_in, pictures_in
from driftmatrix.verdict import Basis


def open_traces(cell: Cell, session: Session) -> Route:
    path = local(cell.file or "")
    if path.is_dir():
        raise InputError(f"{cell.file}: it is a folder. Give its files, as in {path}/*.safetensors.")
    found = format_of(path)
    if cell.trainer_file or (found in (None, "zip") and sides_in(path)):
        return RolloutRoute(cell, session)
    if found is None:
        return LogRoute(cell, session)
    if found != "safetensors":
        raise InputError(f"{cell.file}: it is neither a trace file nor a log. For a KV dump, use `driftmatrix kv`.")
    file = SafetensorsFile(path)
    if file.metadata.get("format") == kv_file.FORMAT:
        return KvFileRoute(cell, session)
    kv_file.check_metadata(file, cell.kv.model or cell.model, FORMAT)
    states = {state.name for state in session.weights.shape.states}
    has_cache = any(name in states or kv_file.LAYER_NAME.fullmatch(name) for name in file.shapes)
    if "output_ids" not in file.shapes and has_cache:
        return _CacheAlone(cell, session)
    return TraceFileRoute(cell, session)


@dataclass(frozen=True)
class _CacheAlone(KvFileRoute):
    """A trace of a prefill, with no output, is replayed as a KV file is."""

    @cached_property
    def dump(self) -> Dump:
        return kv_file.read_kv_file(
            open_scaled(self.path), self.session.weights.shape, self.cell.kv.model or self.cell.model, FORMAT
        )

    def serve(self, requests: Sequence[Request]) -> Exchanges:
        activations = Activations(SafetensorsFile(self.path))
        for request, trace in super().serve(requests):
            unread = tuple(name for name in trace.unread if name.partition(".")[2] not in set(activations))
            yield request, replace(trace, activations=activations, unread=unread)


@dataclass(frozen=True)
class TraceFileRoute(RecordedRoute):
    @cached_property
    def _file(self) -> SafetensorsFile:
        return open_scaled(self.path)

    def check(self, here: bool) -> Hashable:
        check_checksums(self._file)
        list(self.recorded())
        return None

    def notes(self) -> list[Statement]:
        stated, claimed = self._file.metadata.get("precision"), self.cell.value("precision")
        differs = stated in PRECISIONS and claimed not in ("auto", stated)
        return [state("note.precision", stated=stated, claimed=claimed)] * differs

    def own_precision(self, provenance: Provenance) -> tuple[Precision, Basis] | None:
        """`bf16` says nothing, since it was once written wherever no precision was given."""
        return next(((one, "reported") for one in PRECISIONS[1:] if one == self._file.metadata.get("precision")), None)

    def recorded(self) -> Exchanges:
        file, shape = self._file, self.session.weights.shape
        prompt, answer = kv_file.read_ids(file, shape, has_cache=False), answer_in(file, shape)
        if "output_ids" not in answer and "logits" in answer and answer["logits"].shape[:-1].numel() == 1:
            answer["logits"] = answer["logits"].reshape(1, -1)  # a prefill's alone, whose choice is plain
            answer["output_ids"] = answer["logits"].float().argmax(-1)
        if "output_ids" not in answer and answer["activations"]:
            unread = tuple(name for name in answer if name != "activations")
            yield (
                self.request(self.path.name, prompt, 1, {}),
                Trace(None, activations=answer["activations"], unread=unread),
            )
            return
        if "output_ids" not in answer or not answer["output_ids"].numel():
            raise InputError(
                f"{self.path}: it holds nothing to judge. Add output_ids, activations or the prompt's KV cache."
            )
        stated: dict[str, object] = dict(file.metadata)
        for key in ("temperature", "top_k", "top_p"):
            with suppress(KeyError, ValueError):
                stated[key] = float(file.metadata[key])
        try:
            trace = self.reader.trace(answer, len(prompt))
            request = self.request(self.path.name, prompt, len(trace.tokens or ()), stated, pictures=pictures_in(file))
        except RouteError as error:
            raise InputError(f"{self.path}: {error}") from None
        unscored = file.metadata.get("null_logprob", "")
        yield self.placed(request, replace(trace, unscored=int(unscored)) if unscored.isdecimal() else trace)
