"""The few figures that stand for a cell in a table."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from driftmatrix.audit.axes import ABSENT
from driftmatrix.audit.row import Row, is_weak, requests_of, tokens_differ
from driftmatrix.records.types import BatchShare, Output, RatioRecord, RequestRecord

KV = ("layer", "slot", "state")
LOGITS = ("logits", "position")
RATIOS = (*LOGITS, "choice", *KV)


@dataclass(frozen=True)
class Figures:
    """A row's results as short texts, the same in the terminal, Markdown and HTML."""

    evidence: str
    first_difference: str
    kv: str
    logits: str
    stage: str
    cause: str
    operator: str


def figures(row: Row) -> Figures:
    return Figures(
        _evidence(row),
        _first_difference(row),
        ratio_text(largest(row, KV)),
        ratio_text(largest(row, LOGITS)),
        "unknown" if row.stage == "unexplained" else row.stage or ABSENT,
        "not found" if row.cause == "unexplained" else row.cause or ABSENT,
        row.operator or ABSENT,
    )


def worst_ratios(row: Row) -> dict[str, RatioRecord]:
    """The largest ratio of each name over the cell's requests."""
    worst: dict[str, RatioRecord] = {}
    for request in requests_of(row):
        for ratio in request["ratios"]:
            if ratio["name"] not in worst or _size(ratio) > _size(worst[ratio["name"]]):
                worst[ratio["name"]] = ratio
    return worst


def largest(row: Row, names: Iterable[str]) -> float | None:
    """The largest of the named ratios: infinite where one is not finite, and None where none was measured.

    A batch of rollouts has its mean, unless one rollout by itself is beyond a bound.
    """
    batch = row.head.get("batch") if row.head and "logits" in names else None
    if batch and not any(_size(one) > one["bound"] and row.verdict == "drift" for one in worst_ratios(row).values()):
        return share_ratio(batch["shares"][0])
    return max((_size(ratio) for name, ratio in worst_ratios(row).items() if name in names), default=None)


def error_of(row: Row) -> float | None:
    """The one figure that stands for a cell, in times what rounding gives."""
    return largest(row, (*KV, *LOGITS))


def share_ratio(share: BatchShare) -> float | None:
    return share["error"] / share["floor"] if share["error"] is not None and share["floor"] else None


def ratio_text(ratio: float | None) -> str:
    if ratio is None:
        return ABSENT
    if math.isinf(ratio):
        return "NaN"
    return f"{ratio:.1f}" if ratio < 99.95 else f"{ratio:.0f}" if ratio < 99_999 else f"{ratio:.0e}"


def around_difference(request: RequestRecord) -> tuple[str, str, str]:
    """Where the outputs part, and the next few words of live and of the reference, in quotes."""
    index, outputs = request["first_difference"], (request["live"], request["reference"])
    if index is None and request["tokens_equal"] is not False:
        return "none" if request["tokens_equal"] else ABSENT, ABSENT, ABSENT
    shared = shared_characters(request)

    def rest(output: Output) -> str:
        by_token = index is not None and all(one["pieces"] for one in outputs)
        text = "".join(output["pieces"][index:][:8]) if by_token else output["text"][shared : shared + 40]
        return '"' + text.replace("\n", "\\n") + '"'

    where = f"character {shared}" if index is None else str(index)
    if request["divergence"]:
        where += ", before EOS" if request["divergence"]["before_eos"] else ", after EOS"
    return where, rest(outputs[0]), rest(outputs[1])


def shared_characters(request: RequestRecord) -> int:
    """How long the two texts are the same, which is all there is to go by where a server gave no ids."""
    ours, theirs = request["live"]["text"], request["reference"]["text"]
    unequal = (index for index, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one != other)
    return next(unequal, min(len(ours), len(theirs)))


def _size(ratio: RatioRecord) -> float:
    return math.inf if ratio["ratio"] is None else ratio["ratio"]


def _evidence(row: Row) -> str:
    """The kinds of evidence to show: the strong ones, which imply the weak ones, or else the best of the weak."""
    strong = [kind for kind in ("kv", "logits", "top_logprobs") if kind in row.evidence]
    kinds = "+".join(strong[:2] or [kind for kind in ("ids", "text") if kind in row.evidence][:1]) or ABSENT
    return f"{kinds} (weak)" if is_weak(row) else kinds


def _first_difference(row: Row) -> str:
    if row.first_difference is not None:
        return str(row.first_difference)
    if tokens_differ(row):
        return "unknown"
    return "none" if requests_of(row) and row.head and row.head["tokens_equal"] else ABSENT
