"""How often the faulty module was named."""

from collections.abc import Callable, Sequence

from driftmatrix.selftest.operators.outcome import Outcome
from driftmatrix.selftest.operators.showing import WAYS
from driftmatrix.selftest.score import rate, wrapped

_BANDS = ((0, 1), (1, 3), (3, 10), (10, float("inf")))
_PLACES = ("right", "enclosing", "missed", "wrong")


def _holds(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def place(outcome: Outcome) -> str:
    """`right` is the planted module; or with one tensor a layer, its layer or anything in that which holds it."""
    assert outcome.fault
    named, planted = [one["path"] for one in outcome.record["operators"]], outcome.fault.paths
    if any(not any(_holds(path, own) for own in planted) for path in named):
        return "wrong"
    if not named:
        return "missed"
    in_layer = any(name.isdigit() for name in named[0].split("."))
    return "right" if named[0] in planted or (outcome.way == "one a layer" and in_layer) else "enclosing"


def is_wrong(outcome: Outcome) -> bool:
    return place(outcome) == "wrong" if outcome.fault else outcome.record["verdict"] == "drift"


def report(outcomes: Sequence[Outcome]) -> str:
    faults, healthy = [one for one in outcomes if one.fault], [one for one in outcomes if not one.fault]
    over, lines = [one for one in faults if one.size > 1], []
    for one in faults[:3] if len(faults) <= 3 else faults[:1]:
        lines += [*wrapped(f"Planted: {one.label}"), *wrapped(f"Audit:   {one.record['finding']}"), ""]
    if faults:
        kinds = dict.fromkeys(one.fault.kind for one in faults if one.fault)
        lines += _table(
            "fault", {kind: [one for one in over if one.fault and one.fault.kind == kind] for kind in kinds}
        )
        lines += _table("live shows", {way: [one for one in over if one.way == way] for way in WAYS})
        sizes = {f"{low:g} to {high:g}": [one for one in faults if low < one.size <= high] for low, high in _BANDS}
        lines += _table("times its rounding", sizes)
    rates: list[tuple[str, Sequence[Outcome], Callable[[Outcome], bool]]] = [
        ("faults over their module's rounding, in the right module", over, lambda one: place(one) == "right"),
        (
            "  with every module shown",
            [one for one in over if one.way != "one a layer"],
            lambda one: place(one) == "right",
        ),
        ("  that the cache and the logits alone would pass", over, lambda one: one.end_to_end in ("noise", "exact")),
        ("faults put in a wrong module", faults, is_wrong),
        ("false alarms", healthy, is_wrong),
    ]
    lines += [f"{name:<59}{rate(among, holds)}" for name, among, holds in rates]
    lines += ["", "The first two tables count the faults that are over their module's rounding. Intervals are 95 %."]
    for one in filter(is_wrong, outcomes):
        lines += wrapped(f"WRONG: {one.label}. {one.record['finding']}")
    return "\n".join(lines) + "\n"


def _table(title: str, groups: dict[str, list[Outcome]]) -> list[str]:
    columns = ("planted", *_PLACES, "cause named", "passes end to end")
    lines = [f"{title:<20}" + "".join(f"  {column}" for column in columns)]
    for name, group in groups.items():
        counts = [len(group), *(sum(place(one) == where for one in group) for where in _PLACES)]
        counts.append(sum(cause["name"] != "unexplained" for one in group if (cause := one.record["cause"])))
        counts.append(sum(one.end_to_end in ("noise", "exact") for one in group))
        lines.append(
            f"{name:<20}" + "".join(f"  {n or '.':>{len(head)}}" for n, head in zip(counts, columns, strict=True))
        )
    return [*lines, ""]
