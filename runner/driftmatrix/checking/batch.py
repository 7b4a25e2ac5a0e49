"""What a batch of rollouts shows as a whole: what it adds to the verdicts of its kept requests, and its figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from driftmatrix.checking.findings import Finding
from driftmatrix.checking.forecast import forecast
from driftmatrix.checking.result import RequestResult
from driftmatrix.checking.runs import Runs
from driftmatrix.checking.survey import Group, SideSurvey, Survey, errors_of, range_end, surveyed
from driftmatrix.checking.worst import Kept
from driftmatrix.explain.diagnosis import Diagnosis, unexplained_output
from driftmatrix.judge.bounds import ENOUGH, POOLED
from driftmatrix.judge.divergence import finite
from driftmatrix.judge.mismatch import FIGURES
from driftmatrix.judge.sides import said
from driftmatrix.judge.tally import Tally
from driftmatrix.records.types import BatchRecord, BatchShare, MismatchFigure
from driftmatrix.reference.reference import ModelReference
from driftmatrix.reference.rollouts import scored_logits
from driftmatrix.routes.abilities import HoldsRollouts
from driftmatrix.session import Session
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Exchanges, Request

_SIGMAS, _SIGMAS_OF_A_PART = 3.0, 4.5
"""Standard errors by which a ratio must be over its bound. A batch has many parts, so one of those needs more."""
_DOUBTS = ("few_positions", "near_bound", "maybe_router")
_MORE, _TOKENS = 256, 96
"""The most rollouts that a search gets besides the kept ones, and the most scored tokens of each."""
_OUT_OF_REACH = 20.0
"""No other stock way to compute a model is tried for an error of this many times the floor."""


@dataclass(frozen=True)
class Batch:
    route: HoldsRollouts
    reference: ModelReference
    session: Session

    @cached_property
    def _survey(self) -> Survey:
        """The other side's cell shares it, if that is judged against the same precision."""
        cell = self.reference.cell
        alike = replace(cell, side=None, finds_precision=False), self.reference.weights.claim
        return self.session.once(("survey", self.route.key, alike), lambda: surveyed(self.route, self.reference))

    @property
    def _own(self) -> SideSurvey:
        return self._survey.sides[self.route.side]

    @cached_property
    def kept(self) -> Kept:
        runs: dict[Request, Runs] = {}
        for request, trace in map(self.route.exchange, self._own.kept):
            again = sum(one.name.partition(" (")[0] == request.name for one in runs)  # a group may share one id
            runs[replace(request, name=f"{request.name} ({again + 1})") if again else request] = Runs(
                [trace], seconds=[0]
            )
        return Kept(runs, longest=self._survey.longest, unlisted=self.route.count - len(runs))

    def unlisted(self) -> Exchanges:
        """The starts of some more rollouts, for a search that the kept ones leave in doubt."""
        kept = {one.tokens for one in self._own.kept}
        others = (one.head(_TOKENS) for one in self.route.rollouts() if one.tokens not in kept)
        return map(self.route.exchange, islice(others, _MORE))

    def judged(self, results: Sequence[RequestResult]) -> list[RequestResult]:
        """The kept requests are the worst of many, so the batch settles their doubts. Its drift goes to the worst."""
        whole, drifts = self._own.whole, any(one.verdict == "drift" for one in results)
        found = list(self._of_the_sampler())
        if not drifts and (over := self._over_the_bound()):
            cause = unexplained_output()
            found.append(Finding("drift", over, (over, cause.stated), stage="unexplained", cause=cause))
        reason = state("within.batch", ratio=whole.ratio)
        is_within = whole.tokens >= ENOUGH and whole.least(-1) <= POOLED.ratio
        settled = Finding("noise", reason, (reason,), settles=(*_DOUBTS, "within")) if is_within else None
        worst = max(results, key=lambda one: one.severity)
        return [one.adding(settled, *found * (one is worst)) for one in results]

    def _of_the_sampler(self) -> Iterator[Finding]:
        for sides in self.route.settings.values():
            if wrong := sides.wrong.get(self.route.side):
                cause = Diagnosis("sampling", wrong)
                yield Finding("drift", wrong, (cause.stated,), stage="head", cause=cause, explains=True)
            elif sides.undecided:
                yield Finding("inconclusive", sides.undecided, (sides.undecided,))

    def _over_the_bound(self) -> Statement | None:
        """The whole batch, or else its part that is most surely over the bound."""
        parts = [(tally.least(_SIGMAS_OF_A_PART), group, tally) for group, tally in self._own.groups.items()]
        whole = self._own.whole.least(_SIGMAS), None, self._own.whole
        least, group, tally = whole if whole[0] > POOLED.ratio else max(parts, key=lambda one: one[0])
        if least <= POOLED.ratio or (least < _OUT_OF_REACH and least <= POOLED.ratio * self._widest_floor):
            return None
        return state("beyond.batch", ratio=tally.ratio, tokens=tally.tokens, part=group and _part(group))

    @cached_property
    def _widest_floor(self) -> float:
        """The largest error of another stock way to compute the model, in times the reference's."""
        reference, side = self.reference, self.route.side
        ways = [None, *(way for way in reference.other_roundings() if way != "state")]
        sums = [0.0] * len(ways)
        models = [reference.oracle_model(), *map(reference.floor_model, ways)]
        for one, (oracle, *floors) in scored_logits(reference, models, self.route.sample):
            sampler = self.route.settings[one.declared].taken_after[side]
            for at, floor in enumerate(floors):
                sums[at] += float(errors_of(reference, one, one.values(side), sampler, oracle, floor)[1].sum())
        return max(sums) / max(sums[0], 1e-30)

    def notes(self, leader: RequestResult) -> list[Statement]:
        drifts, cause = leader.verdict == "drift", leader.decision.cause_name
        own, settings = self._own, list(self.route.settings.values())
        after = [said(one) for one in dict.fromkeys(sides.taken_after[self.route.side] for sides in settings)]
        counts = {"rollouts": self.route.count, "tokens": own.whole.tokens, "ratio": own.whole.ratio}
        notes = [state("note.batch", **counts, after=after), *filter(None, [settings[0].sampled])]
        notes += [state("note.earlier")] * (cause == "unexplained" and not self.reference.cell.earlier)
        if drifts and (uneven := self._uneven()):
            notes.append(uneven)
        alike = own.whole.mismatch < POOLED.ratio * own.whole.floor < own.whole.error
        return notes + [state("note.sides_agree")] * (drifts and alike and len(self._survey.sides) > 1)

    def _uneven(self) -> Statement | None:
        """A way to divide the batch in which some parts are clearly wrong, and others clearly within rounding."""
        for by in ("version", "step", "position", "length"):
            parts = [(group, tally) for group, tally in self._ordered() if group[0] == by]
            wrong = [group for group, tally in parts if tally.least(2) > POOLED.ratio]
            right = [group for group, tally in parts if tally.least(-2) < POOLED.ratio]
            if wrong and right:
                return state("note.uneven", by=by, wrong=list(map(_label, wrong)), right=list(map(_label, right)))
        return None

    def _ordered(self) -> list[tuple[Group, Tally]]:
        return sorted(self._own.groups.items(), key=lambda pair: (pair[0][0], str(pair[0][1]).zfill(20)))

    def record(self) -> BatchRecord:
        sampler = next(iter(self.route.settings.values())).taken_after[self.route.side]
        return {
            "temperature": sampler.temperature,
            "top_k": sampler.top_k,
            "top_p": sampler.top_p,
            "shares": [self._share("all", "all", self._own.whole)]
            + [self._share(group[0], _label(group), tally) for group, tally in self._ordered()],
            "figures": list(self._figures()) if len(self._survey.sides) > 1 else [],
        }

    def _share(self, by: str, label: str, tally: Tally) -> BatchShare:
        error, floor, mismatch = (finite(one / tally.tokens, 4) for one in (tally.error, tally.floor, tally.mismatch))
        mismatch = mismatch if len(self._survey.sides) > 1 else None
        return {"by": by, "label": label, "tokens": tally.tokens, "error": error, "floor": floor, "mismatch": mismatch}

    def _figures(self) -> Iterator[MismatchFigure]:
        expected = self.session.once(("forecast", self.route.key), lambda: forecast(self.route, self.reference))
        measured = self._survey.mismatch.figures()
        for at, (name, (framework, limit)) in enumerate(FIGURES.items()):
            rounding = {str(precision): finite(values[at], 8) for precision, values in expected.items()}
            yield {
                "name": name,
                "framework": framework,
                "limit": limit,
                "measured": finite(measured[at], 8),
                "rounding": rounding,
            }


def _label(group: Group) -> str:
    return group[1] if isinstance(group[1], str) else f"{group[1]}-{range_end(group[1])}"


def _part(group: Group) -> Statement:
    return state("batch_part", by=group[0], label=_label(group))
