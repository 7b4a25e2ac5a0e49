"""The same requests on a second server, such as the unsplit one. How does each stand against the oracle?"""

from dataclasses import replace

from driftmatrix.judge.tokens import first_difference
from driftmatrix.probes.subject import Answer, DoesNotApplyError, Subject
from driftmatrix.records.types import Scalar


def probe(subject: Subject) -> Answer:
    first = subject.server
    if not subject.cell.server_compare_url:
        raise DoesNotApplyError("There is no second server. Give one in server.compare_url.")
    second = replace(first, cell=replace(subject.cell, server_url=subject.cell.server_compare_url))
    trace = subject.together("compare", lambda: second.serve(subject.requests))
    table: list[list[Scalar]] = [["server", "verdict", "against the oracle"]]
    for name, served in (("server.url", subject.live), ("server.compare_url", trace)):
        judgement = subject.baseline.judge(subject.request, served)
        table.append([name, judgement.verdict, judgement.reason])
    apart = first_difference(trace.tokens or (), subject.live.tokens or ())
    same = "Their text differs" if trace.text != subject.live.text else "Their output is the same"
    between = same if apart is None else f"They part at output {apart}"
    text = f"The second server is {table[2][1]} and the first {table[1][1]}. {between}. The second: {table[2][2]}"
    return replace(subject.tried("the second server", trace, subject.live).answer(text), table=table)
