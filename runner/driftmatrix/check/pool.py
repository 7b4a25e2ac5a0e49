"""Evidence that is too thin in any one request, added up over a cell's."""

from dataclasses import dataclass, field, replace

from driftmatrix.check.result import RequestResult
from driftmatrix.explain.causes import of_choices
from driftmatrix.judge.bounds import BOUNDS, ENOUGH
from driftmatrix.judge.choices import FALSE_ALARMS, Choices
from driftmatrix.judge.judgement import Judgement
from driftmatrix.statement import Statement, state
from driftmatrix.verdict import Stage, Verdict


@dataclass
class Pool:
    pools_positions: bool
    """A recorded run cannot be asked for longer outputs, so its short ones count together."""
    choices: Choices = field(default_factory=Choices)
    model_is_right: bool = True
    """Whether every sampled request came with logits or logprobs that are within their bounds."""
    positions: int = 0
    errors: float = 0.0
    floors: float = 0.0
    """This and `errors` are sums of squares, in nats squared."""

    def add(self, judgement: Judgement) -> None:
        if judgement.choices and judgement.verdict != "drift":
            self.choices += judgement.choices
            self.model_is_right &= judgement.model_is_right
        if judgement.steps and judgement.reason.kind in ("within", "few_positions"):
            self.positions += len(judgement.steps.index)
            self.errors += float(judgement.steps.error.square().sum())
            self.floors += float(judgement.steps.floor.square().sum())

    def verdict_for(self, verdict: Verdict, kind: str, sampled: bool) -> tuple[Verdict, Statement] | None:
        """The pool's verdict for a request with this verdict and this kind of reason; None if its own stands."""
        if sampled and verdict not in ("drift", "error"):
            together = self.choices.weigh(FALSE_ALARMS)
            if together[0] == "drift" or kind in ("choices.few", "choices.fit"):
                return together
        if kind == "few_positions" and self.pools_positions and self.positions >= ENOUGH:
            ratio = (self.errors / self.floors) ** 0.5
            return ("noise", state("within", ratio=ratio)) if ratio <= BOUNDS["logits"] else None
        return None

    def settled(self, result: RequestResult) -> RequestResult:
        pooled = result.reason and self.verdict_for(result.verdict, result.reason.kind, bool(result.request.sampler))
        if not pooled:
            return result
        verdict, reason = pooled
        said = tuple(reason if one is result.reason else one for one in result.said)
        if verdict != "drift":
            return replace(result, verdict=verdict, said=said)
        cause = of_choices(self.model_is_right)
        stage: Stage = "decode" if self.model_is_right else "unexplained"
        return replace(result, verdict=verdict, said=(*said, cause.stated), reason=reason, stage=stage, cause=cause)
