"""Starts Hydra, and does the sweeper's work once Hydra calls back."""

import argparse
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, read_write

from driftmatrix.cli.invocation import Invocation
from driftmatrix.cli.output import finish_run, show
from driftmatrix.cli.planning import as_plain_overrides, hydra_errors, is_scheduled, launcher_kind, make_plan
from driftmatrix.paths import bundled
from driftmatrix.plan.matrix import Axes
from driftmatrix.plan.shell import literal
from driftmatrix.secret import PLACEHOLDER, secrets_in
from driftmatrix.secret.finding import replace_secrets
from driftmatrix.sweep import hardware
from driftmatrix.sweep.job import run_job
from driftmatrix.sweep.run import Launcher, run_plan
from driftmatrix.sweep.worker import Worker

_asked: ContextVar[tuple[str | None, Axes, Invocation]] = ContextVar("asked")
"""The matrix, the axes of a command on files, and the overrides. They reach the sweeper as they were read, so that
a run and `plan` cannot read them differently."""


def job(config: DictConfig) -> None:
    """The function that Hydra's launcher calls for each job."""
    _strike_secrets(config)
    run_job(Path(config.job_file))


def _strike_secrets(config: DictConfig) -> None:
    """A user's own Hydra config may hold a secret, and a launcher may store the config that it or a job has."""
    for name, value in config.items_ex(resolve=False):
        if name in ("hydra", "job_file"):
            continue
        if isinstance(value, DictConfig):
            _strike_secrets(value)
        elif secrets_in(str(name), OmegaConf.to_container(value) if OmegaConf.is_list(value) else value):
            with read_write(config):
                config[name] = PLACEHOLDER


def start(invocation: Invocation, matrix: str | None, files: Axes | None = None) -> int:
    words = [*(["--config-dir", invocation.config_dir] if invocation.config_dir else []), *invocation.shows]
    words += ["--config-name", invocation.config_name] if invocation.config_name else []
    words += ["hydra/sweeper=driftmatrix", "hydra/hydra_logging=none", "hydra/job_logging=none"]
    words += invocation.hydra_overrides
    if invocation.shows:
        words += as_plain_overrides(invocation.shell, [bundled("conf"), Path(invocation.config_dir or bundled("conf"))])
    else:
        words = ["--multirun", *words]
        _asked.set((matrix, files or {}, invocation))
        Worker.shared(hardware.environment(invocation.shell.get("threads", [None])[0]))  # imports while this plans
    try:
        with _command_line(words), hydra_errors(), _without_secrets() if invocation.shows else nullcontext():
            hydra.main(str(bundled("conf")), "config", version_base="1.3")(job)()
    except SystemExit as end:
        return int(end.code or 0)
    finally:
        Worker.dismiss()
    return 0


@contextmanager
def _without_secrets() -> Iterator[None]:
    """Shows what Hydra prints meanwhile, with a placeholder for each secret in the config."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        show(replace_secrets("", printed.getvalue(), lambda _secret: PLACEHOLDER))


@contextmanager
def _command_line(words: list[str]) -> Iterator[None]:
    """`hydra.main`, the only public way to start a multirun, takes its words from `sys.argv` alone.

    The whole environment is put back afterwards, since a run keeps its secrets there.
    """
    with ExitStack() as undo:
        undo.callback(setattr, sys, "argv", sys.argv)
        sys.argv = ["driftmatrix", *words]
        undo.callback(_restore_environment, dict(os.environ))
        os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, rather than print and exit 1
        parser: Any = argparse.ArgumentParser
        if hasattr(parser, "_check_help"):  # from Python 3.14, it refuses Hydra's lazy help text
            undo.callback(setattr, parser, "_check_help", parser._check_help)
            parser._check_help = lambda *_: None
        yield


def _restore_environment(earlier: dict[str, str]) -> None:
    for name in os.environ.keys() - earlier.keys():
        del os.environ[name]
    os.environ.update(earlier)


def sweep(config: DictConfig, context: HydraContext, task: TaskFunction) -> int:
    def load(choices: list[str]) -> DictConfig:
        return context.config_loader.load_sweep_config(config, choices) if choices else config

    def launch(out: Path, jobs: Sequence[Path]) -> None:
        folder = str(out.resolve() / "hydra")
        config.hydra.sweep.dir = folder
        _strike_secrets(config)
        launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
        overrides = [[f"+job_file={literal(str(path))}", f"hydra.sweep.dir={literal(folder)}"] for path in jobs]
        with redirect_stdout(sys.stderr):  # launchers log there, and it is for results alone
            for result in launcher.launch(overrides, initial_job_idx=0):
                _ = result.return_value  # raises what the job raised

    matrix, files, invocation = _asked.get()
    plan, finish = make_plan(matrix, files, invocation.shell, load), partial(finish_run, verbose=invocation.verbose)
    if launcher_kind(config) == "BasicLauncher":
        return run_plan(plan, Launcher(launch), finish)
    stated = OmegaConf.select(config, "hydra.launcher.n_jobs", default=0) or 0
    workers = plan.settings.workers or (stated if stated > 0 else 2)
    return run_plan(plan, Launcher(launch, workers, in_process=False, scheduled=is_scheduled(config)), finish)
