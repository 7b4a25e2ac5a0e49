"""All that a cell compares live with: the reference, the floor and the oracle, each computed once."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from driftmatrix.errors import RouteError
from driftmatrix.judge.bounds import allowance_for
from driftmatrix.judge.judgement import Yardstick
from driftmatrix.kv.cache import nbytes, same_bits
from driftmatrix.kv.shape import Shape
from driftmatrix.models.attention import other_kernel
from driftmatrix.models.model import Model
from driftmatrix.models.numerics import NUMERICS, Numerics
from driftmatrix.models.quantized.emulation import Quantization
from driftmatrix.models.routing import with_ties_flipped
from driftmatrix.models.sight import Sight
from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.models.weights import Weights
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.names import Precision, Rounding
from driftmatrix.reference import scoring
from driftmatrix.reference.following import SHOWN, Following
from driftmatrix.reference.forcing import ForcedPass, Prefixes, forced_together, may_equal_decoding
from driftmatrix.reference.reuse import Reuse
from driftmatrix.reference.stand_in import StandIn
from driftmatrix.reference.stepwise import Stepwise
from driftmatrix.trace import Prefilled, Request, Trace

LARGE = 2**37
"""A cell's tokens times the parameters that each meets. For SmolLM2-135M that is about 1,000 tokens."""


@dataclass(frozen=True)
class ModelReference:
    """transformers as the `Reference`."""

    cell: Cell
    weights: Weights
    tokenizer: Tokenizer
    reuse: Reuse
    scratch: Path
    settles_ties: bool = True
    """In a large cell, the reference decodes up to each choice that is too close for its forced pass to call."""
    forcing: bool = False
    """Live's tokens are scored in one forced pass, and the reference decodes only what that leaves open."""
    large: bool = False
    """The cell is so large that the reference's output is cut soon after the first difference."""
    requests: int = 1
    """How many requests the cell has."""
    sight: Sight | None = None
    """The pictures that all of its models are shown. `for_request` sets it."""
    prefixes: Prefixes | None = None
    """With it, forced passes go on from an earlier one's cache, and then do not have the bits of decoding."""
    stand_in: StandIn | None = None
    """With it, no floor is computed: the oracle's logits with a usual error take its place."""
    _ahead: dict[Hashable, Trace] = field(default_factory=dict)
    """The forced passes of the batch that is being judged, however little `reuse` may keep."""

    def for_tokens(self, tokens: int) -> "ModelReference":
        """This reference, set up for a cell of so many prompt and output tokens on a route that does not decode with
        our code.
        """
        forcing = self.cell.reference_width is None
        return replace(self, forcing=forcing, large=forcing and tokens * self.weights.size.per_token > LARGE, _ahead={})

    def for_request(self, request: Request) -> "ModelReference":
        """This reference, shown the request's pictures."""
        key = (request.ids, request.pictures, None) if request.pictures else None
        if key == (self.sight and self.sight.key):
            return self
        return replace(self, sight=self.tokenizer.sights.of(request.ids, request.pictures) if key else None)

    def _shown(self, model: Model, sight: Sight | None = None) -> Model:
        if not self.sight:
            return model
        if lacking := [name for name in self.weights.loader.lacks if "audio" not in name]:
            raise RouteError(f"model={self.cell.model} lacks the weight {lacking[0]}, which pictures need.")
        return model.seeing(sight or self.sight, model)

    @property
    def cannot_decode(self) -> bool:
        """Whether stepwise decoding is too slow to use, because each step would read all the weights again."""
        return self.large and self.weights.streamed

    def varied(self, cell: Cell) -> "ModelReference":
        return replace(self, cell=cell, forcing=False, large=False)

    def under(self, claim: Quantization) -> "ModelReference":
        return replace(self, weights=self.weights.under(claim))

    @property
    def numerics(self) -> Numerics:
        """The arithmetic in which the floor is taken."""
        return replace(NUMERICS[self.cell.floor_precision], quantized=self.weights.claim.widens_floor)

    def stepwise(self, precision: Precision | None = None) -> Stepwise:
        cell = self.cell
        load = self.weights.stepwise if precision else partial(self.weights.reference, matmul=cell.reference_matmul)
        model = load(precision or cell.precision, cell.reference_device, cell.reference_attention)
        return Stepwise(self._shown(model), self.scratch)

    @property
    def oracle_dtype(self) -> torch.dtype:
        return torch.float64 if self.cell.precision == "fp32" else torch.float32

    def oracle_model(self) -> Model:
        return self._shown(self.weights.oracle(self.oracle_dtype, self.cell.reference_device))

    def floor_model(self, rounding: Rounding | None = None) -> Model:
        """The reference at the floor's precision, or another stock way to compute it."""
        cell = self.cell
        weights = self.weights.under(self.weights.claim.coarser()) if rounding == "coarser" else self.weights
        load = weights.resummed if rounding == "summing" else partial(weights.reference, matmul=cell.reference_matmul)
        kernel = rounding if rounding in ("eager", "sdpa") else cell.reference_attention
        other = self.tokenizer.sights.decoded_otherwise(self.sight) if self.sight and rounding == "pixels" else None
        return self._shown(load(cell.floor_precision, cell.reference_device, kernel), other)

    def prefilled(self, ids: Sequence[int], width: int | None) -> Prefilled:
        """The reference's prefill, whole or in pieces."""
        return self._prefilled(self.stepwise().model, self._way(self.cell.precision), ids, width)

    def oracle_prefill(self, ids: Sequence[int]) -> Prefilled:
        return self._prefill(self._oracle_key(ids), lambda: scoring.prefill(self.oracle_model(), ids, self.scratch))

    def free(self, request: Request) -> Trace:
        """The reference's own stepwise decoding. A longer run of the same prompt holds every shorter one."""
        if (shown := self.for_request(request)) is not self:
            return shown.free(request)
        width = self.cell.reference_width
        whole = self.weights.shape.states or self.weights.shape.recomputes(len(request.ids), request.output)
        length = request.output if whole else None  # but not its final states, or a cache that was made again
        key = ("free", self._key(self._way(self.cell.precision), request.ids, width), request.stop, length)
        trace: Trace | None = self.reuse.get(key)
        if trace is None or trace.tokens is None or not request.finished(list(trace.tokens)):
            trace = self.stepwise().decode(request, self.prefilled(request.ids, width))
            self._keep(key, None, trace, nbytes(trace.kv) + _trace_bytes(trace))
        trace = trace.head(request.output)
        return replace(trace, text=self.tokenizer.decode(trace.tokens or (), special=False))

    def expected(self, request: Request, live: Trace) -> Trace:
        """The reference's own output. Its first difference from `live` is that of `free`, unless it `cannot_decode`."""
        if request.given:  # there is no choice of live's to compare with
            return Trace(None)
        if (shown := self.for_request(request)) is not self:
            return shown.expected(request, live)
        if not self.forces(live):
            return self.free(request)
        key = (
            "expected",
            self._key(self._way(self.cell.precision), request.ids, None),
            request.output,
            request.stop,
            live.tokens,
        )
        if key not in self._ahead:
            trace = self._followed(request, live)
            self._ahead[key] = replace(trace, text=self.tokenizer.decode(trace.tokens or (), special=False))
        return self._ahead[key]

    def _followed(self, request: Request, live: Trace) -> Trace:
        oracle, floor = self._forced(request.ids, live.tokens or ())
        following = Following(self.stepwise(), request, floor)
        if self.cannot_decode:
            return following.as_forced()
        if self.weights.shape.recomputes(len(request.ids), request.output):
            return self.free(request)
        alike = self.cell.reference_matmul != "widened"  # which chooses its kernel by the number of rows
        if alike and may_equal_decoding(following.stepwise.model) and following.equals_decoding(live):
            return following.continued(SHOWN if self.large else request.output)
        prefill = partial(self.prefilled, request.ids, None)
        first = prefill().logits if live.logits is not None else None
        if not self.large or (first is not None and live.logits is not None and same_bits(first, live.logits[0])):
            return self.free(request)  # it costs little, or live may be exact
        in_doubt = self.weights.shape.chooses or live.kv is not None
        if self.settles_ties or live.logits is not None or live.kv is not None:
            return following.settled(oracle, prefill, in_doubt)
        return following.unsettled(oracle)

    def forces(self, live: Trace) -> bool:
        """A small cell that shows tensors is held against stepwise decoding throughout, since it may be bit-equal."""
        return self.forcing and bool(live.tokens) and (self.large or (live.logits is None and live.kv is None))

    def look_ahead(self, answers: Iterable[tuple[Request, Trace]]) -> None:
        """Runs the forced passes of these answers together, and lets go of the last batch's.

        A pass that fails is left to be run, and to fail, when its request is judged.
        """
        self._ahead.clear()
        self.look_further(answers)

    def look_further(self, answers: Iterable[tuple[Request, Trace]]) -> None:
        """As `look_ahead`, and keeps the passes that it has."""
        wanted = [(request, live.tokens or ()) for request, live in answers if self.forces(live)]
        with suppress(Exception):
            self._run(dict(pair for one, tokens in wanted for pair in self.for_request(one)._passes(one.ids, tokens)))

    def _passes(self, ids: tuple[int, ...], tokens: tuple[int, ...]) -> Iterator[tuple[Hashable, ForcedPass]]:
        floor_key = self._key(self._way(self.cell.floor_precision), ids, None)
        yield ("forced", self._oracle_key(ids), tokens), ForcedPass(self.oracle_model(), ids, tokens, self.scratch)
        if not self.stand_in:
            yield ("forced", floor_key, tokens), ForcedPass(self.floor_model(), ids, tokens, self.scratch)

    def _run(self, passes: dict[Hashable, ForcedPass]) -> None:
        self._ahead.update({key: kept for key in passes if (kept := self.reuse.get(key))})
        missing = {key: one for key, one in passes.items() if key not in self._ahead}
        outcomes = dict(zip(missing, forced_together(list(missing.values()), self.prefixes), strict=True))
        for key, outcome in outcomes.items():
            if isinstance(outcome, Trace):
                self._ahead[key] = outcome
                if not self.cannot_decode:  # where memory is short
                    self._keep(key, None, outcome, nbytes(outcome.kv) + _trace_bytes(outcome))
        if failure := next((outcome for outcome in outcomes.values() if not isinstance(outcome, Trace)), None):
            raise failure

    def _forced(self, ids: tuple[int, ...], tokens: tuple[int, ...]) -> list[Trace]:
        """The oracle's pass, and the floor's."""
        self._run(passes := dict(self._passes(ids, tokens)))
        made = [self._ahead[key] for key in passes]
        return [*made, self.stand_in.beside(made[0])] if self.stand_in else made

    def yardstick(
        self, request: Request, tokens: Sequence[int], free: Trace | None, rounding: Rounding | None = None
    ) -> Yardstick:
        """`free` is the reference's own decoding, which may serve as the floor. With None, the forced passes serve."""
        cell, ids, shape = self.cell, request.ids, self.weights.shape
        precision, floor = cell.floor_precision, None
        if free is None:
            oracle, floor = self._forced(ids, tuple(tokens))
        else:
            prefill = partial(self.oracle_prefill, ids)
            oracle = self._scored(self._oracle_key(ids), self.oracle_model(), ids, prefill, tuple(tokens))
            own = free.tokens if shape.states else (free.tokens or ())[: len(tokens)]  # a final state cannot be cut
            if precision == cell.precision and tuple(tokens) == own:
                floor = free.head(len(tokens))  # already forced along these tokens, by its own choice
        if rounding or floor is None:
            model, way = self.floor_model(rounding), self._way(precision, rounding)
            floor = self._scored(
                self._key(way, ids, cell.reference_width),
                model,
                ids,
                lambda: self._prefilled(model, way, ids, cell.reference_width),
                tuple(tokens),
                narrow=rounding == "state",
            )
        given = self.numerics, shape.chooses, self.tokenizer.size, rounding, shape.side_names
        return Yardstick(oracle, floor, *given, allowance=allowance_for(self.requests))

    @property
    def shape(self) -> Shape:
        return self.weights.shape

    def own_output(self, request: Request, live: Trace, stepwise: bool) -> Trace:
        forces = self.forces(live)
        may_be_equal = live.tokens is None or (
            stepwise and not (forces and (live.logits is None or self.cannot_decode))
        )
        return self.expected(request, live) if may_be_equal else Trace(None)

    def scored(self, request: Request, live: Trace, own: Trace, rounding: Rounding | None) -> Yardstick:
        return self.yardstick(request, live.tokens or (), None if self.forces(live) else own, rounding)

    def other_roundings(self) -> list[Rounding]:
        ways: list[Rounding | None] = [
            "coarser" if self.weights.claim.coarser() != self.weights.claim else None,
            "pixels" if self.sight else None,
            other_kernel(self.floor_model()),
            "summing",
            "state" if self.shape.states else None,
        ]
        return [way for way in ways if way and not self.stand_in]

    def without_found_grid(self) -> "ModelReference | None":
        return self.under(replace(self.weights.claim, settled=False)) if self.weights.claim.settled else None

    def piece(self, token: int) -> str:
        return self.tokenizer.decode([token])

    def _oracle_key(self, ids: Sequence[int]) -> Hashable:
        claim = self.weights.claim
        return self._key((self.oracle_dtype, claim.settled and claim.weights), ids, None)

    def flipped(self, request: Request, tokens: Sequence[int]) -> Trace:

        def scored(model: Model) -> Trace:
            return scoring.score(
                model, request.ids, scoring.prefill(model, request.ids, self.scratch), tokens, self.scratch
            )

        return with_ties_flipped(self.oracle_model(), self.floor_model(), scored)

    def _way(self, precision: Precision, rounding: Rounding | None = None) -> Hashable:
        return precision, self.cell.reference_attention, self.cell.reference_matmul, rounding, self.weights.claim

    def _key(self, way: Hashable, ids: Sequence[int], width: int | None) -> Hashable:
        return (way, self.cell.reference_device, tuple(ids), width, self.sight and self.sight.key)

    def _prefilled(self, model: Model, way: Hashable, ids: Sequence[int], width: int | None) -> Prefilled:
        width = width if width and width < len(ids) and not self.sight else None
        return self._prefill(self._key(way, ids, width), lambda: Stepwise(model, self.scratch).prefill(ids, width))

    def _keep(self, key: Hashable, variant: Hashable, value: object, size: int) -> None:
        self.reuse.put(key, variant, value, size, self.cell.prompt_source)

    def _prefill(self, key: Hashable, compute: Callable[[], Prefilled]) -> Prefilled:
        result: Prefilled | None = self.reuse.get(("prefill", key))
        if result is None:
            result = compute()
            self._keep(("prefill", key), None, result, nbytes(result.kv))
        return result

    def _scored(
        self,
        key: Hashable,
        model: Model,
        ids: Sequence[int],
        prefill: Callable[[], Prefilled],
        tokens: tuple[int, ...],
        narrow: bool = False,
    ) -> Trace:
        """The last token is never fed, so a kept pass serves any tokens that agree with it before that."""
        prefilled, key = prefill(), (key, model.shape.recomputes(len(ids), len(tokens)))
        for fed in self.reuse.variants(("scored", key)):
            if isinstance(fed, tuple) and (fed if model.shape.states else fed[: len(tokens) - 1]) == tokens[:-1]:
                kept: Trace = self.reuse.get(("scored", key), fed)
                return replace(kept.head(len(tokens)), tokens=tokens, kv=prefilled.kv)
        trace = scoring.score(model, ids, prefilled, tokens, self.scratch, narrow)
        self._keep(("scored", key), tokens[:-1], replace(trace, kv=None), _trace_bytes(trace))
        return trace


def _trace_bytes(trace: Trace) -> int:
    return nbytes(trace.decoded_kv) + (0 if trace.logits is None else trace.logits.nbytes)
