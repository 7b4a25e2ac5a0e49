"""A request is cancelled in mid-decode, and this one takes over its blocks. Does anything leak?"""

from dataclasses import replace

from driftmatrix.probes.subject import Answer, Subject
from driftmatrix.routes.decoder import Job


def probe(subject: Subject) -> Answer:
    route, request = subject.built_in.varied(subject.cell.alone()), subject.request
    # As long as the lane allows, so that stale values lie in nearly every slot that this request has not written.
    earlier = replace(
        request,
        ids=(*request.ids[::-1], *request.ids * request.output)[: len(request.ids) + request.output // 2],
        stop=frozenset(),
    )
    earlier = replace(earlier, name="cancelled", output=request.output - request.output // 2)
    (stale,) = route.prefill([earlier])
    jobs = [Job(earlier, stale, cancel_after=max(1, earlier.output - 1)), Job(request, subject.produced)]
    reused = dict(route.decoder([request]).run(jobs))[request]
    tried = subject.tried("a reused lane", reused, route.resume(request, subject.produced))
    if tried.control.changed_bits:
        text = "Something leaks: on a cancelled request's blocks, the result differs from that in a fresh pool."
        return replace(tried.answer(text), verdict="drift" if tried.control.drifts else "inconclusive")
    return tried.answer("Nothing leaks: on a cancelled request's blocks, the result is bit-equal to a fresh pool's.")
