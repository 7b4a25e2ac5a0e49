"""What a reader must know besides the results: where they come from, and what they do not show."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from driftmatrix.audit.axes import input_lengths, key_list, show, whole
from driftmatrix.audit.row import LIVE, Row, live_rows, not_applied, numbered, requests_of
from driftmatrix.audit.summary import is_self_test
from driftmatrix.audit.text import count
from driftmatrix.plan.names import PROBES
from driftmatrix.records.types import Record, RequestRecord

PARITY = "Parity is not answer quality: live and the reference can agree and both be wrong."


def not_covered(rows: Sequence[Row]) -> list[str]:
    """The edges of what was compared. A cell that ended in an error covers nothing."""
    live = live_rows(rows)
    compared = [row for row in live if row.verdict != "error"]
    if not compared:
        return ["Everything: no cell was compared."]
    lines = [*_sizes(compared), *_choices(compared)]
    if blind := sum("kv" not in row.evidence for row in compared):
        lines.append(f"The KV cache, in {count(blind, 'cell')} whose route did not show it.")
    if ignored := dict.fromkeys(key for row in compared for key in not_applied(row)):
        lines.append(f"Keys that a route could not honour (n/a): {key_list(ignored)}.")
    ran = {row.probe for row in rows if row.probe != LIVE and row.verdict not in ("skipped", "error")}
    if unused := [probe for probe in PROBES if probe not in ran]:
        lines.append(f"Probes not run: {', '.join(unused)}.")
    if len(compared) < len(live):
        lines.append(f"{count(len(live) - len(compared), 'cell')} with the verdict error.")
    return lines


def _sizes(compared: list[Row]) -> Iterator[str]:
    requests = {
        (request["live"]["returned"], request["repeats"]["count"], bool(request["sampler"]))
        for row in compared
        for request in requests_of(row)
    }
    if longest := max((length for row in compared for length in input_lengths(row)), default=0):
        yield f"Inputs longer than {count(longest, 'token')}."
    if longest := max((returned for returned, _, _ in requests), default=0):
        yield f"Outputs longer than {count(longest, 'token')}."
    for key in ("concurrency", "batch"):
        if most := max((whole(row, key) or 0 for row in compared if key not in not_applied(row)), default=0):
            yield f"{key.capitalize()} above {most}."
    if all(repeats < 2 for _, repeats, _ in requests):
        yield "Repeats: each cell ran its requests once."
    if not any(sampled for _, _, sampled in requests):
        yield "Sampling: all decoding was greedy."


def _choices(compared: list[Row]) -> Iterator[str]:
    for key, noun in (("model", "Models"), ("precision", "Precisions"), ("device", "Devices")):
        tested = [
            judged["precision"]
            if name == "precision" and row.head and (judged := row.head["judged"]) and row.cell[name] == "auto"
            else row.cell[name]
            for name in (key, f"prefill.{key}")
            for row in compared
            if row.cell.get(name) and not {name, name.partition(".")[0]} & {*not_applied(row)}
        ]
        if tested:
            yield f"{noun} other than {', '.join(dict.fromkeys(show(key, value) for value in tested))}."
    if prefill_only := _prefill_only(compared):
        yield f"Decoding in {', '.join(prefill_only)}: only the prefill ran in that."
    yield from _prompts(compared)


def _prompts(compared: list[Row]) -> Iterator[str]:
    if is_self_test(compared):  # its runs take turns with the prompts
        names = {request["name"] for row in compared for request in requests_of(row)}
        yield f"Prompts other than the {len(names)} that ran."
        return
    taken: dict[str, int] = {}
    for row in compared:
        if (source := row.cell.get("prompts")) and "prompts" not in not_applied(row):
            taken[str(source)] = max(taken.get(str(source), 0), len(requests_of(row)))
    if taken:
        yield f"Prompts other than {', '.join(f'the first {most} of {source}' for source, most in taken.items())}."


def _prefill_only(compared: list[Row]) -> list[str]:
    prefills = {str(row.cell.get("prefill.precision")) for row in compared if "prefill" not in not_applied(row)}
    return sorted(prefills - {"None", *(str(row.cell.get("precision")) for row in compared)})


def missed_expectation(request: RequestRecord) -> str | None:
    """Which sides lack the prompt's `expect` text, in any letter case; None if neither does."""
    if not request["expect"]:
        return None
    live, reference = (
        request["expect"].casefold() not in output["text"].casefold()
        for output in (request["live"], request["reference"])
    )
    if live and reference:
        return "both sides miss it"
    return "only live misses it" if live else "only the reference misses it" if reference else None


def missed_expectations(rows: Sequence[Row]) -> dict[tuple[str, str, str], list[int]]:
    """The numbers of the cells, under the request's name, its `expect` text and who missed it."""
    missed: defaultdict[tuple[str, str, str], list[int]] = defaultdict(list)
    for number, row, _ in numbered(rows):
        for request in requests_of(row):
            if request["verdict"] != "error" and (who := missed_expectation(request)):
                missed[request["name"], request["expect"] or "", who].append(number)
    return missed


def provenance(record: Record) -> dict[str, str]:
    """A record's provenance with one plain name for each fact."""
    facts: dict[str, str] = {}
    for key, value in record["provenance"].items():
        if isinstance(value, dict):
            facts |= {name if key == "packages" else f"{key}.{name}": text for name, text in value.items()}
        elif value not in (None, ""):
            facts[key] = str(value)
    return facts


def provenances(rows: Iterable[Row]) -> dict[str, list[str]]:
    """Every value that each fact of provenance takes in these rows."""
    seen: defaultdict[str, set[str]] = defaultdict(set)
    for row in live_rows(rows):
        for key, value in provenance(row.head).items() if row.head else ():
            seen[key].add(value)
    return {key: sorted(values) for key, values in seen.items()}
