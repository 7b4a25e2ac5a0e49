"""Finds the axis or length rule that failures follow.

A rule is stated only if it holds for every failing cell and for no passing one. Some rule fits any lone failure,
so it also takes two failing and two passing cells; a rule about lengths takes two failing lengths; and two
conditions together, which fit by chance far more often, take three cells on each side.
An option is another matter: the user varied it to learn just this, so one cell on each side is enough.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from driftmatrix.audit.axes import ABSENT, Axes, axes_of, has_key, input_lengths, whole
from driftmatrix.audit.row import Row, fails, live_rows, not_applied, passes
from driftmatrix.verdict import Gate

_SENT = ("file", "prompts", "input", "edge", "output", "requests", "context", "workload")
"""The keys that say what live is sent. Every other key is an option of live's."""
_LENGTH_TESTS: dict[str, Callable[[int, int], bool]] = {
    "a multiple of": lambda length, size: length % size == 0,
    "one over a multiple of": lambda length, size: length % size == 1 and length > 1,
    "1, or one over a multiple of": lambda length, size: length % size == 1,
    "one under a multiple of": lambda length, size: length % size == size - 1,
    "not a multiple of": lambda length, size: length % size != 0,
    "longer than": lambda length, size: length > size,
    "shorter than": lambda length, size: length < size,
}


@dataclass(frozen=True)
class _Rule:
    key: str
    words: str
    holds: Callable[[Row], bool]


def options_of_failures(failing: Sequence[Row], passing: Sequence[Row]) -> dict[str, str]:
    """The fewest options whose values all failing cells have, and no passing cell has together.

    Each failing cell must have a passing one that was sent the same requests, or those could be the reason.
    """
    axes = axes_of([*failing, *passing])
    if not failing or not {_sent(row) for row in failing} <= {_sent(row) for row in passing}:
        return {}
    shared = {
        key: axes.shown(failing[0], key)
        for key in axes.varying
        if key not in _SENT
        and not any(key in not_applied(row) for row in failing)
        and len({axes.shown(row, key) for row in failing}) == 1
    }
    for size in (1, 2, 3):
        fitting = [
            keys
            for keys in combinations(shared, size)
            if not any(all(axes.shown(row, key) == shared[key] for key in keys) for row in passing)
        ]
        if fitting:  # where the cells cannot tell several apart, all are named
            return {key: "unset" if shared[key] == ABSENT else shared[key] for keys in fitting for key in keys}
    return {}


def telling_keys(rows: Sequence[Row], gate: Gate) -> list[str]:
    """The keys that separate the failing cells from the passing ones."""
    failing, passing = ([row for row in live_rows(rows) if test(row, gate)] for test in (fails, passes))
    return list(options_of_failures(failing, passing))


def _sent(row: Row) -> str:
    return repr([row.cell.get(key) for key in _SENT if key != "context"])


def separating(failing: Sequence[Row], passing: Sequence[Row]) -> list[str]:
    """The rules that part `failing` from `passing` exactly, the plainest first, as in `precision=fp16`."""
    if len(failing) < 2 or len(passing) < 2:
        return []
    axes = axes_of([*failing, *passing])
    needed = [
        (rule, frozenset(index for index, row in enumerate(passing) if rule.holds(row)))
        for rule in (*_length_rules(failing, passing), *_axis_rules(failing, axes))
        if all(map(rule.holds, failing))
    ]
    alone = [rule.words for rule, let_through in needed if not let_through]
    if alone or len(failing) < 3 or len(passing) < 3:
        return alone
    return [
        f"{one.words} and {other.words}"
        for (one, first), (other, second) in combinations(needed, 2)
        if one.key != other.key and first.isdisjoint(second)
    ]


def _axis_rules(failing: Sequence[Row], axes: Axes) -> Iterator[_Rule]:
    for key in axes.varying:
        if any(key in not_applied(row) or not has_key(row, key) for row in failing):
            continue
        values = {axes.shown(row, key) for row in failing}
        numbers = [number for row in failing if (number := whole(row, key)) is not None]
        if len(values) == 1:
            yield _equal(key, values.pop(), axes)
        elif len(numbers) == len(failing):
            yield _between(key, f"at least {min(numbers)}", min(numbers), float("inf"))
            yield _between(key, f"at most {max(numbers)}", float("-inf"), max(numbers))


def _equal(key: str, value: str, axes: Axes) -> _Rule:
    return _Rule(key, f"{key}={value}", lambda row: axes.shown(row, key) == value)


def _between(key: str, words: str, low: float, high: float) -> _Rule:
    return _Rule(key, f"{key} is {words}", lambda row: (value := whole(row, key)) is not None and low <= value <= high)


def _length_rules(failing: Sequence[Row], passing: Sequence[Row]) -> Iterator[_Rule]:
    if len({tuple(input_lengths(row)) for row in failing}) < 2:
        return
    one_fails = any(1 in input_lengths(row) for row in failing)
    named: set[int | None] = set()
    for key in ("width", "block_size"):
        sizes = {_size(row, key) for row in (*failing, *passing)}
        if len(sizes) == 1 and sizes <= named:
            continue
        name = f"{next(iter(sizes))} ({key})" if len(sizes) == 1 else key
        named |= sizes if len(sizes) == 1 else set()
        yield from (_length_rule(test, key, name) for test in _LENGTH_TESTS if one_fails or not test.startswith("1"))
    # A kernel's tile or a server's page is no axis. The largest power of two that divides the failures stands for it.
    common = 0
    for row in failing:
        common |= max(input_lengths(row), default=1)
    if (tile := common & -common) >= 8 and tile not in named:
        yield _length_rule("a multiple of", tile, str(tile))


def _length_rule(test: str, size: str | int, name: str) -> _Rule:
    def holds(row: Row) -> bool:
        number = size if isinstance(size, int) else _size(row, size)
        return number is not None and any(_LENGTH_TESTS[test](length, number) for length in input_lengths(row))

    return _Rule("input", f"input is {test} {name}", holds)


def _size(row: Row, key: str) -> int | None:
    return None if key in not_applied(row) else whole(row, key) or None
