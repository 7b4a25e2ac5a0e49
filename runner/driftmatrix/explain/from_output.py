"""The order of the longer searches of a cell's worst request, in its logits or logprobs."""

from collections.abc import Iterable

from driftmatrix.explain.case import Case
from driftmatrix.explain.evidence.output import Projection
from driftmatrix.explain.in_inputs import in_other_weights, in_packing, in_padding, in_pictures
from driftmatrix.explain.in_model import in_model
from driftmatrix.explain.worst_output import Searched, WorstOutput, output_may_tell
from driftmatrix.routes.abilities import Replays


def search_output(case: Case, others: Iterable[Case], blames_modules: bool, failures: list[str]) -> Searched:
    """`others` are the cell's other requests, the worst first."""
    if not (case.judgement.steps and case.judgement.by_size) or case.route.offers(Replays) is not None:
        return Searched()
    worst = WorstOutput(Projection(case), iter(others), failures)
    found = in_other_weights(worst) or in_pictures(worst) or in_packing(worst)
    found = found or (in_model(worst, blames_modules) if output_may_tell(case) else Searched())
    return found if found.cause else in_padding(worst) or found
