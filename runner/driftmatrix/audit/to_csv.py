"""The audit as CSV: one line per row, a column for every key of the cells, and an empty field for null."""

import csv
import io
import math
import re

from driftmatrix.audit.axes import NOT_APPLIED, show
from driftmatrix.audit.figures import RATIOS, error_of, largest
from driftmatrix.audit.merge import Audit
from driftmatrix.audit.row import LIVE, Row, is_weak, not_applied
from driftmatrix.audit.text import one_line

_RESULTS = (
    *("probe", "verdict", "first_difference", "tokens_equal", "stage", "other_stages", "cause", "evidence", "weak"),
    *("logits_ratio", "position_ratio", "choice_ratio", "layer_ratio", "slot_ratio", "finding", "conflict", "id"),
    *("operator", "state_ratio", "error"),
)
"""A new column goes last, so that a program may read these by position."""


def render(audit: Audit) -> str:
    keys = list(dict.fromkeys(key for row in audit.rows for key in row.cell))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_field, [*keys, *_RESULTS]))
    writer.writerows(map(_field, [*_cell(row, keys), *_results(row)]) for row in audit.rows)
    return text.getvalue()


def _cell(row: Row, keys: list[str]) -> list[object]:
    values = {key: show(key, value) if isinstance(value, list) else value for key, value in row.cell.items()}
    values |= dict.fromkeys(not_applied(row), NOT_APPLIED)
    return [values.get(key) for key in keys]


def _results(row: Row) -> list[object]:
    live = row.head if row.probe == LIVE else None
    fields = {
        "tokens_equal": live["tokens_equal"] if live else None,
        "other_stages": " ".join(live["other_stages"]) if live else None,
        "evidence": " ".join(row.evidence),
        "weak": is_weak(row),
        "error": _rounded(error_of(row)),
        **{f"{name}_ratio": _rounded(largest(row, [name])) for name in RATIOS},
    }
    return [fields[name] if name in fields else getattr(row, name) for name in _RESULTS]


def _rounded(ratio: float | None) -> float | None:
    return ratio if ratio is None or math.isinf(ratio) else float(f"{ratio:.4g}")


def _field(value: object) -> object:
    """Text that a spreadsheet would run gets an apostrophe, also after a semicolon, where some locales split."""
    if not isinstance(value, str):
        return value
    return _FORMULA.sub("'", one_line(value))


_FORMULA = re.compile(r'(?:^|(?<=;))(?=[ "]*[=+@-])')
