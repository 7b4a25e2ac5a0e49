"""The audit for a terminal: the table, the findings, and last, where the eye lands, the summary."""

from itertools import islice

from driftmatrix.audit.axes import ABSENT, Axes, axes_of, option_name
from driftmatrix.audit.batches import FIGURES_NOTE, SHARES_NOTE, batches, figures_table, shares_table
from driftmatrix.audit.bringup import bringup_cells
from driftmatrix.audit.figures import figures
from driftmatrix.audit.findings import findings
from driftmatrix.audit.glossary import FIRST_DIFFERENCE, RATIO, STAGE, TERMS
from driftmatrix.audit.merge import Audit
from driftmatrix.audit.modules import CORRECTION, matchings
from driftmatrix.audit.row import Row, live_rows
from driftmatrix.audit.rules import telling_keys
from driftmatrix.audit.summary import is_self_test
from driftmatrix.audit.terminal import GAP, Screen, column
from driftmatrix.audit.text import one_line
from driftmatrix.verdict import FAILS, HOLDS

_MATCHES, _BATCHES = 24, 2


def render(audit: Audit, *, colour: bool = False) -> str:
    screen, axes, live = Screen(colour), axes_of(audit.rows), live_rows(audit.rows)
    screen.say(f"Audit of {audit.name}" if audit.name else "Audit", style="bold")
    screen.flow([f"{key}={value}" for key, value in axes.fixed.items()], style="dim")
    for note in axes.untested:
        screen.say(note, style="dim")
    if live:
        screen.blank()
        _results(screen, axes, live, telling_keys(audit.rows, audit.gate))
        _findings(screen, audit)
        _matching(screen, audit)
        _batches(screen, audit)
    for number, row, stated in bringup_cells(audit.rows):
        screen.blank()
        screen.say(f"Bring-up, cell {number} {axes.label(row)}", style="bold")
        for name, value in stated.items():
            screen.say(value, lead=f"{GAP}{name:<{max(map(len, stated))}}{GAP}")
    screen.blank()
    headline, *rest = audit.summary.splitlines()
    style = {HOLDS: "bold green", FAILS: "bold red"}.get(audit.exit_code, "bold yellow")
    screen.say(headline, style="bold" if is_self_test(live) else style)
    for line in rest:
        screen.say(line)
    return str(screen)


def _results(screen: Screen, axes: Axes, live: list[Row], telling: list[str]) -> None:
    found = [figures(row) for row in live]
    cells = [column(option_name(key), [axes.shown(row, key) for row in live]) for key in axes.varying]
    ratios = [
        column("KV\nerror", [one.kv for one in found], right=True),
        column("logits\nerror", [one.logits for one in found], right=True),
    ]
    blame = [column(name, [getattr(one, name) for one in found]) for name in ("stage", "cause", "operator")]
    ratios, blame = ([one for one in group if set(one.values) != {ABSENT}] for group in (ratios, blame))
    columns = [
        column("#", [str(number) for number in range(1, len(live) + 1)], right=True),
        *cells,
        column("verdict", [row.verdict + ("!" if row.conflict else "") for row in live]),
        column("evidence", [one.evidence for one in found]),
        column("first\ndiff", [one.first_difference for one in found], right=True),
        *ratios,
        *blame,
    ]
    screen.table(
        columns,
        optional=[
            *(one for key, one in zip(axes.varying, cells, strict=True) if key not in telling),
            *(one for one in blame if one.name != "stage"),
        ],
    )
    screen.blank()
    meanings = {**{term: TERMS[term] for term in ("live", "reference", "oracle")}, "first diff": FIRST_DIFFERENCE}
    meanings |= {"error": RATIO} if ratios else {}
    meanings |= {"stage": STAGE} if any(one.name == "stage" for one in blame) else {}
    for term, meaning in meanings.items():
        screen.say(f"{meaning}.", lead=f"{term + ':':<12}", style="dim")
    if any(row.conflict for row in live):
        screen.say("!: conflicting records of the same cell.", style="dim")


def _findings(screen: Screen, audit: Audit) -> None:
    screen.blank()
    screen.say("Findings", style="bold")
    groups = findings(audit.rows, brief=True)
    margin = min(12, max(len(group.cells) for group in groups))
    indent = " " * margin + GAP
    for group in groups:
        if len(group.cells) > margin:
            screen.say(group.cells)
        screen.say(group.text or ABSENT, lead=indent if len(group.cells) > margin else f"{group.cells:>{margin}}{GAP}")
        for probe, answer in group.probes:
            screen.say(f"{probe}: {answer}", lead=f"{indent}- ")


def _batches(screen: Screen, audit: Audit) -> None:
    """Shows the first few batches of rollouts. audit.md has them all."""
    found = list(batches(audit.rows))
    for title, sides in found[:_BATCHES]:
        screen.blank()
        screen.say(f"Rollouts in {title}", style="bold")
        for table, note in ((figures_table(sides), FIGURES_NOTE), (shares_table(sides), SHARES_NOTE)):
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
