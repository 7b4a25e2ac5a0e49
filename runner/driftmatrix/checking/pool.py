"""Evidence that is too thin in any one request, added up over a cell's."""

from dataclasses import dataclass, field
from statistics import median

from driftmatrix.checking.findings import Finding
from driftmatrix.checking.result import RequestResult
from driftmatrix.explain.diagnosis import of_choices, unexplained_output
from driftmatrix.judge.bounds import BOUNDS, ENOUGH
from driftmatrix.judge.choices import FALSE_ALARMS, Choices
from driftmatrix.judge.judgement import Judgement
from driftmatrix.statement import state
from driftmatrix.verdict import Stage, Verdict

_ONLY_CHOICES = ("choices.few", "choices.fit")
"""The reasons for the verdict of a request that shows sampled ids alone."""
_SIGMAS = 2.5
"""The count of requests over the bound must pass half by this many standard deviations, which takes 7 requests."""


@dataclass
class Pool:
    choices: Choices = field(default_factory=Choices)
    model_is_right: bool = True
    """Whether every sampled request came with logits or logprobs that are within their bounds."""
    positions: int = 0
    errors: float = 0.0
    floors: float = 0.0
    """This and `errors` are sums of squares, in nats squared."""
    ratios: set[float] = field(default_factory=set)
    """The `logits` ratio of each request that is judged by its size and does not drift. Equal repeats count once."""

    def add(self, judgement: Judgement) -> None:
        if judgement.choices and judgement.verdict != "drift":
            self.choices += judgement.choices
            self.model_is_right &= judgement.model_is_right
        if judgement.steps and judgement.reason.kind in ("within", "few_positions", "near_bound"):
            self.ratios |= {ratio.ratio for ratio in judgement.ratios if ratio.name == "logits"}
        if judgement.steps and judgement.reason.kind in ("within", "few_positions"):
            self.positions += len(judgement.steps.index)
            self.errors += float(judgement.steps.error.square().sum())
            self.floors += float(judgement.steps.floor.square().sum())

    def finding_for(self, verdict: Verdict, kind: str | None, sampled: bool) -> Finding | None:
        """What all requests together add for one that has this verdict and this kind of reason."""
        if sampled and verdict not in ("drift", "error"):
            together, reason = self.choices.weigh(FALSE_ALARMS)
            if together == "drift":
                cause = of_choices(self.model_is_right)
                stage: Stage = "decode" if self.model_is_right else "unexplained"
                return Finding(together, reason, (reason, cause.stated), stage=stage, cause=cause)
            if kind in _ONLY_CHOICES:
                return Finding(together, reason, (reason,), settles=_ONLY_CHOICES)
        if kind in ("within", "near_bound", "few_positions") and (ratio := self._common_excess()):
            reason, cause = state("together", ratio=ratio, count=len(self.ratios)), unexplained_output()
            return Finding("drift", reason, (reason, cause.stated), stage="unexplained", cause=cause)
        if kind == "few_positions" and self.positions >= ENOUGH:
            reason = state("within", ratio=(ratio := (self.errors / self.floors) ** 0.5))
            return Finding("noise", reason, (reason,), settles=(kind,)) if ratio <= BOUNDS["logits"] else None
        return None

    def _common_excess(self) -> float | None:
        """The median ratio, if so many requests are over the bound that chance does not explain it."""
        over, count = sum(ratio > BOUNDS["logits"] for ratio in self.ratios), len(self.ratios)
        return median(self.ratios) if over - count / 2 > _SIGMAS * count**0.5 / 2 else None

    def added_to(self, result: RequestResult) -> RequestResult:
        reason = result.decision.reason
        return result.adding(
            self.finding_for(result.verdict, reason.kind if reason else None, bool(result.request.sampler))
        )
