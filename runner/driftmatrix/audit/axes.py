"""Which keys tell the cells of an audit apart, and which are the same for all."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from driftmatrix.audit.row import Row, live_rows, not_applied, requests_of
from driftmatrix.records.types import Value

NOT_APPLIED = "n/a"
ABSENT = "-"

_NULL_MEANS = {"input": "as written", "width": "own length"}
_FIRST = ("planted", "file", "model", "server", "prefill", "precision")  # what names a cell goes before its sizes


@dataclass(frozen=True)
class Axes:
    varying: tuple[str, ...]
    fixed: dict[str, str]  # as shown; a key that only follows others says how
    not_applied: tuple[str, ...]  # to any cell
    _ambiguous: frozenset[str]  # keys whose untested values alone tell some cells apart

    def shown(self, row: Row, key: str) -> str:
        if key not in row.cell:
            return ABSENT
        if key in not_applied(row):
            return f"{NOT_APPLIED} ({show(key, row.cell[key])})" if key in self._ambiguous else NOT_APPLIED
        return show(key, row.cell[key])

    def label(self, row: Row) -> str:
        """A name for the row's cell among these cells."""
        return " ".join(f"{key}={self.shown(row, key)}" for key in self.varying if key in row.cell)


def show(key: str, value: Value) -> str:
    """A value as it is written in a config, or what a null stands for."""
    if value is None:
        return _NULL_MEANS.get(key, "null")
    if isinstance(value, bool):
        return str(value).lower()
    return f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)


def whole(row: Row, key: str) -> int | None:
    """The cell's value for `key`, if it is a whole number."""
    value = row.cell.get(key)
    return value if type(value) is int else None


def input_lengths(row: Row) -> list[int]:
    """The cell's `input`, or where that is null, its prompts' own lengths."""
    length = whole(row, "input")
    return [length] if length is not None else [len(request["prompt_ids"]) for request in requests_of(row)]


def axes_of(rows: Iterable[Row]) -> Axes:
    cells = [row for row in live_rows(rows) if row.cell]
    seen = list(dict.fromkeys(key for row in cells for key in row.cell))
    keys = [key for key in _FIRST if key in seen] + [key for key in seen if key not in _FIRST]
    # A cell that never ran does not say which keys its route would have honoured.
    ran = [row for row in cells if requests_of(row) or not_applied(row)]

    varying, fixed, unused, ambiguous = [], {}, [], set()
    for key in keys:
        values = {repr(row.cell.get(key)) for row in cells}
        ignored = [row for row in ran if key in not_applied(row)]
        follows = key in _FOLLOWS and _only_follows(key, cells)
        if len({repr(row.cell.get(key)) for row in ignored}) > 1 and not follows:
            ambiguous.add(key)
        if ignored and len(ignored) == len(ran) and (follows or len(values) == 1):
            unused.append(key)
        elif follows and key in _ALIASES:
            continue
        elif ignored or (len(values) > 1 and not follows):
            varying.append(key)
        elif len(values) > 1:
            fixed[key] = _FOLLOWS[key][0]
        elif (value := cells[0].cell.get(key)) not in (None, []) or key in _NULL_MEANS:
            fixed[key] = show(key, value)
    return Axes(tuple(varying), fixed, tuple(unused), frozenset(ambiguous))


def _only_follows(key: str, cells: list[Row]) -> bool:
    """Whether `key` has its derived value wherever that can be worked out, and tells no two cells apart."""
    rest: dict[str, Value] = {}
    for row in cells:
        value, derived = row.cell.get(key), _FOLLOWS[key][1](row)
        if derived is not None and value is not None and value != derived:
            return False
        if derived is None and rest.setdefault(repr({**row.cell, key: None}), value) != value:
            return False
    return True


def _default_requests(row: Row) -> int:
    return max(3, whole(row, "batch") or 1, whole(row, "concurrency") or 1)


def _default_context(row: Row) -> int | None:
    lengths, output, block = input_lengths(row), whole(row, "output"), whole(row, "block_size")
    if not lengths or output is None or not block:
        return None
    return -(-(max(lengths) + output) // block) * block


_FOLLOWS: dict[str, tuple[str, Callable[[Row], Value]]] = {
    "prefill.precision": ("precision", lambda row: row.cell.get("precision")),
    "prefill.device": ("device", lambda row: row.cell.get("device")),
    "reference.device": ("device", lambda row: row.cell.get("device")),
    "requests": ("max(3,batch,concurrency)", _default_requests),
    "context": ("smallest that fits", _default_context),
}
_ALIASES = ("prefill.precision", "prefill.device", "reference.device")  # the key that they follow says it all
