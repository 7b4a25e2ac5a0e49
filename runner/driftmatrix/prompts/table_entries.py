"""The rows of a CSV or TSV prompt file, each with its line."""

import csv
import io
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from driftmatrix.errors import InputError
from driftmatrix.prompts.json_entries import json_value
from driftmatrix.prompts.prompt import BODY_KEYS, MESSAGE_KEYS, plain_key

_HEADER_WITHIN = 20
_ONE_COLUMN = "\0"
"""A delimiter that no text holds."""


@dataclass(frozen=True)
class _Header:
    line: int
    columns: list[str]
    delimiter: str
    spaced: bool
    """The header has a space after each delimiter, so such spaces are not part of any cell."""


def table_entries(path: Path, text: str) -> Iterator[tuple[int, object]]:
    *top, rest = [*text.split("\n", _HEADER_WITHIN), ""][: _HEADER_WITHIN + 1]
    header = _find_header(path, top)
    named = [column for column in header.columns if column]
    if len(set(named)) < len(named):
        twice = next(column for column in named if named.count(column) > 1)
        raise InputError(f"{path}, line {header.line}: two columns are called {twice}. Keep one.")
    bodies = [column for column in named if column in BODY_KEYS]
    for line, cells in _rows(path, "\n".join([*top[header.line :], rest]), header):
        if extra := [cell for cell in cells[len(header.columns) :] if cell.strip()]:
            raise InputError(
                f"{path}, line {line}: {reprlib.repr(extra[0])} lies beyond the header's last column. "
                f"Put double quotes around a cell that holds {header.delimiter!r}."
            )
        pairs = list(zip(header.columns, cells, strict=False))
        if len(pairs) == len(header.columns) and all(plain_key(cell[:200]) == column for column, cell in pairs):
            if len(named) > 1:
                continue  # joined files repeat their header
            raise InputError(
                f"{path}, line {line}: {cells[0]!r} could be a prompt or the header again. "
                "Remove the line, or add a name column."
            )
        row: dict[str, object] = dict.fromkeys(bodies)
        for column, cell in pairs:
            is_json = column in MESSAGE_KEYS and cell.lstrip().startswith(("[", "{"))
            row[column] = json_value(path, cell, line) if is_json else cell if cell.strip() else None
        yield line, row


def _find_header(path: Path, lines: list[str]) -> _Header:
    """The first line that names a prompt column. Titles and Excel's `sep=` line may stand above it."""
    for number, line in enumerate(lines, 1):
        if len(line) > 10_000:
            continue
        for delimiter in (_ONE_COLUMN, ",", ";", "\t", "|"):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            columns = [plain_key(cell) for cell in cells]
            if set(columns) & set(BODY_KEYS) and (delimiter != _ONE_COLUMN or "\t" not in line):
                while not columns[-1]:
                    columns.pop()
                spaced = delimiter in line and not re.search(f"{re.escape(delimiter)}[^ ]", line)
                return _Header(number, columns, delimiter, spaced and len(columns) > 1)
    number, line = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (1, ""))
    raise InputError(
        f"{path}, line {number}: {line[:60]!r} is not a header that names a prompt column. "
        "Start the file with a row that calls one column prompt, messages or input_ids."
    )


def _rows(path: Path, text: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a long prompt is one cell
    reader = csv.reader(io.StringIO(text), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{path}, line {line}: a cell that starts with a double quote does not end with one. "
            'Put double quotes around the whole cell, and write "" for each one inside it.'
        ) from None
