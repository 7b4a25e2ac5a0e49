"""The searches for a fault in what the model was given: other weights, pictures, packed sequences or pads."""

from itertools import chain, islice

from driftmatrix.explain.causes import PACKING, PADDING, PICTURES, Cause, noting, search, tried
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.diagnosis import named
from driftmatrix.explain.evidence.many import Many
from driftmatrix.explain.evidence.output import Projection
from driftmatrix.explain.hypothesis import Fit, Hypothesis, equally_best
from driftmatrix.explain.in_many import search_many
from driftmatrix.explain.worst_output import (
    WITNESSES,
    Searched,
    WorstOutput,
    fall_under_the_bounds,
    may_be_finer,
    ratio_of,
)
from driftmatrix.judge.bounds import PROJECTION
from driftmatrix.progress import counted

_STANDS_OUT, _AS_HEALTHY = 1.3, 1.2
"""In times the floor: the error from which other resizing filters are tried, and one that no other fault can better."""
_KEPT = 24
"""Among so many rollouts, the worst first, are the earliest that drift."""


def in_other_weights(worst: WorstOutput) -> Searched | None:
    cell = worst.evidence.case.cell
    if (cell.adapter or cell.earlier) and (best := search_many(Many(worst.evidence, worst.witnesses), worst.failures)):
        return Searched(named(best, fall=best[0].fall, equal=True), best[0].hypothesis.module)
    return None


def in_pictures(worst: WorstOutput) -> Searched | None:
    """Each hypothesis costs a pass of the vision tower, so they are tried only on an error that stands out."""
    case = worst.evidence.case
    found: list[Fit] = []
    is_over = case.judgement.is_over or case.yardstick.rounding == "pixels"
    if not (case.request.pictures and (is_over or ratio_of(case) > _STANDS_OUT or may_be_finer(case))):
        return None
    clues = Clues(case, worst.evidence, Effort.DRIFT if is_over else Effort.SLIGHT, failures=worst.failures)
    least = PROJECTION.fall if is_over else fall_under_the_bounds(worst.evidence, has_witnesses=False)
    with noting(worst.failures), case.reference.weights.staying_wide():
        for proposal in counted(PICTURES.hypotheses(clues), "fault of pictures"):
            is_filter = isinstance(proposal, Hypothesis) and getattr(proposal.found, "kind", "") == "image.filter"
            explained = [fit for fit in found if fit.remainder and fit.remainder.ratio < _AS_HEALTHY]
            if any(fit.fall > PROJECTION.decisive or not is_filter for fit in explained):  # filters are all alike
                break
            found += [fit for fit in tried(clues, proposal) if fit.fall >= least]
    if not (best := equally_best(found, lambda fit: 1 / fit.fall)):
        return None
    only = bool(best[0].hypothesis.change and best[0].hypothesis.change.decoder_only)
    return Searched(named(best, fall=best[0].fall, equal=True, decoder_only=only), best[0].hypothesis.module)


def in_packing(worst: WorstOutput) -> Searched | None:
    """It is tried on the drifting requests with the fewest sequences before them, as each costs a pass."""
    if not _is_a_drifting_rollout(worst.evidence):
        return None
    drifting = filter(_is_a_drifting_rollout, chain([worst.evidence], islice(worst.witnesses(), _KEPT)))
    packed = [one for one in drifting if one.case.request.packed_after]
    earliest = sorted(packed, key=lambda one: len(one.case.request.packed_after))[:WITNESSES]
    return next(filter(None, (_first_fit(one, PACKING, worst.failures) for one in earliest)), None)


def in_padding(worst: WorstOutput) -> Searched | None:
    return _first_fit(worst.evidence, PADDING, worst.failures) if _is_a_drifting_rollout(worst.evidence) else None


def _is_a_drifting_rollout(evidence: Projection) -> bool:
    return evidence.case.judgement.verdict == "drift" and bool(evidence.case.request.given)


def _first_fit(evidence: Projection, cause: Cause, failures: list[str]) -> Searched | None:
    fits = next(search(Clues(evidence.case, evidence, Effort.DRIFT, failures=failures), [cause]), None)
    return Searched(named(fits, fall=fits[0].fall)) if fits else None
