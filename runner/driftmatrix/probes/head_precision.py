"""Both sides decode freely with an FP32 output head. Is that a general fix?"""

from dataclasses import replace

from driftmatrix.judge.tokens import first_difference
from driftmatrix.probes.subject import Answer, DoesNotApplyError, Subject
from driftmatrix.routes.live import LiveRoute
from driftmatrix.trace import Prefilled


def probe(subject: Subject) -> Answer:
    cell, produced, route = subject.cell, subject.produced, subject.route
    if cell.precision != "bf16":
        raise DoesNotApplyError(f"It asks what an FP32 head does for BF16, and this cell is {cell.precision}.")
    producer = "head_fp32" if cell.prefill_precision == "bf16" else cell.prefill_precision
    wider = replace(cell, precision="head_fp32", prefill_precision=producer)
    baseline = subject.baseline.varied(wider)
    if isinstance(route, LiveRoute):
        trace = subject.together("head_precision", lambda: route.varied(wider).serve(subject.requests))
    else:
        trace = baseline.reference().decode(subject.request, Prefilled(produced.kv, None))
    before = subject.difference
    after = first_difference(trace.tokens or (), baseline.free(subject.request).tokens or ())
    if after is None:
        text = "With an FP32 head the tokens are equal, as they were without."
        if before is not None:
            text = (
                f"An FP32 head removes the difference at {before}, and none follows in {subject.request.output} tokens."
            )
    elif before is None:
        text = f"No fix: the tokens were equal, and with an FP32 head they differ at {after}."
    elif after == before:
        text = f"No fix: with an FP32 head the first difference is still at {before}."
    else:
        text = f"No general fix: an FP32 head moves the first difference from {before} to {after}."
    verdict = baseline.judge(subject.request, trace).verdict
    return Answer(text, verdict, True, after, [["head", "first difference"], ["bf16", before], ["fp32", after]])
