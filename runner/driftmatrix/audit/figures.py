"""The few figures that stand for a cell in a table."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from driftmatrix import notation
from driftmatrix.audit.axes import ABSENT
from driftmatrix.audit.row import LIVE, Row, is_weak, leader_of, requests_of, shows_only_chosen, tokens_differ
from driftmatrix.records.types import BatchShare, Output, Parameters, RatioRecord, RequestRecord

KV = ("layer", "slot", "state")
LOGITS = ("logits", "position")
RATIOS = (*LOGITS, "choice", *KV)


@dataclass(frozen=True)
class Figures:
    """A row's results as short texts, the same in the terminal, Markdown and HTML."""

    evidence: str
    first_difference: str
    error: str
    stage: str
    cause: str
    operator: str


def figures(row: Row) -> Figures:
    return Figures(
        _evidence(row),
        _first_difference(row),
        ratio_text(error_of(row)),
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
    """The largest of the named ratios: infinite where one is not finite, and None where none was measured."""
    return max((_size(ratio) for name, ratio in worst_ratios(row).items() if name in names), default=None)


def error_of(row: Row) -> float | None:
    """The one figure that stands for a cell, in times what rounding gives: the one that its finding rests on.

    That is a faulty module's own error, else the figure in the reason for the verdict, else a batch's mean. A drift
    that rests on no figure, such as a wrong prompt or a trainer's other sampler, has none.
    """
    leader, requests = leader_of(row), requests_of(row)
    said = requests[leader]["statements"] if leader is not None and requests else []
    reasons = sorted(
        (one for one in said if not one["kind"].startswith("note.")), key=lambda one: one["kind"] != "operator"
    )
    if (stated := next((size for size in map(_stated, reasons) if size is not None), None)) is not None:
        return stated
    if batch := row.probe == LIVE and row.cause != "sampling" and row.head and row.head.get("batch"):
        return share_ratio(batch["shares"][0])
    return None if said and row.verdict == "drift" else largest(row, (*KV, *LOGITS))


def _stated(statement: Parameters) -> float | None:
    if statement["kind"] in ("not_finite", "aborted.not_finite"):
        return math.inf
    inner = statement.get("ratio", statement.get("reason"))
    if isinstance(inner, dict):
        return _stated(inner)
    return None if "ratio" not in statement else math.inf if inner is None else float(inner)


def share_ratio(share: BatchShare) -> float | None:
    return share["error"] / share["floor"] if share["error"] is not None and share["floor"] else None


def ratio_text(ratio: float | None) -> str:
    return ABSENT if ratio is None else notation.ratio_text(ratio)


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


def evidence_names(row: Row) -> list[str]:
    """A record has one word for logprobs, whether or not the rivals' came with the chosen token's."""
    return ["chosen_logprob" if kind == "top_logprobs" and shows_only_chosen(row) else kind for kind in row.evidence]


def _evidence(row: Row) -> str:
    """The kinds of evidence to show: the strong ones, which imply the weak ones, or else the best of the weak."""
    names = evidence_names(row)
    kinds = "+".join([kind for kind in names if kind not in ("ids", "text")][:2] or names[:1]) or ABSENT
    return f"{kinds} (weak)" if is_weak(row) else kinds


def _first_difference(row: Row) -> str:
    if row.first_difference is not None:
        return str(row.first_difference)
    if tokens_differ(row):
        return "unknown"
    return "none" if requests_of(row) and row.head and row.head["tokens_equal"] else ABSENT
