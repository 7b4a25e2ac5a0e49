"""Live's prefill, a second time. Are the first token, K and V bit-equal?"""

from dataclasses import replace

from driftmatrix.explain.case import Case, same_prefill
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.kv.cache import same_bits
from driftmatrix.routes.abilities import Prefills, Resumes
from driftmatrix.statement import state


def probe(case: Case) -> Answer:
    route, first = case.needs(Prefills), case.produced
    start, place = divmod(case.requests.index(case.request), size := route.prefill_batch)
    second = list(route.prefill(case.requests[start * size :][:size]))[place]
    if same_prefill(first, second):
        return Answer(state("kv_repeat.stable"), "exact", False, facts={"steady": True})
    layers = case.reference.shape.attending
    keys, values = (
        sum(same_bits(first.kv[layer][side], second.kv[layer][side]) for layer in layers) for side in (0, 1)
    )
    same_token = len({int(result.logits.argmax()) for result in (first, second) if result.logits is not None}) < 2
    apart = case.apart(first.kv, second.kv)
    counts = {"same_keys": keys, "same_values": values, "layers": len(layers)}
    said = state("kv_repeat", **counts, same_token=same_token, ratio=max(ratio.ratio for ratio in apart[1:]))
    answer = Answer(said, "noise", True, None if same_token else 0, facts={"unsteady": True})
    if not any(ratio.beyond for ratio in apart):
        return answer
    resumes = case.route.offers(Resumes)
    rerun = case.resumed(resumes, second) if resumes else case.reference.stepwise().decode(case.request, second)
    return replace(answer, verdict="drift", facts={"unsteady": True, "erratic": True}, rerun=rerun)
