"""Values as Hydra overrides, and a cell as the command that runs it."""

import re
import shlex
from typing import Any

from driftmatrix.paths import HELD
from driftmatrix.plan.cell import CELL_KEYS, Cell
from driftmatrix.plan.keys import show
from driftmatrix.plan.route_options import OPTION_PREFIX, ROUTE_KEYS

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
