"""Values as Hydra overrides, and a cell as the command that runs it."""

import re
import shlex
from dataclasses import replace
from typing import Any

from driftmatrix.paths import HELD
from driftmatrix.plan.cell import CELL_KEYS, Cell
from driftmatrix.plan.keys import show
from driftmatrix.plan.route_options import OPTION_PREFIX, ROUTE_KEYS, EngineOptions
from driftmatrix.secret import PLACEHOLDER

_ALWAYS = ("model", "width", "precision", "input", "output", "requests")


def literal(value: Any) -> str:
    """`value` in Hydra's override grammar, which takes unquoted only a little of ASCII."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(literal, value))}]"
    if not isinstance(value, str):
        return show(value)
    if re.fullmatch(r"[A-Za-z/.][\w/.:-]*", value, re.ASCII) and not re.fullmatch(
        r"(?i)null|true|false|inf|nan|\.\d.*", value
    ):
        return value
    return "'" + re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + (match[2] and "\\'"), value) + "'"


def unusual_keys(cell: Cell) -> list[str]:
    """The cell's keys that are neither at their default nor at the value of the key that they follow."""
    plain = {key: Cell().value(key) for key in CELL_KEYS}
    plain |= {"prefill.device": cell.device, "prefill.precision": cell.precision}
    plain["reference.device"] = None if cell.may_take_a_gpu else cell.device
    return [
        key
        for key in cell.values()
        if key.startswith(OPTION_PREFIX) or (key in CELL_KEYS and cell.applies(key) and cell.value(key) != plain[key])
    ]


def rerun_command(cell: Cell) -> str:
    named = {*unusual_keys(cell), *filter(cell.applies, _ALWAYS)}
    if cell.engine.is_held:
        own = {key: value for key, value in cell.values().items() if key in named - {"engine", "width"}}
        keywords = (f"{key.replace('.', '_')}={value!r}" for key, value in own.items() if value != f"{HELD}adapter")
        return f"driftmatrix.check(live, {', '.join(keywords)})"
    words = [f"{key}={literal(value)}" for key, value in cell.values().items() if key in named]
    return shlex.join(
        ["driftmatrix", ROUTE_KEYS[cell.route].command, *filter(None, [cell.file, cell.trainer_file]), *words]
    )


def guarded_keys(cell: Cell) -> list[str]:
    """The cell's keys that run a program or pick a secret. They are never taken from a record."""
    used = (key for key, value in cell.values().items() if value and cell.applies(key))
    return [key for key in used if key in CELL_KEYS and not CELL_KEYS[key].in_matrices]


def repro_command(cell: Cell, folder: str, cell_id: str, gate: str) -> str:
    """It gives again what `driftmatrix repro` does not take from the record: the guarded keys, and secrets."""
    guarded = guarded_keys(replace(cell, engine=EngineOptions()) if cell.engine.is_held else cell)
    again = (key for key, value in cell.values().items() if key in guarded or PLACEHOLDER in str(value))
    words = [f"{key}={literal(cell.values()[key])}" for key in again] + [f"gate={gate}"] * (gate != "noise")
    named = folder if re.match(r"[/~]|[^=-][^=]*$", folder) else f"./{folder}"  # or else it reads as a key or a flag
    return shlex.join(["driftmatrix", "repro", named, cell_id, *words])
