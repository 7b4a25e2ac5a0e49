"""The tables and the plots of a batch of RL rollouts, for every format."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from driftmatrix.audit.axes import ABSENT
from driftmatrix.audit.figures import ratio_text, share_ratio
from driftmatrix.audit.row import Row, numbered
from driftmatrix.audit.text import spans
from driftmatrix.notation import digits
from driftmatrix.records.types import BatchRecord

Table = list[list[str]]
"""A header row, then rows."""

FIGURES_NOTE = "The last three columns are about what rounding alone would give here, at that precision on both sides."
SHARES_NOTE = "Each side's mean error is in times what rounding gives, and the mismatch between them in nats."
_PRECISIONS = {"bf16": "BF16", "head_fp32": "FP32 head", "fp16": "FP16"}


def batch_of(row: Row) -> BatchRecord | None:
    return row.head.get("batch") if row.head else None


def batches(rows: Sequence[Row]) -> Iterator[tuple[str, dict[str, BatchRecord]]]:
    """For each batch, a title and what each of its sides showed."""
    found: defaultdict[str, list[tuple[int, Row, BatchRecord]]] = defaultdict(list)
    for number, row, _ in numbered(rows):
        if batch := batch_of(row):
            found[repr({**row.cell, "side": None, "conflict": row.conflict})].append((number, row, batch))
    for cells in found.values():
        by_side = sorted(cells, key=lambda cell: str(cell[1].cell.get("side")))
        title = f"{cells[0][1].cell['file']} (cell{'s' * (len(cells) > 1)} {spans([number for number, _, _ in cells])})"
        yield title, {str(row.cell.get("side") or "rollout"): batch for _, row, batch in by_side}


def figures_table(sides: dict[str, BatchRecord]) -> Table:
    """Empty for a file with one side."""
    rows = [
        [
            one["name"],
            one["framework"],
            *map(_number, (one["limit"], one["measured"], *map(one["rounding"].get, _PRECISIONS))),
        ]
        for one in next(iter(sides.values()))["figures"]
    ]
    return [["mismatch", "framework", "its limit", "this batch", *_PRECISIONS.values()], *rows] if rows else []


def shares_table(sides: dict[str, BatchRecord]) -> Table:
    """A way of dividing the batch that gives only one part is left out."""
    parts = list(zip(*(batch["shares"] for batch in sides.values()), strict=False))
    kinds = [shares[0]["by"] for shares in parts]
    rows = [
        [" ".join(dict.fromkeys([first["by"], first["label"]])), f"{first['tokens']:,}"]
        + [ratio_text(share_ratio(one)) for one in (first, *others)]
        + [_number(first["mismatch"])]
        for first, *others in parts
        if first["by"] == "all" or kinds.count(first["by"]) > 1
    ]
    return [["part", "tokens", *sides, "mismatch"], *rows]


def plots(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """The mismatch and each side's error by position, and by step if there are several, over all of the batches."""
    found = []
    for by in ("position", "step"):
        sums: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0.0, 0.0]))
        for _, sides in batches(rows):
            for side, share in (
                (side, one) for side, batch in sides.items() for one in batch["shares"] if one["by"] == by
            ):
                for name, value in (
                    ("mismatch", share["mismatch"]),
                    (side, share["error"]),
                    ("rounding", share["floor"]),
                ):
                    if value is not None:
                        total = sums[name][share["label"]]
                        total[:] = total[0] + value * share["tokens"], total[1] + share["tokens"]
        labels = sorted(
            {label for own in sums.values() for label in own}, key=lambda one: one.partition("-")[0].zfill(20)
        )
        if len(labels) > (by == "step"):
            lines = {
                name: [own[at][0] / own[at][1] if at in own else None for at in labels] for name, own in sums.items()
            }
            found.append({"by": "output position" if by == "position" else by, "labels": labels, "lines": lines})
    return found


def _number(value: float | None) -> str:
    """Figures that are 1 without a mismatch show enough digits to tell how far from 1 they are."""
    return ABSENT if value is None else digits(value, 5 if 0.9 < value < 1.1 else 3)
