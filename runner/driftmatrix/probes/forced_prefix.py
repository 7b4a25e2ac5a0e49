"""A prefix forced in the decode loop, on both caches and in three precisions. Is it a tie? Whom does FP32 favour?"""

import math
from dataclasses import replace

from torch import Tensor

from driftmatrix.kv.cache import same_bits
from driftmatrix.plan.names import Precision
from driftmatrix.probes.subject import Answer, Subject
from driftmatrix.records.types import Scalar
from driftmatrix.trace import Prefilled, Trace


def probe(subject: Subject) -> Answer:
    assert subject.free.produced
    caches = {"reference": subject.free.produced, "live": subject.produced}
    prefix, own = _prefix(subject), subject.cell.precision
    request = replace(subject.request, output=len(prefix) + 1, stop=frozenset())
    coarse: Precision = "fp16" if own == "fp16" else "bf16"
    traces: dict[tuple[str, Precision], Trace] = {}
    for precision in (coarse, "fp32", "head_fp32"):
        decoder = subject.baseline.reference(precision)
        for side, prefilled in caches.items():
            # With no prefix, the logits in question are the prefill's: each precision has to make its own.
            start = prefilled if prefix or precision == own else Prefilled(prefilled.kv, None)
            traces[side, precision] = decoder.decode(request, start, prefix)
    logits = {key: trace.logits[-1] for key, trace in traces.items() if trace.logits is not None}
    (ours, theirs), names = _rivals(subject, prefix, logits["live", own], logits["reference", own])

    table: list[list[Scalar]] = [["cache", "precision", *names, "lead"]]
    leads = {key: float(row[ours]) - float(row[theirs]) for key, row in logits.items()}
    for key, row in logits.items():
        figures = (float(row[ours]), float(row[theirs]), leads[key])
        table.append([*key, *(round(x, 5) if math.isfinite(x) else None for x in figures)])
    tied = [side for side in caches if leads[side, coarse] == 0]
    tie = (
        f"tie in {coarse.upper()} at {float(logits[tied[0], coarse][ours]):g} on {_on(tied)}"
        if tied
        else f"do not tie in {coarse.upper()}"
    )
    favoured = [
        names[0] if leads[side, "fp32"] > 0 else names[1] if leads[side, "fp32"] < 0 else "neither" for side in caches
    ]
    fp32 = (
        f"{favoured[0]} on both caches"
        if favoured[0] == favoured[1]
        else f"{favoured[0]} on the reference's cache and {favoured[1]} on live's"
    )
    changed = not same_bits(logits["live", own], logits["reference", own])
    text = f"At output {len(prefix)} the rivals {tie}. FP32 favours {fp32}."
    lead = _oracle_lead(subject, prefix, ours, theirs)
    if lead and favoured[0] == favoured[1] != (preferred := names[lead < 0]):
        text += f" The oracle, whose cache is not rounded, favours {preferred} by {abs(lead):.2g}."
    text += "" if changed else " The two caches change no bit here, which is no evidence against either."
    verdict = subject.baseline.judge(request, traces["live", own], forced=len(prefix)).verdict
    flips = int(logits["live", own].argmax()) != int(logits["reference", own].argmax())
    return Answer(text, verdict, changed, len(prefix) if flips else None, table)


def _oracle_lead(subject: Subject, prefix: tuple[int, ...], ours: int, theirs: int) -> float | None:
    """The finding quotes the oracle, which can differ from an FP32 decoder on a rounded cache. It saw live's tokens."""
    logits, step = subject.stick.oracle.logits if subject.stick else None, len(prefix)
    if logits is None or step >= len(logits) or prefix != (subject.live.tokens or ())[:step]:
        return None
    return float(logits[step, ours] - logits[step, theirs])


def _on(sides: list[str]) -> str:
    return "both caches" if len(sides) == 2 else "live's cache" if sides == ["live"] else "the reference's cache"


def _prefix(subject: Subject) -> tuple[int, ...]:
    """Given by hand; or the common prefix; or, where nothing differs, up to the reference's closest call."""
    if subject.cell.probe_prefix is not None:
        return subject.cell.probe_prefix
    assert subject.free.tokens is not None and subject.free.logits is not None
    best = subject.free.logits.float().topk(2).values
    closest = int((best[:, 0] - best[:, 1]).argmin())
    return subject.free.tokens[: closest if subject.difference is None else subject.difference]


def _rivals(subject: Subject, prefix: tuple[int, ...], live: Tensor, reference: Tensor) -> tuple[list[int], list[str]]:
    ours, theirs, step = subject.live.tokens or (), subject.free.tokens or (), len(prefix)
    if subject.difference == step and prefix == theirs[:step]:
        pair = [ours[step], theirs[step]]
    else:
        pair = [int(live.argmax()), int(reference.argmax())]
    if pair[0] != pair[1]:
        return pair, [
            f"live's {subject.baseline.piece(pair[0])!r}",
            f"the reference's {subject.baseline.piece(pair[1])!r}",
        ]
    pair[1] = next(token for token in reference.topk(2).indices.tolist() if token != pair[0])
    return pair, [f"{subject.baseline.piece(token)!r} (id {token})" for token in pair]
