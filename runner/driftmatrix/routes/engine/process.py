"""An engine's process, seen from outside. A crash or a hang in it is a RouteError, and the next call starts anew."""

import io
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, ClassVar

import psutil
import torch

from driftmatrix.errors import RouteError
from driftmatrix.routes.engine import host
from driftmatrix.secret import known_secrets, scrubbed, struck

_QUOTED = 3000
"""Characters of a traceback, or of an engine's last output, that an error keeps."""


def failure_in(doing: str, reply: Mapping[str, str]) -> str:
    return (
        f"The engine failed in {doing}: {scrubbed(reply['error'])[:_QUOTED]}\n"
        f"Traceback (most recent call last):\n{scrubbed(reply['traceback'])[-_QUOTED:].rstrip()}"
    )


class EngineProcess:
    _current: ClassVar["EngineProcess | None"] = None

    def __init__(self, python: str, source: str) -> None:
        self.started_as = (python, source, known_secrets())
        self.signature: dict[str, Any] = {}
        self.arguments: Mapping[str, Any] | None = None
        """What the engine was loaded with, once it is."""
        self.loaded: dict[str, Any] = {}
        self._channel, theirs = Pipe()
        self._process = subprocess.Popen(
            [python, "-u", host.__file__, str(theirs.fileno()), source],
            pass_fds=(theirs.fileno(),),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        theirs.close()
        self._last_output, self._secrets = "", known_secrets()
        self._reader = threading.Thread(target=self._pass_on_output, daemon=True)
        self._reader.start()

    @classmethod
    def of(
        cls, python: str, source: str, timeout: float, arguments: Mapping[str, Any] | None = None
    ) -> "EngineProcess":
        """The running process if it is this engine, and with `arguments`, loaded with them; or else a new one.

        Only one runs at a time, since a second may not fit on the device.
        """
        process = cls._current
        other = process and arguments is not None and process.arguments not in (None, arguments)
        if (
            process is None
            or other
            or process.started_as != (python, source, known_secrets())
            or process._process.poll() is not None
        ):
            cls.stop()
            process = cls._current = cls(python, source)
            process.signature = process.call("its import", "describe", timeout=timeout)
        if arguments is not None and process.arguments is None:
            process.loaded = process.call("__init__", "load", arguments, timeout=timeout)
            process.arguments = arguments
        return process

    @classmethod
    def stop(cls) -> None:
        if process := cls._current:
            cls._current, family = None, []
            with suppress(psutil.Error):
                family = psutil.Process(process._process.pid).children(recursive=True)
            for member in family:
                with suppress(psutil.Error):
                    member.kill()
            process._process.kill()
            process._process.wait()
            process._channel.close()

    def call(self, doing: str, method: str, *arguments: Any, timeout: float) -> Any:
        """`doing` names the step in a message. After any failure the engine's state is unknown, so it is stopped."""
        try:
            host.send(self._channel, [method, *arguments])
            reply = host.receive(self._channel, torch.from_numpy) if self._answers(timeout) else None
        except (EOFError, OSError):
            failure = f"The engine {self._death()} in {doing}.{self._last_words()}"
        else:
            if reply is None:
                EngineProcess.stop()
                failure = (
                    f"The engine ran past engine.timeout={timeout:g} seconds in {doing}, and was stopped. "
                    f"Raise engine.timeout if it needs longer.{self._last_words()}"
                )
            elif "error" in reply:
                failure = failure_in(doing, reply)
            else:
                return reply["result"]
        EngineProcess.stop()
        raise RouteError(failure)

    def _answers(self, timeout: float) -> bool:
        """Whether the engine answers in time.

        A child that it forked may hold the channel open after the engine itself has died.
        """
        while timeout > 0:
            if self._channel.poll(min(timeout, 1)):
                return True
            if self._process.poll() is not None:
                raise EOFError
            timeout -= 1
        return False

    def _death(self) -> str:
        try:
            code = self._process.wait(10)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        return f"exited with code {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"

    def _last_words(self) -> str:
        self._reader.join(2)
        return f" Its last output:\n{said}" if (said := self._last_output.strip()) else ""

    def _pass_on_output(self) -> None:
        """What an engine prints goes to standard error, since standard output is for results alone.

        It goes a line at a time, so that a secret is never cut in two before it is struck.
        """
        assert self._process.stdout
        with io.TextIOWrapper(self._process.stdout, "utf-8", "replace", newline="") as output:
            for line in output:
                text = struck(line, self._secrets)
                self._last_output = (self._last_output + text)[-_QUOTED:]
                with suppress(OSError, ValueError):
                    sys.stderr.write(text)
