"""The search for other weights than the model's, in the logits or logprobs of many requests together."""

from collections.abc import Iterator
from dataclasses import replace

from driftmatrix.explain.causes import CATALOGUE, noting, tried
from driftmatrix.explain.causes.other_weights import in_a_prefix
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.evidence.many import Many
from driftmatrix.explain.hypothesis import Fit, Hypothesis, Proposal, equally_best
from driftmatrix.judge.bounds import IMPROVEMENT, PROJECTION
from driftmatrix.models.change import Change
from driftmatrix.progress import counted

_AS_GOOD = 1.02
"""Over so many tokens, only faults that leave errors within this factor of each other fit equally well."""
_RELATED = 2.0
"""Standard errors of `Lean.along` from which weights are also tried in a prefix alone."""


def search_many(evidence: Many, failures: list[str]) -> list[Fit]:
    """The fits that leave the least error, the simplest first."""
    case = evidence.first.case
    clues = Clues(case, evidence, Effort.DRIFT if case.judgement.is_over else Effort.SLIGHT, failures=failures)
    fits: list[Fit] = []
    with case.reference.weights.staying_wide():
        for proposal in counted(_proposals(clues, evidence, fits), "other weights, try"):
            with noting(failures):
                for fit in tried(clues, proposal):
                    assert fit.hypothesis.change
                    fits.append(replace(fit, fall=evidence.lean(fit.hypothesis.change).fall))
        best = (
            equally_best(fits, lambda fit: 1 / _fall(evidence, fit.hypothesis.change), _AS_GOOD) if fits[1:] else fits
        )
    return [fit for fit in best if _variant(fit) == min(map(_variant, best))]


def _proposals(clues: Clues, evidence: Many, fits: list[Fit]) -> Iterator[Proposal]:
    """`fits` grows meanwhile. Once one leaves only rounding of a large error, no later cause is tried."""
    for cause in (one for one in CATALOGUE if one.pooled):
        with noting(clues.failures):
            yield from (wholes := list(cause.hypotheses(clues)))
            if any(
                fit.fall > PROJECTION.decisive and fit.remainder and fit.remainder.ratio < IMPROVEMENT for fit in fits
            ):
                return
            for whole in wholes if cause.may_be_cached else ():
                assert isinstance(whole, Hypothesis) and whole.change
                prompt = replace(whole.change, prefill_only=True)
                is_related = clues.effort >= Effort.DRIFT or evidence.lean(whole.change).along > _RELATED
                if is_related and evidence.accepts(prompt) and _fall(evidence, prompt) > _fall(evidence, whole.change):
                    yield replace(whole, change=prompt)
                    yield from in_a_prefix(clues, whole)


def _fall(evidence: Many, change: Change | None) -> float:
    assert change
    return evidence.lean(change, whole=True).fall


def _variant(fit: Fit) -> bool:
    change = fit.hypothesis.change
    return bool(change and (change.prefix or change.prefill_only))
