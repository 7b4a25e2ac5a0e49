"""What the audit found, in plain words."""

from collections import Counter
from collections.abc import Iterator, Sequence

from driftmatrix.audit.axes import option_name, reference_name, route_name
from driftmatrix.audit.glossary import stage_in_words
from driftmatrix.audit.reach import found_gpus, judged_against, sharpest, unreached_edges
from driftmatrix.audit.row import Row, fails, is_weak, live_rows, passes, requests_of, tokens_differ
from driftmatrix.audit.rules import options_of_failures, separating
from driftmatrix.audit.text import count, one_line
from driftmatrix.records.types import Parameters, Repeats
from driftmatrix.verdict import FAILS, HOLDS, VERDICTS, Gate, Verdict

_PASSED: dict[Gate, str] = {
    "noise": "is within rounding of",
    "tokens": "gives the same tokens as",
    "exact": "is bit-equal to",
}
_FAILED: dict[Gate, str] = {
    "noise": "is further than rounding explains from",
    "tokens": "does not give the same tokens, within rounding, as",
    "exact": "is not bit-equal to",
}


def summarise(rows: Sequence[Row], gate: Gate, exit_code: int, earlier_failures: int) -> str:
    """The audit's summary, one statement a line. The first starts with PASSED, FAILED, NOT CHECKED or SELF-TEST."""
    live = live_rows(rows)
    if not live:
        return "NOT CHECKED: the plan has no cells."
    if is_self_test(live):
        lines = [*_of_self_test(live), _counts(live), *_gaps(live, gate)]
    else:
        found: tuple[str, ...] = (
            *_failures(live, gate),
            *_gaps(live, gate),
            *_caveats(live, gate),
            *judged_against(live),
            *found_gpus(live),
        )
        if exit_code == HOLDS:
            found = (*unreached_edges(live), *found, *sharpest(live))
        lines = [_headline(live, gate, exit_code), _counts(live), *found]
    if reused := sum(row.reused for row in live):
        lines.append(f"Taken over from an earlier run, and not run again: {reused:,} of {count(len(live), 'cell')}.")
    if earlier_failures:
        lines.append(f"History keeps {count(earlier_failures, 'earlier failure')}, which the gate does not count.")
    return "\n".join(map(one_line, lines))


def restating(live: list[Row]) -> set[str]:
    """The summary's lines that only say again what the findings and the table say."""
    return set(map(one_line, (*_places(live), *_errors(live), _counts(live))))


def verdict_counts(rows: Sequence[Row]) -> dict[Verdict, int]:
    """How many live rows have each verdict that occurs, worst first."""
    seen = Counter(row.verdict for row in live_rows(rows))
    return {verdict: seen[verdict] for verdict in VERDICTS if seen[verdict]}


def is_self_test(rows: Sequence[Row]) -> bool:
    return bool(rows) and all("planted" in row.cell for row in rows)


def _headline(live: list[Row], gate: Gate, exit_code: int) -> str:
    """Says what was compared with what, and on which model."""
    cells = [row.cell for row in live if row.cell]
    routes = list(dict.fromkeys(map(route_name, cells)))
    subject = routes[0] if len(routes) == 1 else "the route under test"
    references = list(dict.fromkeys(map(reference_name, cells))) or [reference_name({})]
    other, asked = f"{' or '.join(references)}{_on_models(live)}", "" if gate == "noise" else f" (gate={gate})"

    def share(number: int) -> str:
        return (
            "" if len(live) == 1 else f"in {'all' if number == len(live) else f'{number:,} of'} {len(live):,} cells, "
        )

    if exit_code == HOLDS:
        return f"PASSED: {share(len(live))}{subject} {_PASSED[gate]} {other}{asked}."
    if exit_code == FAILS:
        return f"FAILED: {share(sum(fails(row, gate) for row in live))}{subject} {_FAILED[gate]} {other}{asked}."
    unchecked = share(sum(not passes(row, gate) for row in live))
    return f"NOT CHECKED: {unchecked}{subject} could not be judged against {other}{asked}."


def _on_models(live: list[Row]) -> str:
    models = list(dict.fromkeys(str(row.cell["model"]) for row in live if row.cell.get("model")))
    return f" on {' and '.join(models)}" if 0 < len(models) < 3 else f" on {len(models)} models" * bool(models)


def _counts(live: list[Row]) -> str:
    counts = ", ".join(f"{number:,} {verdict}" for verdict, number in verdict_counts(live).items())
    return f"{count(len(live), 'result' if len({row.id for row in live}) < len(live) else 'cell')}: {counts}."


def _of_self_test(live: list[Row]) -> Iterator[str]:
    healthy = [row for row in live if str(row.cell["planted"]).startswith("healthy")]
    faulty = [row for row in live if not str(row.cell["planted"]).startswith("healthy")]
    found, alarms = (sum(row.verdict == "drift" for row in rows) for rows in (faulty, healthy))
    parts = [f"found {found:,} of {count(len(faulty), 'planted fault')}"] * bool(faulty)
    parts += [f"raised {count(alarms, 'false alarm')} in {count(len(healthy), 'healthy run')}"] * bool(healthy)
    yield f"SELF-TEST: the audit {' and '.join(parts)}{_on_models(live)}."
    yield "The faults were planted on purpose, so drift is the right verdict for them. selftest.txt has the score."


def _failures(live: list[Row], gate: Gate) -> Iterator[str]:
    failing = [row for row in live if fails(row, gate)]
    drifting = [row for row in failing if row.verdict == "drift"]
    yield from _places(live)
    requests = (request for row in drifting for request in requests_of(row) if request["verdict"] == "drift")
    if {any(map(_needs_a_hit, request["statements"])) for request in requests} == {True}:
        yield "It fails only on a cache hit: the same prompts pass cold."
    if others := len(failing) - len(drifting):
        what = "are not bit-equal to" if gate == "exact" else "differ from"
        yield f"In {count(others, 'cell')} the error is only rounding, but the results {what} the reference's."
    passing = [row for row in live if passes(row, gate)]
    if options := options_of_failures(failing, passing):
        subject = "cell has" if len(failing) == 1 else "cells have"
        values = " and ".join(f"{option_name(key)}={value}" for key, value in options.items())
        yield f"Only the failing {subject} {values}."
    else:
        yield from _rule("It fails only where", failing, passing)


def _places(live: Sequence[Row]) -> Iterator[str]:
    drifting = [row for row in live if row.verdict == "drift"]
    places = Counter(_place(row) for row in drifting if not row.cell.get("reference.server"))
    for place, number in places.most_common(4):
        yield place[0].upper() + place[1:] if len(drifting) == 1 else f"In {count(number, 'cell')}, {place}"
    if len(places) > 4:
        yield "The other cells that drift have other causes or stages."


def _needs_a_hit(said: Parameters) -> bool:
    return bool(said["kind"] == "only_warm" and said["confirmed"])


def _place(row: Row) -> str:
    where = ", ".join(filter(None, [row.operator and f"in {row.operator}", stage_in_words(row.stage)]))
    if row.cause in (None, "unexplained"):
        return f"the fault is {where}, and its cause was not found." if where else "the cause was not found."
    return f"the cause is {row.cause}{', ' * bool(where)}{where}."


def _errors(live: Sequence[Row]) -> Iterator[str]:
    if broken := [row.finding for row in live if row.head and row.verdict == "error"]:
        reason = one_line(broken[0].partition("\nTraceback")[0])
        reason = reason if len(reason) <= 160 else reason[:157] + "..."
        yield f"{count(len(broken), 'cell')} ended in an error{', the first with' * (len(set(broken)) > 1)}: {reason}"


def _gaps(live: list[Row], gate: Gate) -> Iterator[str]:
    lost = [row for row in live if row.head is None]
    missing = sum(row.missing for row in lost)
    broken = [row for row in live if row.head and row.verdict == "error"]
    if broken:
        yield from _errors(live)
        yield from _rule("Errors come only where", broken, [row for row in live if row.verdict != "error"])
    if missing:
        yield f"Missing: {count(missing, 'planned cell')} never ran or did not finish. The same command resumes."
    if len(lost) > missing:
        yield f"Damaged: {count(len(lost) - missing, 'file')} could not be read."
    if unsettled := sum(row.verdict == "inconclusive" for row in live):
        yield f"Too little evidence in {count(unsettled, 'cell')}; the findings say what would settle it."
    if conflicts := {row.id for row in live if row.conflict}:
        yield f"Conflicting records: the folders disagree on {count(len(conflicts), 'cell')}. All are shown."


def _caveats(live: list[Row], gate: Gate) -> Iterator[str]:
    passing = [row for row in live if passes(row, gate)]
    greedy = [row for row in passing if not any(request["sampler"] for request in requests_of(row))]
    if flipped := [row for row in greedy if tokens_differ(row)]:
        first = min((row.first_difference for row in flipped if row.first_difference is not None), default=None)
        where = "" if first is None else f", {'from' if len(flipped) == 1 else 'at the earliest from'} token {first}"
        yield f"The output differs from the reference's in {count(len(flipped), 'cell')}{where}, but only by rounding."
    elif len(passing) == len(live) and all(row.head and row.head["tokens_equal"] for row in live):
        yield "Live gave the reference's output for every request."
    if unsteady := sum(any(_unsteady(request["repeats"]) for request in requests_of(row)) for row in live):
        yield f"Repeats of the same request are not bit-equal in {count(unsteady, 'cell')}."
    seen = {row.head.get("saw_pictures") for row in live if row.head}
    if passing and False in seen and True not in seen:
        yield "This vision model is untested on pictures: no request had one. The matrix `images` has some."
    if any(row.cell.get("reference.server") for row in live):
        yield "This verdict is weaker than an oracle's: it names no cause, and misses a fault that both servers have."
    if weak := sum(map(is_weak, passing)):
        yield f"The pass is weak in {count(weak, 'cell')}: token ids or text alone cannot show a small fault."


def _rule(opening: str, failing: list[Row], passing: list[Row]) -> Iterator[str]:
    if rules := separating(failing, passing):
        rivals = f" These cells fit another rule as well: {rules[1]}." if len(rules) > 1 else ""
        yield f"{opening} {rules[0]}.{rivals}"


def _unsteady(repeats: Repeats) -> bool:
    return repeats["count"] > 1 and not repeats["bit_equal"]
