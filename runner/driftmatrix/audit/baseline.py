"""`audit NEW --baseline OLD`: the changes, for a terminal, a pull request or a program."""

import math

from driftmatrix.audit.changes import Changes, compare, result
from driftmatrix.audit.figures import ratio_text
from driftmatrix.audit.row import Row, is_weak, tokens_differ
from driftmatrix.audit.text import markdown, strict_json
from driftmatrix.audit.to_markdown import bullets, table
from driftmatrix.errors import InputError

__all__ = ["CHANGE_FORMATS", "Changes", "compare", "render_changes"]

CHANGE_FORMATS = ("table", "md", "json")
_PAIRS = ("cell", "error before", "error after", "outputs part at")


def render_changes(changes: Changes, format: str, *, colour: bool = False) -> str:
    if format not in CHANGE_FORMATS:
        raise InputError(f"--format {format} does not go with --baseline. Use one of: {', '.join(CHANGE_FORMATS)}.")
    return _table(changes, colour) if format == "table" else _markdown(changes) if format == "md" else _json(changes)


def _table(changes: Changes, colour: bool) -> str:
    from driftmatrix.audit.terminal import Screen, column  # rich is slow to import

    screen, kind = Screen(colour), None
    for change in changes.cells:
        if change.kind != kind:
            if kind:
                screen.blank()
            kind = change.kind
            screen.say(kind.capitalize(), style={"worse": "bold red", "better": "bold green"}.get(kind, "bold"))
        screen.say(change.label, lead="  ")
        for lead, row in (("was", change.old), ("now", change.new)):
            if row:
                screen.say(result(row), lead=f"    {lead}  ")
        if change.new and change.kind in ("worse", "changed"):
            screen.say(change.new.finding, lead=" " * 9, style="dim")
    if changes.cells:
        screen.blank()
    if lines := _pairs(changes):
        columns = [
            column(name, values, right=at > 0) for at, (name, *values) in enumerate(zip(_PAIRS, *lines, strict=True))
        ]
        screen.table(columns, optional=[])
        screen.blank()
    if changes.provenance:
        screen.say("Provenance", style="bold")
        for fact, old, new in _facts(changes):
            screen.say(f"{fact}: {old} -> {new}", lead="  ")
        screen.blank()
    for line in changes.summary.splitlines():
        screen.say(line)
    return str(screen)


def _markdown(changes: Changes) -> str:
    headline, *rest = changes.summary.splitlines()
    cells = [
        [one.kind, one.label, result(one.old), result(one.new), one.new.finding if one.new else "-"]
        for one in changes.cells
    ]
    blocks = [
        "# Changes against the baseline",
        f"**{markdown(headline)}**",
        bullets(rest),
        table(["change", "cell", "baseline", "new", "finding"], cells),
        table(list(_PAIRS), _pairs(changes)),
        table(["provenance", "baseline", "new"], _facts(changes)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _pairs(changes: Changes) -> list[list[str]]:
    return [
        [
            one.label or "the only one",
            *map(ratio_text, one.errors),
            "-" if not one.is_compared else "never" if one.parts_at is None else f"token {one.parts_at}",
        ]
        for one in changes.pairs
    ]


def _facts(changes: Changes) -> list[list[str]]:
    return [[fact, *(" or ".join(side) or "none" for side in sides)] for fact, sides in changes.provenance.items()]


def _json(changes: Changes) -> str:
    cells = [
        {"change": one.kind, "cell": row.cell, "old": _side(one.old), "new": _side(one.new)}
        for one in changes.cells
        if (row := one.new or one.old)
    ]
    provenance, differing = (
        {fact: {"old": old, "new": new} for fact, (old, new) in facts.items()}
        for facts in (changes.provenance, changes.differing)
    )
    data = {"summary": changes.summary, "unchanged": changes.unchanged, "changes": cells, "provenance": provenance}
    pairs = [
        {
            "cell": one.label,
            **{
                name: error if error is not None and math.isfinite(error) else None
                for name, error in zip(("error_before", "error_after"), one.errors, strict=True)
            },
            "outputs_compared": one.is_compared,
            "outputs_part_at": one.parts_at,
        }
        for one in changes.pairs
    ]
    return strict_json({"schema_version": 1, **data, "differing_keys": differing, "cells": pairs}) + "\n"


def _side(row: Row | None) -> dict[str, object] | None:
    if row is None:
        return None
    fields = ("verdict", "first_difference", "stage", "cause", "operator", "evidence", "finding")
    return {**{name: getattr(row, name) for name in fields}, "tokens_differ": tokens_differ(row), "weak": is_weak(row)}
