"""Hydra's composed config becomes typed values here, and goes no further."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from driftmatrix.cli.invocation import Invocation
from driftmatrix.errors import InputError
from driftmatrix.extras import install_hint
from driftmatrix.paths import bundled, local
from driftmatrix.plan.build import Plan, build_plan
from driftmatrix.plan.cell import route_of
from driftmatrix.plan.keys import GROUPS, KEYS, LATER_KEYS, known_key, read_value
from driftmatrix.plan.matrix import Axes, Matrix, read_matrix
from driftmatrix.plan.route_options import OPTION_PREFIX, ROUTE_KEYS, goes_to_live
from driftmatrix.plan.shell import literal
from driftmatrix.plan.sizes import check_sizes, host_memory
from driftmatrix.prompts.sources import load_prompts
from driftmatrix.secret import sealed

Load = Callable[[list[str]], DictConfig]
"""Composes the config with these choices of groups."""


@contextmanager
def hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        message = " ".join(str(error).split("Config search path")[0].split())
        if "hydra/launcher" in message:
            message += f" The launchers are packages of their own. {install_hint('joblib', 'submitit')}"
        raise InputError(f"Hydra config: {message}") from None


def make_plan(matrix_name: str | None, files: Axes, shell: Axes, load: Load) -> Plan:
    """`files` has the axes that a command on files adds."""
    name = ROUTE_KEYS[route_of(files)].command if files else "multirun"
    matrix = read_matrix(matrix_name) if matrix_name else Matrix(name)
    for file in files.get("file", ()):
        if not local(file).exists():
            raise InputError(f"{file}: no such file or folder. Check the path.")
    with hydra_errors():
        plan = build_plan(
            matrix, shell, lambda choices: config_values(load, choices), lambda p: len(load_prompts(p)), files
        )
        if plan.settings.out and "${" in plan.settings.out:  # such as ${now:%H-%M}
            plan = replace(plan, settings=replace(plan.settings, out=OmegaConf.create({"out": plan.settings.out}).out))
        if not is_scheduled(load([])):
            check_sizes(plan.cells, {"cpu": host_memory()})
    listed = {*matrix.set, *matrix.axes, *(key for part in (*matrix.zip, *matrix.include) for key in part)}
    options = {key for key in listed if key.startswith(OPTION_PREFIX) and not plan.cells[0].applies("engine.python")}
    if dropped := sorted({key for key in listed for cell in plan.cells if not cell.applies(key)} | options):
        print(f"Not tested, as this route hides them: {', '.join(dropped)}.", file=sys.stderr)
    return plan


def launcher_kind(config: DictConfig) -> str:
    return str(config.hydra.launcher._target_).rpartition(".")[2]


def is_scheduled(config: DictConfig) -> bool:
    """Whether the cells will run on machines that a scheduler picks, of which nothing is known here."""
    return launcher_kind(config) not in ("BasicLauncher", "JoblibLauncher", "LocalLauncher")


def plan_alone(invocation: Invocation, matrix_name: str | None) -> Plan:
    """The plan that the sweeper would make, without starting a multirun."""
    return plan_and_place(invocation, matrix_name)[0]


def plan_and_place(invocation: Invocation, matrix_name: str | None) -> tuple[Plan, bool]:
    """The plan, and whether its cells would run on machines that a scheduler picks."""
    folders = [str(bundled("conf")), *([str(Path(invocation.config_dir).resolve())] if invocation.config_dir else [])]
    first, *others = folders[::-1] if invocation.config_name else folders
    search = [f"hydra.searchpath={literal([f'file://{folder}' for folder in others])}"] if others else []
    with initialize_config_dir(first, version_base="1.3"):

        def load(choices: list[str]) -> DictConfig:
            overrides = [*search, *invocation.hydra_overrides, *choices]
            return compose(invocation.config_name or "config", overrides, return_hydra_config=True)

        plain = cache(lambda: load([]))
        plan = make_plan(matrix_name, {}, invocation.shell, lambda choices: load(choices) if choices else plain())
        return plan, is_scheduled(plain())


def config_values(load: Load, choices: Sequence[tuple[str, Any]]) -> Mapping[str, Any]:
    """Every key's value under these choices of groups.

    A group's value names a config file if there is one, and is otherwise the key's own value.
    """
    files = {group: value for group, value in choices if value and re.fullmatch(r"[A-Za-z][\w.-]*", value, re.ASCII)}
    while True:
        try:
            config = load([f"{group}={literal(value)}" for group, value in files.items()])
            break
        except MissingConfigException as error:
            if files.pop((error.missing_cfg_file or "").partition("/")[0], None) is None:
                raise
    values = LATER_KEYS | dict(_flattened(config))
    values |= {group: value for group, value in choices if group not in files}
    if missing := sorted(KEYS.keys() - values.keys()):
        raise InputError(f"the Hydra config lacks {missing[0]}. Begin it with `defaults: [config, _self_]`.")
    return {key: read_value(key, value) for key, value in values.items()}


def _flattened(config: DictConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, raw in config.items_ex(resolve=False):
        key = f"{prefix}{name!s}"
        if key == "hydra":
            continue
        if isinstance(raw, DictConfig):
            yield from _flattened(raw, f"{key}.")
        elif "oc.env" in str(raw) and key != "prefill.command":
            raise InputError(
                f"{key} in the Hydra config reads the environment, which records never hold. Give it in the shell."
            )
        else:
            value = config[name]
            yield known_key(key), OmegaConf.to_object(value) if OmegaConf.is_list(value) else value


def as_plain_overrides(shell: Axes, presets: Sequence[Path]) -> list[str]:
    """The shell's values as plain Hydra overrides, for `--cfg` and `--info`, which compose one config themselves."""
    words = []
    for key, values in shell.items():
        if len(values) > 1:
            raise InputError(f"{key} has several values, and this flag shows one config. Use `driftmatrix plan`.")
        is_file = any((folder / key / f"{values[0]}.yaml").is_file() for folder in presets)
        name = key if is_file else GROUPS.get(key, key)
        value = sealed(key, values[0]) if goes_to_live(key) else values[0]
        words.append(f"{'++' * key.startswith(OPTION_PREFIX)}{name}={literal(value)}")
    return words
