"""Lines for a terminal, at most 100 columns wide except for commands and tracebacks.

rich measures, wraps and colours. Its Table is not used: it cuts or folds values to fit, and takes seconds on
a thousand rows.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len, chop_cells
from rich.style import Style

from driftmatrix.audit.text import one_line, visible

WIDTH = 100
GAP = "  "

VERDICT_STYLES = {"drift": "bold red", "error": "magenta", "inconclusive": "yellow", "noise": "green", "exact": "green"}


@dataclass(frozen=True)
class Column:
    name: str
    values: list[str]
    right: bool = False

    @property
    def width(self) -> int:
        return max(map(cell_len, (*self.name.split("\n"), *self.values)))


class Screen:
    """Collects lines. All text passes through `visible`, so nothing in it reaches the terminal as a command."""

    def __init__(self, colour: bool) -> None:
        self._colour = colour
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    def blank(self) -> None:
        self._lines.append("")

    def say(self, text: str, *, lead: str = "", style: str = "") -> None:
        """Adds a paragraph that starts with `lead`, and whose later lines are indented to clear it."""
        self.flow(re.findall(r"\S+", one_line(text)), lead=lead, style=style, gap=" ")

    def quote(self, text: str, *, lead: str) -> None:
        """A paragraph, and then any further lines as they are, since a traceback's lines and indents have meaning."""
        first, *others = text.split("\n")
        self.say(first, lead=lead)
        for line in others:
            self.command(line, lead=" " * cell_len(lead))

    def command(self, text: str, *, lead: str) -> None:
        """One line however long it is, so that it can be copied."""
        self._lines.append((lead + visible(text.expandtabs(4))).rstrip())

    def flow(self, items: Sequence[str], *, lead: str = "", style: str = "", gap: str = GAP) -> None:
        """Items in as few lines as hold them. Only one that is longer than a line is split."""
        room = WIDTH - cell_len(lead)
        lines: list[str] = []
        for item in map(one_line, items):
            if lines and cell_len(lines[-1] + gap + item) <= room:
                lines[-1] += gap + item
            else:
                lines += [item] if cell_len(item) <= room else _broken(item, room)
        for index, line in enumerate(lines):
            self._lines.append((" " * cell_len(lead) if index else lead) + self._paint(line, style))

    def table(self, columns: Sequence[Column], optional: Sequence[Column]) -> None:
        """A table. The widest of the `optional` columns give way until it fits, and go under each row as key=value."""
        widths = {id(column): column.width for column in columns}
        moved: set[int] = set()
        for column in sorted(optional, key=lambda column: -widths[id(column)]):
            if sum(width + len(GAP) for key, width in widths.items() if key not in moved) - len(GAP) > WIDTH:
                moved.add(id(column))
        kept = [(column, widths[id(column)]) for column in columns if id(column) not in moved]
        below = [column for column in columns if id(column) in moved]

        depth = max(column.name.count("\n") for column, _ in kept) + 1
        for level in range(-depth, 0):
            self._row(kept, [([""] * depth + column.name.split("\n"))[level] for column, _ in kept], "bold")
        self._row(kept, ["-" * width for _, width in kept], "dim")
        for index in range(len(columns[0].values)):
            self._row(kept, [column.values[index] for column, _ in kept])
            pairs = [f"{column.name}={column.values[index]}" for column in below if column.values[index] != "-"]
            self.flow(pairs, lead=" " * kept[0][1] + GAP)

    def _row(self, kept: list[tuple[Column, int]], texts: list[str], style: str = "") -> None:
        cells = []
        for (column, width), text in zip(kept, texts, strict=True):
            fill = " " * (width - cell_len(text))
            own = VERDICT_STYLES.get(text.rstrip("!"), "") if column.name == "verdict" else ""
            painted = self._paint(text, style or own)
            cells.append(fill + painted if column.right else painted + fill)
        self._lines.append(GAP.join(cells).rstrip())

    def _paint(self, text: str, style: str) -> str:
        return Style.parse(style).render(text) if self._colour and style else text


def _broken(item: str, room: int) -> list[str]:
    """Splits a long item into lines, after its commas if it has any, so that the names in a list stay whole."""
    lines = [""]
    for part in re.split(r"(?<=,)", item):
        if cell_len(lines[-1] + part) <= room:
            lines[-1] += part
        else:
            lines += chop_cells(part, room)
    return [line for line in lines if line]


def column(name: str, values: Sequence[str], *, right: bool = False) -> Column:
    return Column("\n".join(map(one_line, name.split("\n"))), [one_line(value) for value in values], right)
