"""Runs cells in a child process, so that a crash or a hang loses only the current call. Imports no torch."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, ClassVar

from driftmatrix.secret import VAULT

_OUT_OF_MEMORY = ", as the system does when memory runs out"


class WorkerLostError(RuntimeError):
    """The worker died, or was stopped at its time limit."""


def _with_secrets(environment: Mapping[str, str]) -> object:
    """A worker that was started before the plan was made does not have the plan's secrets."""
    return dict(environment), os.environ.get(VAULT)


class Worker:
    _warm: ClassVar["Worker | None"] = None

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._started_with = _with_secrets(environment)
        self._connection, theirs = Pipe()
        watched, self._lifeline = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "driftmatrix.sweep.service", str(theirs.fileno()), str(watched)],
            pass_fds=(theirs.fileno(), watched),
            stdin=subprocess.DEVNULL,
            stdout=2,  # standard output is for results alone
            env={**os.environ, **environment},
            start_new_session=True,  # Ctrl-C goes to the run, which then stops the whole group
        )
        theirs.close()
        os.close(watched)

    @classmethod
    def shared(cls, environment: Mapping[str, str]) -> "Worker":
        """This process's worker. A launcher that runs several jobs in one process thus keeps the model loaded."""
        if (
            cls._warm is None
            or cls._warm._started_with != _with_secrets(environment)
            or cls._warm._process.poll() is not None
        ):
            cls.dismiss()
            cls._warm = cls(environment)
        return cls._warm

    @classmethod
    def dismiss(cls) -> None:
        if worker := cls._warm:
            cls._warm = None
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker._process.pid, signal.SIGKILL)
            worker._process.wait()
            worker._connection.close()
            os.close(worker._lifeline)

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        try:
            self._connection.send((method, arguments))
            if self._connection.poll(timeout):
                return self._connection.recv()
            reason = f"It ran past timeout={timeout:g} seconds and was stopped. Raise timeout if it needs longer."
        except (EOFError, ConnectionError):
            reason = self._death()
        Worker.dismiss()
        raise WorkerLostError(reason)

    def _death(self) -> str:
        try:
            code = self._process.wait(10)
        except subprocess.TimeoutExpired:
            return "The worker stopped answering."
        if code >= 0:
            return f"The worker exited with code {code}. Its last words are on standard error."
        return (
            f"The worker was killed by {signal.Signals(-code).name}{_OUT_OF_MEMORY if code == -signal.SIGKILL else ''}."
        )
