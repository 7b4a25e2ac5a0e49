"""Sorts the words of a command line into a matrix or files, overrides, and what belongs to Hydra."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from driftmatrix.cli.overrides import read_overrides
from driftmatrix.errors import InputError
from driftmatrix.paths import local, without_home
from driftmatrix.plan.declare import Key
from driftmatrix.plan.keys import KEYS
from driftmatrix.plan.matrix import Axes
from driftmatrix.secret import secrets_in


@dataclass(frozen=True)
class Invocation:
    names: list[str]
    """The words that are not overrides: a matrix, or KV files."""
    shell: Axes
    hydra_overrides: list[str]
    multirun: bool
    config_dir: str | None
    config_name: str | None
    shows: list[str]
    """Hydra's flags that print something and run nothing."""
    verbose: bool = False

    @property
    def matrix(self) -> str | None:
        if len(self.names) > 1:
            raise InputError(f"{self.names[1]}: expected key=value. Give one matrix, and quote a path that has spaces.")
        return self.names[0] if self.names else None if self.multirun else "quick"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See driftmatrix --help.")


def read_invocation(words: Sequence[str], keys: Mapping[str, Key] = KEYS) -> Invocation:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    for flag in ("--resolve", "--hydra-help", "--verbose"):
        parser.add_argument(flag, action="store_true")
    for word in words:
        if word.startswith("--") and (key := word[2:].partition("=")[0]) in keys:
            raise InputError(f"--{key}: keys take no dashes. Write {key}=VALUE.")
    given = parser.parse_intermixed_args(words)

    shows = [
        word for flag in ("cfg", "package", "info") if (value := getattr(given, flag)) for word in (f"--{flag}", value)
    ]
    shows += ["--resolve"] * given.resolve + ["--hydra-help"] * given.hydra_help
    hydra = [word for word in given.words if word.lstrip("+~").startswith(("hydra/", "hydra."))]
    names = [word for word in given.words if word not in hydra and _is_name(word)]
    for word in hydra:
        key, _, value = word.partition("=")
        if secrets_in(key, value):
            raise InputError(
                f"{key} holds a secret, which Hydra would write into its files. "
                "Export it in the shell instead: jobs inherit the environment."
            )
        if word.lstrip("+~").startswith(("hydra/sweeper", "hydra.sweeper", "hydra.mode")):
            raise InputError(f"{word}: a matrix needs driftmatrix's own sweeper. Remove it; any launcher will do.")
        if word.lstrip("+~").startswith(("hydra.sweep.dir", "hydra.run.dir")):
            raise InputError(f"{word}: the run's folder is set with out=. Use that.")
    _check_config_dir(given.config_dir, given.config_name)
    shell = read_overrides((word for word in given.words if word not in hydra and word not in names), keys)
    names = [without_home(name) for name in names]
    return Invocation(names, shell, hydra, given.multirun, given.config_dir, given.config_name, shows, given.verbose)


def _is_name(word: str) -> bool:
    if "=" not in word:
        return not word.startswith("~") or word.startswith("~/")
    return "/" in word.partition("=")[0] or (len(word) < 250 and local(word).exists())


def _check_config_dir(folder: str | None, name: str | None) -> None:
    if folder and not Path(folder).is_dir():
        raise InputError(f"--config-dir {folder}: no such folder. Check the path.")
    if folder and name in (None, "config", "config.yaml") and Path(folder, "config.yaml").exists():
        raise InputError(
            f"--config-dir {folder}: Hydra would pass over its config.yaml for the bundled one. Rename it, begin it "
            "with `defaults: [config, _self_]`, and give the new name in --config-name."
        )
