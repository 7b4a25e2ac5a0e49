"""The self-test's rates. Runs are drawn at random, so each rate has a 95 % interval for these prompts and kinds."""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from driftmatrix.records.types import RequestRecord
from driftmatrix.selftest.result import Result
from driftmatrix.selftest.rivals import RIVALS

Run = TypeVar("Run")


def wilson(hits: int, total: int) -> tuple[float, float]:
    """Unlike the normal interval, this one says something at 0 of n and at n of n."""
    z, rate = 1.96, hits / total
    centre, half = rate + z**2 / (2 * total), z * math.sqrt(rate * (1 - rate) / total + z**2 / (4 * total**2))
    return max(0.0, (centre - half) / (1 + z**2 / total)), min(1.0, (centre + half) / (1 + z**2 / total))


def rate(results: Sequence[Run], holds: Callable[[Run], bool]) -> str:
    if not results:
        return "-"
    hits = sum(map(holds, results))
    low, high = wilson(hits, len(results))
    return f"{hits}/{len(results)} = {100 * hits / len(results):.1f} % ({100 * low:.1f}-{100 * high:.1f})"


def _last(result: Result) -> RequestRecord:
    return result.retry or result.record


def _cause(record: RequestRecord) -> str | None:
    return record["cause"]["name"] if record["cause"] else None


def _misnamed(result: Result) -> bool:
    return _cause(_last(result)) not in (None, "unexplained", result.kind)


def _outcome(result: Result) -> str:
    if result.record["verdict"] == "drift":
        return "found"
    return (
        "under the floor"
        if result.under_floor
        else "inconclusive"
        if result.record["verdict"] == "inconclusive"
        else "missed"
    )


def passed(results: Sequence[Result]) -> bool:
    """No wrong verdict: no false alarm, no wrong name, and no fault over the floor that even FP32 lets through."""
    return not any(map(_wrong, results))


def _wrong(result: Result) -> bool:
    found = _last(result)["verdict"] == "drift"
    return _misnamed(result) or (not found and not result.under_floor if result.kind else found)


def report(results: Sequence[Result], precision: str, impossible: Sequence[str]) -> str:
    faults, healthy = [r for r in results if r.kind], [r for r in results if not r.kind]
    lines = [*_examples(faults), *_by_kind(faults)] if faults else []
    rules: dict[str, Callable[[Result], bool]] = {f"driftmatrix, {precision}": lambda r: r.record["verdict"] == "drift"}
    rules |= {name: lambda r, name=name: r.alarms[name] for name in RIVALS}
    lines += [f"{'rule':<24}{'faults found (95 % interval)':<36}false alarms (95 % interval)"]
    lines += [f"{name:<24}{rate(faults, rule):<36}{rate(healthy, rule)}" for name, rule in rules.items()]
    lines += [
        "",
        f"{'found, with FP32 retry':<24}{rate(faults, lambda r: _last(r)['verdict'] == 'drift')}",
        f"{'named, with FP32 retry':<24}{rate(faults, lambda r: _cause(_last(r)) == r.kind)}",
        f"{'misnamed':<24}{rate(faults, _misnamed)}",
        f"{'healthy, inconclusive':<24}{rate(healthy, lambda r: r.record['verdict'] == 'inconclusive')}",
    ]
    lines += ["", "The intervals hold for these prompts and these kinds of fault, which driftmatrix has causes for."]
    if healthy:
        counts = Counter(result.label.removeprefix("healthy: ") for result in healthy)
        lines += wrapped("Healthy runs: " + ", ".join(f"{name} ({count})" for name, count in counts.items()) + ".")
    if impossible:
        lines += wrapped(f"Not planted, as this model cannot have them: {', '.join(impossible)}.")
    for result in filter(_wrong, results):
        lines += wrapped(f"WRONG: {result.label} came out as {_last(result)['verdict']}. {_last(result)['finding']}")
    return "\n".join(lines) + "\n"


def _examples(faults: Sequence[Result]) -> list[str]:
    lines = []
    for result in faults[:3] if len(faults) <= 3 else faults[:1]:
        lines += wrapped(f"Planted: {result.label}")
        lines += wrapped(f"Audit:   {result.record['verdict']}. {result.record['finding']}")
        lines += wrapped(f"In FP32: {result.retry['verdict']}. {result.retry['finding']}") if result.retry else []
        lines.append("")
    return lines


def _by_kind(faults: Sequence[Result]) -> list[str]:
    outcomes = ("found", "under the floor", "inconclusive", "missed")
    columns = ("planted", *outcomes, "found in FP32", "named")
    lines = [f"{'fault':<15}" + "".join(f"  {column}" for column in columns)]
    for kind in dict.fromkeys(result.kind for result in faults):
        same = [result for result in faults if result.kind == kind]
        counts = [len(same), *(sum(_outcome(result) == outcome for result in same) for outcome in outcomes)]
        counts.append(sum(result.retry is not None and result.retry["verdict"] == "drift" for result in same))
        counts.append(sum(_cause(_last(result)) == kind for result in same))
        cells = (f"  {count or '.':>{len(column)}}" for count, column in zip(counts, columns, strict=True))
        lines.append(f"{kind or '':<15}" + "".join(cells))
    return [*lines, ""]


def wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 100, subsequent_indent=" " * 9)
