"""One pass over a batch of rollouts, for both sides at once. It adds up their errors, and keeps a few of them."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.choices import choice_slack
from driftmatrix.judge.logits import normaliser_error
from driftmatrix.judge.logprobs import Processing
from driftmatrix.judge.mismatch import Mismatch
from driftmatrix.judge.tally import Tally
from driftmatrix.plan.names import Side
from driftmatrix.progress import counted
from driftmatrix.reference.reference import ModelReference
from driftmatrix.reference.rollouts import scored_logits
from driftmatrix.routes.abilities import HoldsRollouts
from driftmatrix.sampler import Sampler
from driftmatrix.trace.rollout import Rollout

_WORST, _SPREAD = 8, 12
"""So many of a side's worst rollouts are kept, and so many others from all over the batch."""
_FIRST = 2
"""So many of the first rollouts that are far off are kept too: in a packed row, they have the fewest before them."""
_VALUES = 64
"""The most values of one field that are counted apart."""
_SHORTEST = 8
_FLIP = 5.0
"""With experts, no token's error counts for more than this many times its rollout's mean floor."""
_LOST = 100.0
"""Nats that a logprob which is not finite counts as."""

Group = tuple[str, str | int]
"""`position` or `length` with the start of a range of tokens, or `step` or `version` with its value."""


@dataclass
class SideSurvey:
    whole: Tally = field(default_factory=Tally)
    groups: defaultdict[Group, Tally] = field(default_factory=lambda: defaultdict(Tally))
    _worst: list[tuple[float, int, Rollout]] = field(default_factory=list)
    _others: dict[int, Rollout] = field(default_factory=dict)
    _far: int = 0

    @property
    def kept(self) -> list[Rollout]:
        """The worst first."""
        return list(({-number: one for _, number, one in sorted(self._worst, reverse=True)} | self._others).values())

    def add(self, number: int, total: int, rollout: Rollout, error: Tensor, floor: Tensor, mismatch: Tensor) -> None:
        self.whole.add(error, floor, mismatch)
        for group, part in self._groups_of(rollout):
            self.groups[group].add(error[part], floor[part], mismatch[part])
        usual = max(self.whole.floor / self.whole.tokens, 1e-30)
        on_average = float(error.mean()) / max(float(floor.mean()), usual)
        at_worst = float(error.max()) / max(float(floor.max()), 3 * usual) * BOUNDS["logits"] / BOUNDS["position"]
        heapq.heappush(self._worst, (max(on_average, at_worst), -number, rollout))
        if len(self._worst) > _WORST:
            heapq.heappop(self._worst)
        is_early = on_average > BOUNDS["position"] and self._far < _FIRST
        self._far += is_early
        if is_early or total <= _WORST + _SPREAD or number % -(-total // _SPREAD) == 0:
            self._others[number] = rollout

    def _groups_of(self, rollout: Rollout) -> Iterator[tuple[Group, Tensor | slice]]:
        starts = torch.tensor(list(map(range_start, rollout.steps.tolist())))
        yield from ((("position", start), starts == start) for start in starts.unique().tolist())
        yield ("length", range_start(len(rollout.tokens))), slice(None)
        for name, value in rollout.groups.items():
            has_room = (name, value) in self.groups or sum(known == name for known, _ in self.groups) < _VALUES
            yield (name, value if has_room else "others"), slice(None)


@dataclass
class Survey:
    sides: defaultdict[Side, SideSurvey] = field(default_factory=lambda: defaultdict(SideSurvey))
    mismatch: Mismatch = field(default_factory=Mismatch)
    longest: int = 0
    """The most tokens that were read for one rollout."""


def range_start(count: int) -> int:
    """Positions and lengths are counted in ranges that double."""
    return 0 if count < _SHORTEST else 1 << count.bit_length() - 1


def range_end(start: int) -> int:
    return max(2 * start, _SHORTEST) - 1


def surveyed(route: HoldsRollouts, reference: ModelReference) -> Survey:
    survey, settings, total = Survey(), route.settings, route.count
    scored = scored_logits(reference, [reference.oracle_model(), reference.floor_model()], route.rollouts())
    for number, (one, (oracle, floor)) in enumerate(counted(scored, "rollout", total)):
        values = [one.values(side) for side in one.logprobs]
        mismatch = (values[0] - values[-1]).abs().nan_to_num(_LOST, _LOST)
        survey.longest = max(survey.longest, one.scored[-1])
        if values[1:]:
            survey.mismatch.add(*values)
        for side, sampler in settings[one.declared].taken_after.items():
            errors = errors_of(reference, one, one.values(side), sampler, oracle, floor)
            survey.sides[side].add(number, total, one, *errors, mismatch)
    return survey


def errors_of(
    reference: ModelReference, rollout: Rollout, values: Tensor, sampler: Sampler, oracle: Tensor, floor: Tensor
) -> tuple[Tensor, Tensor]:
    """At each scored token, the absolute error of `values` and that of the floor's logprob, both after `sampler`."""
    cuts = bool(sampler.top_k or sampler.top_p < 1)
    processing = Processing(sampler, cuts, choice_slack(oracle, floor, reference.numerics.head) if cuts else 0)
    ours, theirs = (
        (own - processing.logprobs(oracle, rollout.chosen, near=own)).abs().nan_to_num(_LOST, _LOST)
        for own in (values, processing.logprobs(floor, rollout.chosen))
    )
    # In FP32 a logprob's own softmax loses about as much as the whole model does, and the floor's is taken in FP64.
    theirs = theirs.hypot(normaliser_error(oracle / sampler.temperature)) if reference.numerics.in_fp32 else theirs
    most = _FLIP * float(theirs.mean()) if reference.shape.chooses else torch.inf
    return ours.clamp(max=most), theirs.clamp(max=most)
