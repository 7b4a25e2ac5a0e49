"""What a record says of its modules: how live's tensors were matched, and the figures for a picture."""

from collections.abc import Iterator, Sequence
from typing import Any

from driftmatrix.audit.row import Row, numbered, requests_of
from driftmatrix.records.types import Modules

MATCH_COLUMNS = ("live's tensor", "is taken for", "placed by")
CORRECTION = (
    "To correct a line, put it in a file as `tensor: module`, or `tensor: null`, and give that as activation.map."
)
_BY = {"map": "activation.map", "name": "name", "value": "value", "pattern": "pattern of names", "effect": "effect"}


def match_rows(modules: Modules) -> list[list[str]]:
    """Tensors that have transformers' own names need no line."""
    matched = [
        [one["name"], one["site"], ", ".join(f"{_BY.get(by, by)} ({count})" for by, count in one["by"].items())]
        for one in modules["matched"]
        if set(one["by"]) != {"name"}
    ]
    return matched + [[one["name"], f"nothing ({one['count']})", one["reason"]] for one in modules["unmatched"]]


def matchings(rows: Sequence[Row]) -> Iterator[tuple[int, list[list[str]]]]:
    """Each distinct matching, with the number of the first cell that has it."""
    seen: list[object] = []
    for number, row, _ in numbered(rows):
        for modules in filter(None, (request["modules"] for request in requests_of(row))):
            lines = match_rows(modules)
            if lines and (pairs := [line[:2] for line in lines]) not in seen:
                seen.append(pairs)
                yield number, lines


def picture(modules: Modules) -> dict[str, Any]:
    """A row for each kind of module, and a column for each layer. A module outside the layers fills its row."""
    return {
        "layers": modules["layers"],
        "rows": [
            role.partition("{n}")[2].lstrip(".") or ("layer output" if "{n}" in role else role)
            for role in modules["roles"]
        ],
        "roles": modules["roles"],
        "squares": [[one["role"], one["layer"], one["ratio"], one["wrong"]] for one in modules["readings"]],
    }
