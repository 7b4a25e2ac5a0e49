"""What the searches in a cell's logits or logprobs share: its worst request, the others, and what a fault must show."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from driftmatrix.explain.case import Case
from driftmatrix.explain.diagnosis import Diagnosis
from driftmatrix.explain.evidence.cache import wrong_span
from driftmatrix.explain.evidence.output import Projection
from driftmatrix.judge.bounds import ENOUGH, PROJECTION
from driftmatrix.judge.fineness import head_grid
from driftmatrix.routes.abilities import Replays

MANY = 128
"""In so many values, no change resembles live's error by chance."""
WITNESSES = 2
"""Other requests on which a fault under the bounds must show too."""


@dataclass(frozen=True)
class Searched:
    cause: Diagnosis | None = None
    operator: str | None = None
    suspects: tuple[str, ...] = ()


@dataclass(frozen=True)
class WorstOutput:
    evidence: Projection
    _others: Iterator[Case]
    """The cell's other requests, the worst first."""
    failures: list[str]
    """What went wrong in the searches."""
    _seen: list[Projection] = field(default_factory=list)

    def witnesses(self) -> Iterator[Projection]:
        """The other requests that have logprobs. Each is judged only once it is needed."""
        judged = (Projection(other) for other in self._others if other.judgement.steps and other.judgement.by_size)
        for index in count():
            self._seen.extend(islice(judged, index == len(self._seen)))
            if index == len(self._seen):
                return
            yield self._seen[index]


def ratio_of(case: Case) -> float:
    """The error of live's logits or logprobs, in times the floor."""
    assert case.judgement.steps
    return case.judgement.steps.ratios()[0].ratio


def output_may_tell(case: Case) -> bool:
    """Whether a cell's worst request gets the search in its logits or logprobs."""
    steps, verdict = case.judgement.steps, case.judgement.verdict
    if steps is None or not case.judgement.by_size or case.route.offers(Replays) is not None:
        return False
    if verdict == "drift":  # which a cache that is wrong explains better
        return not (wrong_span(case) or all(ratio.within for ratio in steps.ratios()))
    has_enough = len(steps.index) >= ENOUGH or (len(steps.index) > 1 and len(Projection(case).error) >= ENOUGH)
    return has_enough and (may_be_finer(case) or steps.ratios()[0].ratio > PROJECTION.from_ratio)


def may_be_finer(case: Case) -> bool:
    """Whether nothing shows that live rounds as coarsely as the floor does."""
    cell, oracle = case.cell, case.yardstick.oracle.logits
    assert oracle is not None
    return cell.finds_precision and cell.precision != "fp32" and head_grid(case.live, oracle) != cell.precision


def fall_under_the_bounds(evidence: Projection, has_witnesses: bool) -> float:
    """The factor by which a fault must cut an error that is no drift by its size. In few values, chance can do much."""
    case = evidence.case
    assert case.judgement.steps
    if case.reference.shape.chooses and not has_witnesses:
        return math.inf
    is_thin = len(case.judgement.steps.index) < ENOUGH or not (has_witnesses or len(evidence.error) >= MANY)
    return PROJECTION.decisive if is_thin else PROJECTION.fall
