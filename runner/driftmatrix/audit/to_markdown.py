"""audit.md, ready to paste in a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from driftmatrix.audit.axes import Axes, axes_of
from driftmatrix.audit.batches import FIGURES_NOTE, SHARES_NOTE, batches, figures_table, shares_table
from driftmatrix.audit.bringup import bringup_cells
from driftmatrix.audit.coverage import PARITY, missed_expectations, not_covered, provenances
from driftmatrix.audit.figures import around_difference, figures
from driftmatrix.audit.findings import Finding, findings, renderings
from driftmatrix.audit.glossary import TERMS
from driftmatrix.audit.merge import Audit
from driftmatrix.audit.modules import CORRECTION, MATCH_COLUMNS, matchings
from driftmatrix.audit.row import numbered, passes, probes_of, repro_of, requests_of, rerun_of, tokens_differ
from driftmatrix.audit.text import markdown, one_line, spans, visible

_LEGEND = " ".join(f"*{term}*: {meaning}." for term, meaning in TERMS.items())
_SHOWN = 10
"""Cells that get a command, and tables of rival logits. A pull request has no room for more."""


def render(audit: Audit) -> str:
    axes = axes_of(audit.rows)
    headline, *rest = audit.summary.splitlines()
    blocks = [
        f"# Audit of {markdown(audit.name)}" if audit.name else "# Audit",
        f"**{markdown(headline)}**",
        bullets(rest),
        *_section("Results", _results(audit, axes), _LEGEND),
        *_section("Findings", "\n".join(_findings(audit))),
        *_section("Rollouts", *_batches(audit)),
        *_section("Requests that differ or fail", _requests(audit)),
        *_section("The two renderings", *islice(_renderings(audit), 2 * _SHOWN)),
        *_section("The rival tokens at the first difference", *islice(_rivals(audit), 2 * _SHOWN)),
        *_section("Rerun", *_reruns(audit)),
        *_section("Probes", "\n".join(_probes(audit))),
        *_section("How the activations were matched", *_matchings(audit)),
        *_section("Bring-up", *_bringup(audit, axes)),
        *_section("Expected text", _expected(audit)),
        *_section("Setup", _setup(audit, axes)),
        *_section("Not covered", bullets(not_covered(audit.rows)), PARITY),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [map(markdown, header), ["---"] * len(header), *(map(markdown, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown(line)}" for line in lines)


def _section(title: str, *blocks: str) -> list[str]:
    return [f"## {title}", *blocks] if blocks and blocks[0] else []


def _results(audit: Audit, axes: Axes) -> str:
    rows, named = [], any(row.operator for row in audit.rows)
    for number, row, _ in numbered(audit.rows):
        found, requests = figures(row), requests_of(row)
        equal = [request["tokens_equal"] for request in requests if request["tokens_equal"] is not None]
        rows.append(
            [
                str(number),
                *(axes.shown(row, key) for key in axes.varying),
                row.verdict + (" (conflicting)" if row.conflict else ""),
                found.evidence,
                f"{sum(equal)}/{len(requests)}" if equal else "-",
                *(found.first_difference, found.error, found.stage, found.cause),
                *[found.operator] * named,
            ]
        )
    results = ("verdict", "evidence", "equal outputs", "first difference", "error", "stage", "cause")
    return table(["cell", *axes.varying, *results, *["operator"] * named], rows)


def _batches(audit: Audit) -> Iterator[str]:
    for title, sides in batches(audit.rows):
        yield f"**{markdown(title)}**"
        for rows, note in ((figures_table(sides), FIGURES_NOTE), (shares_table(sides), SHARES_NOTE)):
            yield from (table(rows[0], rows[1:]), note) if rows else ()


def _cells(finding: Finding) -> str:
    return f"**Cell{'' if finding.cells.isdigit() else 's'} {finding.cells}.**"


def _findings(audit: Audit) -> Iterator[str]:
    for finding in findings(audit.rows):
        first, *traceback = visible(finding.text).splitlines() or [""]
        yield f"- {_cells(finding)} {markdown(first)}"
        if traceback:  # an indented block, which nothing in it can close
            yield from ("", *(" " * 6 + line for line in traceback), "")


def _probes(audit: Audit) -> Iterator[str]:
    for finding in (finding for finding in findings(audit.rows) if finding.probes):
        yield f"- {_cells(finding)}"
        yield from (f"  - {markdown(probe)}: {markdown(answer)}" for probe, answer in finding.probes)


def _renderings(audit: Audit) -> Iterator[str]:
    """The first prompt of each cell that live rendered otherwise than the model's template does."""
    for number, row, _ in numbered(audit.rows):
        causes = (one["cause"]["parameters"] for one in requests_of(row) if one["cause"])
        answers = (one["parameters"] for probe in probes_of(row) for one in probe["requests"])
        for pair in islice(filter(None, map(renderings, (*causes, *answers))), 1):
            yield f"Cell {number}."
            yield table(["the model's template", "live"], [[text.replace("\n", "\\n") for text in pair]])


def _rivals(audit: Audit) -> Iterator[str]:
    """The tables of rival logits. Each has both tokens' logits on both caches, from a decoder in each precision."""
    for number, row, _ in numbered(audit.rows):
        for answer in (
            one for probe in probes_of(row) if probe["probe"] == "forced_prefix" for one in probe["requests"]
        ):
            if answer["table"]:
                header, *lines = (
                    [f"{v:.6g}" if isinstance(v, float) else str(v) for v in line] for line in answer["table"]
                )
                yield f"Cell {number}, request {markdown(answer['request'])}. {markdown(answer['answer'])}"
                yield table(header, lines)


def _reruns(audit: Audit) -> list[str]:
    """The cells that do not pass, or whose tokens differ; or if there are none, the first cells."""
    cells = [(number, row) for number, row, _ in numbered(audit.rows) if row.cell]
    notable = [(number, row) for number, row in cells if not passes(row, audit.gate) or tokens_differ(row)] or cells
    lines = [f"- Cell {number}: {_code(rerun)}" for number, row in notable[:_SHOWN] if (rerun := rerun_of(row))]
    lines += [
        f"- A reproducer of cell {number}: {_code(command)}"
        for number, row in notable[:1]
        if (command := repro_of(row, audit.gate))
    ]
    more = f"audit.html has the commands of {len(notable) - _SHOWN:,} more cells." * (len(notable) > _SHOWN)
    return ["\n".join(lines), more]


def _code(text: str) -> str:
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {one_line(text)} {ticks}"


def _requests(audit: Audit) -> str:
    rows = [
        [str(number), request["name"], request["verdict"], *around_difference(request)]
        for number, row, _ in numbered(audit.rows)
        for request in requests_of(row)
        if request["tokens_equal"] is False or request["verdict"] not in ("noise", "exact")
    ]
    return table(["cell", "request", "verdict", "first difference", "live from there", "reference from there"], rows)


def _matchings(audit: Audit) -> list[str]:
    tables = [
        table([f"cell {number}: {MATCH_COLUMNS[0]}", *MATCH_COLUMNS[1:]], lines)
        for number, lines in matchings(audit.rows)
    ]
    return tables and [*tables, CORRECTION]


def _bringup(audit: Audit, axes: Axes) -> Iterator[str]:
    for number, row, stated in bringup_cells(audit.rows):
        yield table([f"cell {number} {axes.label(row)}", "result"], list(stated.items()))


def _expected(audit: Audit) -> str:
    rows = [[*miss, spans(numbers)] for miss, numbers in missed_expectations(audit.rows).items()]
    return table(["request", "expected", "result", "cells"], rows)


def _setup(audit: Audit, axes: Axes) -> str:
    facts = [f"{key} {' or '.join(values)}" for key, values in provenances(audit.rows).items()]
    parts = {
        "Same in every cell": ", ".join(f"{key}={value}" for key, value in axes.fixed.items()),
        "Provenance": "; ".join(facts),
    }
    return bullets([*(f"{name}: {text}" for name, text in parts.items() if text), *axes.untested])
