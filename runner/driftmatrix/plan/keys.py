"""All config keys in one table, and the reading of their values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from driftmatrix.errors import InputError, suggest
from driftmatrix.plan.cell import CELL_KEYS
from driftmatrix.plan.declare import Key, declared, key
from driftmatrix.plan.first_keys import FIRST_KEYS
from driftmatrix.plan.kinds import OPTION, SECONDS, TEXT, choice, optional, whole
from driftmatrix.plan.route_options import OPTION_PREFIX
from driftmatrix.secret import secrets_in
from driftmatrix.verdict import GATES, Gate


@dataclass(frozen=True)
class Settings:
    """The keys that hold for a whole run."""

    gate: Gate = key(choice(GATES), "noise", "`tokens` also demands equal tokens; `exact` demands `exact`")
    edges: int | Literal["auto"] | None = key(
        optional(whole(0), "auto"),
        None,
        "for an engine or a server, add cells that cross [the model's own edges](models.md#the-models-own-edges) up to "
        "this many tokens. `auto` is up to 4,096 on a small model, and `quick`, `boundaries` and `serving` set it",
    )
    out: str | None = key(
        optional(TEXT),
        None,
        "the run's folder. Running into it again resumes: see [long sweeps](config.md#the-runs-folder)",
        means="a new folder under outputs/",
    )
    timeout: float = key(SECONDS, 7200, "seconds for one cell")
    workers: int | None = key(
        optional(whole(most=4096)), None, "jobs at a time under a parallel launcher", means="2, or joblib's n_jobs"
    )
    threads: int | None = key(
        optional(whole(most=4096)), None, "threads of each worker", means="the cores, divided among workers"
    )
    reuse_mb: int = key(whole(0), 4096, "the most reference work that a worker keeps for later cells")


RUN_KEYS = {name: spec for name, _, spec in declared(Settings)}
KEYS = CELL_KEYS | RUN_KEYS
LATER_KEYS = {name: spec.default for name, spec in CELL_KEYS.items() if name not in FIRST_KEYS}

GROUPS = {"model": "model.id", "prefill": "prefill.name", "server": "server.name", "engine": "engine.name"}
"""Keys that are also Hydra config groups, and the field of the group that holds the key's own value."""


def with_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """A cell's values, with the later keys that were left out of them."""
    return {**values, **{name: default for name, default in LATER_KEYS.items() if name not in values}}


def known_key(given: object, keys: Mapping[str, Key] = KEYS) -> str:
    name = str(given).strip().lower()
    if name.startswith(OPTION_PREFIX) and "engine" in keys:
        if not (option := str(given).strip()[len(OPTION_PREFIX) :]).isidentifier():
            raise InputError(f"{given}: an engine's option is a Python keyword argument. Use letters, digits and _.")
        return OPTION_PREFIX + option
    name = {field: group for group, field in GROUPS.items()}.get(name, name)
    if "remote_code" in name and name not in keys:
        raise InputError(f"unknown key {given}. To run a checkpoint's own code, write model.remote_code=true.")
    if name not in keys:
        raise InputError(f"unknown key {given}. {suggest(name, keys)}")
    return name


def spec_of(name: str, keys: Mapping[str, Key] = KEYS) -> Key:
    """The declaration of a key whose name `known_key` gave."""
    return Key(OPTION, None, "an option of the engine's own") if name.startswith(OPTION_PREFIX) else keys[name]


def read_value(name: str, value: Any, keys: Mapping[str, Key] = KEYS) -> Any:
    try:
        return spec_of(name, keys).kind.read(value)
    except ValueError as mend:
        shown = "" if spec_of(name, keys).secret or secrets_in(name, value) else f"={show(value)[:200]}"
        raise InputError(f"{name}{shown}: {mend}") from None


def read_choice(name: str, value: Any, keys: Mapping[str, Key] = KEYS) -> Any:
    """As `read_value`, but a group's value may also name a config file, which only Hydra can tell."""
    if name in GROUPS:
        keys = {name: Key(TEXT if name == "model" else optional(TEXT), None, "")}
    return read_value(name, value, keys)


def show(value: Any) -> str:
    """A value as it is typed in the shell."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:g}" if isinstance(value, float) else str(value)
