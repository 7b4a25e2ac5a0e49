"""The request alone, cold and then on a warm prefix cache. Does a cache hit change the answer?"""

from dataclasses import replace

from driftmatrix.explain.case import Case
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.reference.judging import judge_against
from driftmatrix.routes.abilities import Warms
from driftmatrix.routes.route import Route
from driftmatrix.statement import state


def probe(case: Case) -> Answer:
    caching = case.needs(Warms).warm()
    if case.request.sampler:
        return _sampled(case, caching)
    # The second call fills the cache, and the third hits it.
    cold, filling, warm = map(case.alone, (case.route, caching, caching))
    control = case.tried(warm, cold)
    for trace in () if control.drifts else (cold, filling):
        if (earlier := case.tried(trace, case.live)).drifts:
            return Answer.of(earlier, state("prefix_cache.earlier", cold=trace is cold), trace)
    before, hit = (trace.served["cached_tokens"] if trace.served else None for trace in (cold, warm))
    if (before or hit == 0) and not control.drifts:
        return replace(Answer.of(control, state("prefix_cache.no_hit", before=before)), verdict="inconclusive")
    same = (warm.tokens, warm.text) == (cold.tokens, cold.text)
    said = state("prefix_cache", hit=hit, changed=control.changed_bits, same_tokens=same, verdict=control.verdict)
    return Answer.of(control, said, warm)


def _sampled(case: Case, caching: Route) -> Answer:
    """Two sampled outputs cannot be compared, so the warm one is only judged against the oracle."""
    _, warm = map(case.alone, (caching, caching))
    hit = warm.served["cached_tokens"] if warm.served else None
    verdict = judge_against(case.reference, case.request, warm).verdict
    if hit == 0 and verdict != "drift":
        return Answer(state("prefix_cache.no_hit", before=None), "inconclusive")
    return Answer(state("prefix_cache.sampled", hit=hit, verdict=verdict), verdict, rerun=warm)
