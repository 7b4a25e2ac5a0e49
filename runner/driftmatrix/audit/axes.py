"""Which keys tell the cells of an audit apart, and which are the same for all."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from driftmatrix.audit.row import Row, live_rows, not_applied, requests_of
from driftmatrix.audit.text import cell_numbers
from driftmatrix.paths import HELD
from driftmatrix.plan import keys as config
from driftmatrix.plan.cell import route_of
from driftmatrix.plan.route_options import OPTION_PREFIX
from driftmatrix.records.types import CellValues, Value

NOT_APPLIED = "n/a"
ABSENT = "-"

_NULL_MEANS = {"input": "as written", "width": "own length"}
_FIRST = (
    "planted",
    "file",
    "side",
    "model",
    "adapter",
    "server",
    "engine",
    "prefill",
    "precision",
)  # what names a cell goes before its sizes


@dataclass(frozen=True)
class Axes:
    varying: tuple[str, ...]
    fixed: dict[str, str]  # as shown; a key that only follows others says how
    chosen: dict[str, str]  # those of `fixed` that are not at their default
    untested: tuple[str, ...]  # sentences on the other keys that some route could not honour
    unheeded: tuple[str, ...]  # those of the sentences that are about keys which are not at their default
    _ambiguous: frozenset[str]  # keys whose untested values alone tell some cells apart

    def shown(self, row: Row, key: str) -> str:
        if key not in row.cell:
            return show(key, config.LATER_KEYS[key]) if key in config.LATER_KEYS else ABSENT
        if key in not_applied(row):
            return f"{NOT_APPLIED} ({show(key, row.cell[key])})" if key in self._ambiguous else NOT_APPLIED
        return show(key, row.cell[key])

    def label(self, row: Row) -> str:
        """A name for the row's cell among these cells."""
        pairs = [f"{key}={self.shown(row, key)}" for key in self.varying if has_key(row, key)]
        return (", " if any(" " in pair for pair in pairs) else " ").join(pairs)


def show(key: str, value: Value) -> str:
    """A value as it is written in a config, or what a null stands for."""
    return _NULL_MEANS[key] if value is None and key in _NULL_MEANS else config.show(value)


def route_name(cell: CellValues) -> str:
    """What live is, as the subject of a sentence."""
    route = route_of(cell)
    if route == "server":
        return f"the {cell['server']} server"
    if str(cell.get("engine")).startswith(HELD):
        return f"this {str(cell['engine']).removeprefix(HELD)}"
    if route == "engine":
        return f"the engine {str(cell['engine']).rpartition('/')[2]}"
    return {"kv": "the dumped KV cache", "traces": "the recorded output"}.get(route, "the built-in route")


def reference_name(cell: CellValues) -> str:
    if dialect := cell.get("reference.server"):
        return f"the trusted {dialect} server"
    return "the checkpoint's own code" if cell.get("model.remote_code") else "unmodified transformers"


def option_name(key: str) -> str:
    """An engine's option as the engine itself calls it. Any other key stays as it is."""
    return key.removeprefix(OPTION_PREFIX)


def whole(row: Row, key: str) -> int | None:
    """The cell's value for `key`, if it is a whole number."""
    value = row.cell.get(key)
    return value if type(value) is int else None


def input_lengths(row: Row) -> list[int]:
    """The cell's `input`, or where that is null, its prompts' own lengths."""
    length = whole(row, "input")
    return [length] if length is not None else [len(request["prompt_ids"]) for request in requests_of(row)]


def axes_of(rows: Iterable[Row]) -> Axes:
    cells = [(number, row, frozenset(not_applied(row))) for number, row in enumerate(live_rows(rows), 1) if row.cell]
    seen = list(dict.fromkeys(key for _, row, _ in cells for key in row.cell if key != "recorded"))
    keys = [key for key in _FIRST if key in seen] + [key for key in seen if key not in _FIRST]

    varying, fixed, ambiguous = [], {}, set()
    untested: defaultdict[str, list[str]] = defaultdict(list)
    for key in keys:
        tested = [row for _, row, skip in cells if key not in skip and (has_key(row, key) or "." not in key)]
        ignored = {number: repr(row.cell.get(key)) for number, row, skip in cells if key in skip}
        differs = len({repr(row.cell.get(key)) for row in tested}) > 1
        follows = key in _FOLLOWS and _only_follows(key, tested)
        unreached = set(ignored.values()) - {repr(None)}  # a hidden key has no value; one out of reach keeps its own
        alone = len(set(ignored.values())) > 1 or (tested and unreached - {repr(row.cell.get(key)) for row in tested})
        if alone and not (follows and _only_follows(key, [row for _, row, _ in cells])):
            ambiguous.add(key)
        if key in ambiguous or (differs and not follows):
            varying.append(key)
            continue
        if ignored:
            untested["every cell" if len(ignored) == len(cells) else cell_numbers(list(ignored))].append(key)
        if not tested or (follows and key in _ALIASES):
            continue
        if not differs and _is_idle(key, tested[0]):
            continue
        if differs:
            fixed[key] = _FOLLOWS[key][0]
        elif (value := tested[0].cell.get(key)) not in (None, []) or key in _NULL_MEANS:
            fixed[key] = show(key, value)
    asked = {key for _, row, skip in cells for key in skip if row.cell.get(key) and _is_chosen(key, row)}
    notes = (
        _not_tested(untested),
        _not_tested({where: [key for key in keys if key in asked] for where, keys in untested.items()}),
    )
    chosen = {key: text for key, text in fixed.items() if any(_is_chosen(key, row) for _, row, _ in cells[:1])}
    return Axes(tuple(varying), fixed, chosen, *notes, frozenset(ambiguous))


def _not_tested(keys_by_cells: dict[str, list[str]]) -> tuple[str, ...]:
    return tuple(
        f"Not tested ({NOT_APPLIED}) in {where}: {key_list(keys)}." for where, keys in keys_by_cells.items() if keys
    )


def key_list(keys: Collection[str]) -> str:
    """Keys in a sentence, where a group such as `prefill` stands for its fields."""
    return ", ".join(key for key in keys if "." not in key or key.partition(".")[0] not in keys)


def has_key(row: Row, key: str) -> bool:
    """Whether the key applies to the cell.

    A key newer than the first release is left out of the values at its default.
    """
    return key in row.cell or key in config.LATER_KEYS or key.startswith(OPTION_PREFIX)


def _is_chosen(key: str, row: Row) -> bool:
    if key in _FOLLOWS:
        return not _only_follows(key, [row])
    default = config.KEYS[key].default if key in config.KEYS else None
    is_said = key in ("model", "precision")  # by the summary
    return not is_said and row.cell.get(key) != "auto" and config.show(row.cell.get(key)) != config.show(default)


def _is_idle(key: str, row: Row) -> bool:
    """A switch that is off, or a setting of a producer that did not run."""
    return row.cell.get(key) is False or (key == "prefill.timeout" and row.cell.get("prefill") != "command")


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
