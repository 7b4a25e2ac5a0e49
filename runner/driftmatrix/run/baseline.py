"""All that a cell compares live with: the reference, the floor and the oracle, each computed once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from driftmatrix.checkpoint.shape import has_experts
from driftmatrix.judge.judgement import Judgement, Yardstick, judge
from driftmatrix.kv.cache import KV
from driftmatrix.models.model import DTYPES, Model, logit_dtype
from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.models.weights import Weights
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.names import Precision
from driftmatrix.routes import one_pass
from driftmatrix.routes.reference import Reference
from driftmatrix.run.reuse import Reuse
from driftmatrix.trace import Prefilled, Request, Trace


@dataclass(frozen=True)
class Baseline:
    cell: Cell
    weights: Weights
    tokenizer: Tokenizer
    reuse: Reuse
    scratch: Path

    def varied(self, cell: Cell) -> "Baseline":
        return replace(self, cell=cell)

    def reference(self, precision: Precision | None = None) -> Reference:
        device = self.cell.reference_device
        load = self.weights.stepwise if precision else self.weights.reference
        return Reference(load(precision or self.cell.precision, device), self.scratch)

    @property
    def oracle_dtype(self) -> torch.dtype:
        return torch.float64 if self.cell.precision == "fp32" else torch.float32

    def oracle_model(self) -> Model:
        return self.weights.oracle(self.oracle_dtype, self.cell.reference_device)

    def floor_model(self) -> Model:
        return self.weights.reference(self.cell.floor_precision, self.cell.reference_device)

    def prefilled(self, ids: Sequence[int], width: int | None, precision: Precision | None = None) -> Prefilled:
        """The reference's prefill, whole or in pieces."""
        precision = precision or self.cell.precision
        model = self.weights.reference(precision, self.cell.reference_device)
        width = width if width and width < len(ids) else None
        return self._prefill(
            self._key(precision, ids, width), lambda: Reference(model, self.scratch).prefill(ids, width)
        )

    def free(self, request: Request) -> Trace:
        """The reference's own stepwise decoding. A longer run of the same prompt holds every shorter one."""
        width = self.cell.reference_width
        key = ("free", self._key(self.cell.precision, request.ids, width), request.stop)
        trace: Trace | None = self.reuse.get(key)
        if trace is None or trace.tokens is None or not request.finished(list(trace.tokens)):
            trace = self.reference().decode(request, self.prefilled(request.ids, width))
            self._keep(key, None, trace, _nbytes(trace.kv) + _trace_bytes(trace))
        trace = trace.head(request.output)
        return replace(trace, text=self.tokenizer.decode(trace.tokens or (), special=False))

    def yardstick(self, request: Request, tokens: Sequence[int], free: Trace) -> Yardstick:
        cell, ids = self.cell, request.ids
        precision, oracle_key = cell.floor_precision, self._key(self.oracle_dtype, ids, None)
        oracle = self._scored(
            oracle_key,
            self.oracle_model(),
            lambda: self._prefill(oracle_key, lambda: one_pass.prefill(self.oracle_model(), ids, self.scratch)),
            tuple(tokens),
        )
        if precision == cell.precision and tuple(tokens) == (free.tokens or ())[: len(tokens)]:
            floor = free.head(len(tokens))  # already forced along these tokens, by its own choice
        else:
            floor = self._scored(
                self._key(precision, ids, cell.reference_width),
                self.floor_model(),
                lambda: self.prefilled(ids, cell.reference_width, precision),
                tuple(tokens),
            )
        return Yardstick(oracle, floor, DTYPES[precision], logit_dtype(precision), has_experts(self.weights.checkpoint))

    def judge(self, request: Request, trace: Trace, forced: int = 0) -> Judgement:
        free = self.free(request)
        stick = self.yardstick(request, trace.tokens, free) if trace.tokens else None
        return judge(request, trace, free, stick, forced)

    def piece(self, token: int) -> str:
        return self.tokenizer.decode([token])

    def _key(self, precision: Precision | torch.dtype, ids: Sequence[int], width: int | None) -> Hashable:
        return (precision, self.cell.reference_device, tuple(ids), width)

    def _keep(self, key: Hashable, variant: Hashable, value: object, nbytes: int) -> None:
        self.reuse.put(key, variant, value, nbytes, self.cell.prompt_source)

    def _prefill(self, key: Hashable, compute: Callable[[], Prefilled]) -> Prefilled:
        result: Prefilled | None = self.reuse.get(("prefill", key))
        if result is None:
            result = compute()
            self._keep(("prefill", key), None, result, _nbytes(result.kv))
        return result

    def _scored(self, key: Hashable, model: Model, prefill: Callable[[], Prefilled], tokens: tuple[int, ...]) -> Trace:
        """The last token is never fed, so a kept pass serves any tokens that agree with it before that."""
        prefilled = prefill()
        for fed in self.reuse.variants(("scored", key)):
            if isinstance(fed, tuple) and fed[: len(tokens) - 1] == tokens[:-1]:
                kept: Trace = self.reuse.get(("scored", key), fed)
                return replace(kept.head(len(tokens)), tokens=tokens, kv=prefilled.kv)
        trace = one_pass.score(model, prefilled, tokens, self.scratch)
        self._keep(("scored", key), tokens[:-1], replace(trace, kv=None), _trace_bytes(trace))
        return trace


def _nbytes(kv: KV | None) -> int:
    return 2 * len(kv) * kv[0][0].nbytes if kv else 0


def _trace_bytes(trace: Trace) -> int:
    return _nbytes(trace.decoded_kv) + (0 if trace.logits is None else trace.logits.nbytes)
