"""The audit for a terminal: the verdict, each distinct fault with the next command, and then the table."""

import math
from collections.abc import Sequence
from itertools import islice

from driftmatrix.audit.axes import ABSENT, Axes, axes_of, option_name
from driftmatrix.audit.batches import FIGURES_NOTE, SHARES_NOTE, batches, figures_table, shares_table
from driftmatrix.audit.bringup import bringup_cells
from driftmatrix.audit.figures import error_of, figures, ratio_text
from driftmatrix.audit.findings import Answer, Distinct, distinct, finding_text, findings
from driftmatrix.audit.glossary import TERMS, stage_in_words
from driftmatrix.audit.merge import Audit
from driftmatrix.audit.modules import CORRECTION, matchings
from driftmatrix.audit.row import Row, live_rows, passes, repro_of
from driftmatrix.audit.rules import telling_keys
from driftmatrix.audit.summary import is_self_test, restating, verdict_counts
from driftmatrix.audit.terminal import GAP, VERDICT_STYLES, Screen, column
from driftmatrix.audit.text import count, one_line, spans
from driftmatrix.verdict import FAILS, HOLDS

_REST = "The page has all, and so does --verbose."
_FINDINGS, _ROWS, _MATCHES, _BATCHES = 4, 12, 24, 2
"""How many of each are shown. The first two hold only without `verbose`."""


def render(audit: Audit, *, colour: bool = False, verbose: bool = False) -> str:
    screen, axes, live = Screen(colour), axes_of(audit.rows), live_rows(audit.rows)
    headline, *rest = audit.summary.splitlines()
    style = {HOLDS: "bold green", FAILS: "bold red"}.get(audit.exit_code, "bold yellow")
    screen.say(headline, style="bold" if is_self_test(live) else style)
    if live:
        _findings(screen, audit, verbose)
        screen.blank()
        _results(screen, axes, live, telling_keys(audit.rows, audit.gate), verbose)
    screen.flow([f"{key}={value}" for key, value in (axes.fixed if verbose else axes.chosen).items()], style="dim")
    said = set() if verbose else restating(live)
    if rest := [line for line in (*rest, *(axes.untested if verbose else axes.unheeded)) if line not in said]:
        screen.blank()
    for line in rest:
        screen.say(line)
    _batches(screen, audit, verbose)
    for number, row, stated in bringup_cells(audit.rows):
        screen.blank()
        screen.say(f"Bring-up, cell {number} {axes.label(row)}", style="bold")
        for name, value in stated.items():
            screen.say(value, lead=f"{GAP}{name:<{max(map(len, stated))}}{GAP}")
    if verbose:
        _matching(screen, audit)
        screen.blank()
        for term, meaning in TERMS.items():
            screen.say(f"{term}: {meaning}.", style="dim")
    return str(screen)


def _findings(screen: Screen, audit: Audit, verbose: bool) -> None:
    """Beside a failure, a cell that passes is left to the table, unless a probe was asked of it."""
    if verbose:
        for finding in findings(audit.rows):
            screen.blank()
            screen.say(f"Cell{'' if finding.cells.isdigit() else 's'} {finding.cells}", style="bold")
            _finding(screen, finding.text, finding.probes)
        return
    groups = [one for one in distinct(audit.rows) if audit.passed or one.probes or not passes(one.row, audit.gate)]
    for one in groups[:_FINDINGS]:
        screen.blank()
        screen.say(_heading(one), style=VERDICT_STYLES[one.row.verdict])
        _finding(screen, finding_text(one.row, brief=True), one.probes)
        if command := repro_of(one.row, audit.gate, absolute=False):
            screen.command(command, lead=f"{GAP}To {'get a test of' if one.row.operator else 'reproduce'} it: ")
        elif one.row.verdict in ("error", "inconclusive") and one.row.head and len(audit.rows) > 1:
            screen.command(one.row.head["rerun"], lead=f"{GAP}To run it alone: ")
    if groups[_FINDINGS:]:
        screen.blank()
        screen.say(f"{count(len(groups) - _FINDINGS, 'other finding')} did not fit here. {_REST}")


def _heading(group: Distinct) -> str:
    (first, *others), row = group.numbers, group.row
    likewise = f" (likewise {spans(others) if len(spans(others)) < 30 else f'{len(others):,} more'})" * bool(others)
    error = error_of(row) if row.verdict == "drift" else None
    size = None if error is None or math.isinf(error) else f"{ratio_text(error)} times what rounding gives"
    where = stage_in_words(row.stage) if row.verdict == "drift" else None
    return f"Cell {first}{likewise}: " + ", ".join(filter(None, [row.verdict, size, where]))


def _finding(screen: Screen, text: str, probes: Sequence[Answer]) -> None:
    screen.quote(text or ABSENT, lead=GAP)
    for probe, answer in probes:
        screen.quote(f"{probe}: {answer}", lead=f"{GAP}- ")


def _results(screen: Screen, axes: Axes, live: list[Row], telling: list[str], verbose: bool) -> None:
    rows = live if verbose or len(live) <= _ROWS + 2 else live[:_ROWS]
    found = [figures(row) for row in rows]
    cells = [column(option_name(key), [axes.shown(row, key) for row in rows]) for key in axes.varying]
    sizes = [
        column("first\ndiff", [one.first_difference for one in found], right=True),
        column("error /\nrounding", [one.error for one in found], right=True),
    ]
    names = ("stage", "cause", "operator") if verbose else ("cause",) * (len(live) > 1)
    blame = [column(name, [getattr(one, name) for one in found]) for name in names]
    sizes, blame = ([one for one in group if set(one.values) != {ABSENT}] for group in (sizes, blame))
    columns = [
        column("#", [str(number) for number in range(1, len(rows) + 1)], right=True),
        *cells,
        column("verdict", [row.verdict + ("!" if row.conflict else "") for row in rows]),
        column("evidence", [one.evidence for one in found]),
        *sizes,
        *blame,
    ]
    screen.table(
        columns, optional=[*(one for key, one in zip(axes.varying, cells, strict=True) if key not in telling), *blame]
    )
    if others := live[len(rows) :]:
        counts = ", ".join(f"{number:,} {verdict}" for verdict, number in verdict_counts(others).items())
        screen.say(f"{len(others):,} more cells: {counts}. {_REST}")
    if any(row.conflict for row in rows):
        screen.say("!: conflicting records of the same cell.", style="dim")


def _batches(screen: Screen, audit: Audit, verbose: bool) -> None:
    """Shows the first few batches of rollouts. audit.md has them all."""
    found = list(batches(audit.rows))
    for title, sides in found[:_BATCHES]:
        screen.blank()
        screen.say(f"Rollouts in {title}", style="bold")
        shares = shares_table(sides) if verbose or not figures_table(sides) else []
        for table, note in ((figures_table(sides), FIGURES_NOTE), (shares, SHARES_NOTE)):
            if table:
                columns = enumerate(zip(*table, strict=True))
                screen.table([column(name, values, right=at > 0) for at, (name, *values) in columns], optional=[])
                screen.say(note, style="dim")
    if found[_BATCHES:]:
        screen.say(f"audit.md has {len(found) - _BATCHES} more batches.", style="dim")


def _matching(screen: Screen, audit: Audit) -> None:
    """Shows how the first cell's tensors were matched to modules. audit.md has the cells that differ from it."""
    for number, lines in islice(matchings(audit.rows), 1):
        screen.blank()
        screen.say(f"How the activations of cell {number} were matched", style="bold")
        margin = min(40, max(len(name) for name, _, _ in lines))
        for name, site, by in lines[:_MATCHES]:
            screen.say(f"{site}: {by}", lead=f"{GAP}{one_line(name)[-margin:]:<{margin}}{GAP}")
        screen.say(
            f"{len(lines) - _MATCHES} more are in audit.md. " * (len(lines) > _MATCHES) + CORRECTION, style="dim"
        )
