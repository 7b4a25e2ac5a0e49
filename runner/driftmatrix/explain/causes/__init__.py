"""The catalogue of faults, and the search through it.

Each file here proposes hypotheses from the clues. `confirm` tests them, so a file may guess freely. Only a hypothesis
without a change is taken on its file's word.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

from driftmatrix.errors import UnrunnableError, describe
from driftmatrix.explain.causes import (
    activation,
    adapter,
    attention,
    dtype_bits,
    foreign_block,
    head,
    head_order,
    kv_quantized,
    layer_order,
    layout,
    mask,
    missing_slots,
    modules,
    narrow_sums,
    norm_epsilon,
    norm_kind,
    other_weights,
    overflow,
    packing,
    pictures,
    positions,
    prompt_ids,
    rope_pairing,
    rope_precision,
    rope_theta,
    sampling,
    scale,
    settings,
    shifted_logprobs,
    small_weights,
    states,
    token_shift,
    weight_quantized,
    weights,
)
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Family, Fit, Hypothesis, Proposal, confirm
from driftmatrix.secret import scrubbed


@dataclass(frozen=True)
class Cause:
    hypotheses: Callable[[Clues], Iterable[Proposal]]
    effort: Effort = Effort.DRIFT
    """The least effort at which it is tried."""
    in_module: bool = False
    """It blames a module."""
    in_config: bool = False
    """It blames a key of the config."""
    in_storage: bool = False
    """It is a fault of stored values, which later layers may have read."""
    in_nan: bool = False
    """It can be tried on a cache that is not finite."""
    reaches_the_end: bool = False
    """It cannot be confined to a part of the prompt."""
    last_resort: bool = False
    """Other faults resemble it, or it has many forms, so it is tried only if no other fits."""
    pooled: bool = False
    """Its effect resembles no other's, so in logprobs it is tested on many requests together, however slight it is."""
    may_be_cached: bool = False
    """It may have made only a prefix of the cache."""


def _from_cache(hypotheses: Callable[[Span], Iterable[Hypothesis]]) -> Callable[[Clues], Iterable[Hypothesis]]:
    """For a fault with so many forms that its own must be read from live's cache."""
    return lambda clues: hypotheses(clues.span) if clues.span else ()


STATES = Cause(states.hypotheses, Effort.EVERY_REQUEST)
PACKING = Cause(packing.hypotheses)
PADDING = Cause(mask.seen_pads)
PICTURES = Cause(pictures.hypotheses, Effort.SLIGHT)
# Simplest first: where two fit equally well, the earlier is named.
CATALOGUE = (
    STATES,
    Cause(overflow.hypotheses, Effort.EVERY_REQUEST, in_nan=True),
    PICTURES,
    Cause(other_weights.stale, Effort.SLIGHT, pooled=True, may_be_cached=True),
    Cause(adapter.left_out, Effort.SLIGHT, pooled=True, may_be_cached=True),
    Cause(adapter.misapplied, Effort.SLIGHT, pooled=True),
    Cause(shifted_logprobs.hypotheses, Effort.EVERY_REQUEST),
    Cause(_from_cache(missing_slots.hypotheses), in_storage=True, in_nan=True),
    Cause(_from_cache(dtype_bits.hypotheses)),
    Cause(_from_cache(head_order.hypotheses), in_storage=True),
    Cause(_from_cache(layer_order.hypotheses)),
    Cause(rope_pairing.hypotheses),
    Cause(modules.skipped_norms, Effort.POINTED, in_module=True),
    Cause(rope_precision.hypotheses, Effort.FINE),
    Cause(_from_cache(layout.hypotheses)),
    Cause(_from_cache(token_shift.hypotheses)),
    Cause(settings.of("norm_epsilon"), Effort.SLIGHT, in_config=True),
    Cause(_from_cache(scale.hypotheses), in_storage=True),
    Cause(positions.hypotheses, Effort.SLIGHT),  # far into a sequence, an offset looks like a slight RoPE scaling too
    Cause(settings.of("rope_theta"), Effort.SLIGHT, in_config=True, last_resort=True),
    Cause(rope_theta.hypotheses, Effort.SLIGHT),
    Cause(kv_quantized.hypotheses, Effort.SLIGHT, in_storage=True),
    Cause(settings.of("mask"), Effort.SLIGHT, in_config=True),
    Cause(mask.hypotheses),
    PACKING,
    Cause(_from_cache(prompt_ids.hypotheses), reaches_the_end=True),
    Cause(_from_cache(foreign_block.hypotheses), last_resort=True),
    Cause(settings.of("output_scale"), Effort.EVERY_REQUEST, in_config=True),
    Cause(sampling.hypotheses, Effort.EVERY_REQUEST),
    Cause(settings.of(*settings.OTHERS), Effort.POINTED, in_config=True, last_resort=True),
    Cause(attention.hypotheses, Effort.SLIGHT, in_module=True),
    Cause(head.hypotheses, in_module=True),
    Cause(activation.hypotheses, Effort.FINE, in_module=True),
    Cause(small_weights.hypotheses, Effort.POINTED, in_module=True),
    Cause(norm_epsilon.hypotheses, Effort.POINTED, in_module=True),
    Cause(norm_kind.hypotheses, Effort.POINTED, in_module=True),
    Cause(modules.hypotheses, Effort.POINTED, in_module=True),
    Cause(weights.lost_shards, Effort.POINTED, in_module=True),
    Cause(weights.rearranged, Effort.GROSS, in_module=True),
    Cause(weights.fused_halves, Effort.POINTED, in_module=True),
    Cause(weights.misplaced, Effort.GROSS, in_module=True),
    Cause(weight_quantized.in_every_matrix, Effort.FINE, last_resort=True),
    Cause(weight_quantized.in_one_matrix, Effort.ACTIVATIONS, in_module=True, last_resort=True),
    Cause(modules.narrower, in_module=True, last_resort=True),
    Cause(narrow_sums.hypotheses, Effort.ONE_SUSPECT, in_module=True, last_resort=True),
)


def search(clues: Clues, causes: Iterable[Cause], every: bool = False) -> Iterator[list[Fit]]:
    """For each cause that fits, in turn: its first hypothesis that is confirmed, or with `every`, all of them."""
    for cause in (one for one in causes if one.effort <= clues.effort):
        fits: list[Fit] = []
        with noting(clues.failures):
            found = (fit for proposal in cause.hypotheses(clues) for fit in tried(clues, proposal))
            fits = list(islice(found, None if every else 1))
        if fits:
            yield fits


def tried(clues: Clues, proposal: Proposal) -> Iterator[Fit]:
    """The hypothesis, or the best of the family, if it is confirmed."""
    with suppress(UnrunnableError):
        members = clues.fitted(proposal) if isinstance(proposal, Family) else [proposal]
        yield from filter(None, (confirm(one, clues.evidence) for one in members))


@contextmanager
def noting(failures: list[str]) -> Iterator[None]:
    """The drift is proven already, so a part of the search that fails, as for want of memory, costs only itself."""
    try:
        yield
    except Exception as error:
        failures.append(scrubbed(describe(error)))
