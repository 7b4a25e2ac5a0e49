"""Each side's cache in the other's decoder. Does the difference travel with the cache, or stay with the decoder?"""

from driftmatrix.explain.case import Case
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.kv.cache import same_kv
from driftmatrix.routes.abilities import Resumes
from driftmatrix.statement import state
from driftmatrix.verdict import worst


def probe(case: Case) -> Answer:
    travels = case.replayed(case.produced)
    if not (route := case.route.offers(Resumes)):
        said = state("kv_replay", travels=travels.outcome, stays=None, cannot=case.cannot("Resumes"))
        return Answer.of(travels, said, travels=travels)

    caches = (case.reference.prefilled(request.ids, case.cell.reference_width) for request in case.requests)
    trace = case.together("kv_replay", lambda: route.resume(case.requests, caches)).head(case.short.output)
    stays, expected = case.tried(trace, case.expected, case.short), case.expected.head(case.short.output)
    in_head = not expected.decoded_kv or bool(trace.decoded_kv and same_kv(trace.decoded_kv, expected.decoded_kv))
    both = (travels, stays)
    return Answer(
        state("kv_replay", travels=travels.outcome, stays=stays.outcome),
        worst(control.verdict for control in both),
        any(control.changed_bits for control in both),
        min((control.first_difference for control in both if control.first_difference is not None), default=None),
        facts={"travels": travels, "stays": stays, "stays_in_head": in_head},
    )
