"""How far a verdict reaches: the precision that it was judged against, how sharp a pass was, and the edges left out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from driftmatrix.audit.row import Row, not_applied
from driftmatrix.audit.text import count
from driftmatrix.errors import InputError
from driftmatrix.notation import percent
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.edges import well_past
from driftmatrix.plan.shell import rerun_command
from driftmatrix.records.types import EdgeRecord
from driftmatrix.secret import scrubbed
from driftmatrix.verdict import Basis

_BASES: dict[Basis, str] = {
    "stated": "as stated",
    "given": "as stated, since the engine was given that precision",
    "reported": "as found in what live reports",
    "values": "as found from the grid that its values lie on",
    "error": "as found from the size of its error",
    "layers": "as found in the layers that are right",
    "fault": "as found from its error apart from the fault",
    "assumed": "as assumed, since nothing in live's output shows a finer precision",
}
_FAULTS = {"attention_scale": "the attention scores of every layer", "logit_scale": "the logits"}
_BUNDLED_TOKENS = 9216
"""The longest prompt that the bundled text is sure to fill."""


def judged_against(live: Sequence[Row]) -> Iterator[str]:
    judged = [one for row in live if row.head and row.verdict != "error" and (one := row.head["judged"])]
    parts = []
    for precision, number in Counter(one["precision"] for one in judged).items():
        bases = list(dict.fromkeys(_BASES[one["basis"]] for one in judged if one["precision"] == precision))
        bases = ["as found from the evidence"] if bases[1:] and all("as found" in one for one in bases) else bases
        name = "BF16 with an FP32 head" if precision == "head_fp32" else precision.upper()
        parts.append(name + f" in {count(number, 'cell')}" * (number < len(judged)) + f", {', or '.join(bases)}")
    yield from [f"Live was judged against the rounding of {'; and of '.join(parts)}."] * bool(parts)


def found_gpus(live: Sequence[Row]) -> Iterator[str]:
    heads = (row.head for row in live if row.head and row.cell.get("reference.device") is None)
    if used := sorted({head["provenance"]["devices"].get("reference", "cpu") for head in heads} - {"cpu"}):
        yield f"The reference ran on {' and '.join(used)}, which nothing else used. reference.device=cpu keeps it off."


def sharpest(passing: Sequence[Row]) -> Iterator[str]:
    """The range of the cells' sharpness for one kind of fault, which is the attention's wherever a cell has that."""
    found = [one for row in passing if row.head and (one := row.head["sharpness"])]
    if found:
        fault = min(one["fault"] for one in found)
        sizes = [one["size"] for one in found if one["fault"] == fault]
        least, most = percent(min(sizes)), percent(max(sizes))
        size = least if least == most else f"{least} (in the bluntest cell, {most})"
        yield f"A fault would have shown if it made {_FAULTS[fault]} too large by as little as {size}."


def unreached_edges(live: Sequence[Row]) -> Iterator[str]:
    """For each model, the edges that no cell crossed."""
    compared = [(row, row.head["edges"]) for row in live if row.head and row.verdict != "error"]
    done = {(row.cell.get("model"), edge["length"]) for row, edges in compared for edge in edges if edge["reached"]}
    for row, edges in sorted(compared, key=lambda pair: not _lacked_room(pair[0])):
        for edge in (edge for edge in edges if (row.cell.get("model"), edge["length"]) not in done):
            done.add((row.cell.get("model"), edge["length"]))
            yield f"Not tested: the model's {edge['name']} at {count(edge['length'], 'token')}. {_how(row, edge)}"


def _lacked_room(row: Row) -> bool:
    return "input" in not_applied(row)


def _how(row: Row, edge: EdgeRecord) -> str:
    with suppress(KeyError, TypeError, ValueError, InputError):  # the record may have been edited
        if (cell := Cell.of(row.cell)).applies("input") and "planted" not in row.cell:
            length = well_past(edge["length"])
            keys = {"input": length, "requests": 1, "context": None, "edge": None, "workload": "single"}
            cell = cell.but(**keys, prompts="plain" if length <= _BUNDLED_TOKENS else "YOUR_LONG_TEXT.txt")
            room = "Start live with room for it, and run" if _lacked_room(row) else "To reach it"
            return f"{room}: {scrubbed(rerun_command(cell))}"
    return "Record a longer request to reach it."
