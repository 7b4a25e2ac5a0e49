"""Runs the audit in another process, and answers its calls to the object in this one.

The reference must not run here: the caller may have patched transformers, and the reference would share the fault.
"""

import secrets
import socket
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from driftmatrix.audit.merge import Audit
from driftmatrix.cli.spawning import spawned
from driftmatrix.errors import InputError
from driftmatrix.held.keys import as_words, from_keywords, with_own_keys
from driftmatrix.held.model_object import ModelEngine, bare, is_model, left_as_it_was, precision_of
from driftmatrix.held.quantized import quantization_of
from driftmatrix.paths import HELD_FOLDER
from driftmatrix.routes.engine.host import Host, answer
from driftmatrix.sweep.fingerprint import AFRESH
from driftmatrix.sweep.folder import default_folder

_PAUSE = 0.1
"""Seconds between two looks at whether the audit has ended."""


class _ModelHost(Host):
    def __init__(self, live: Any) -> None:
        self._model: dict[str, Any] = {}
        if is_model(live):
            inner, live = bare(live), ModelEngine(live)
            self._model = {"precision": precision_of(inner, live.device), "quantized": quantization_of(inner)}
            self._model["device"] = str(live.device)
        super().__init__("", live)

    def loaded(self) -> dict[str, Any]:
        return super().loaded() | {"model": self._model}


def check_held(live: Any, matrix: str | None, keywords: Mapping[str, Any]) -> Audit:
    if isinstance(live, type) or not (is_model(live) or callable(getattr(live, "generate", None))):
        what = f"the class {live.__name__}" if isinstance(live, type) else f"a {type(live).__name__}"
        raise InputError(f"live is {what}. Give a loaded model, or an engine instance with generate(prompts, steps).")
    keys = ({} if matrix else {"edges": "auto"}) | dict(from_keywords(keywords))
    out = keys.pop("out", None) or str(default_folder("check"))
    with tempfile.TemporaryDirectory() as folder, left_as_it_was(live), socket.socket(socket.AF_UNIX) as listener:
        words, host = as_words(with_own_keys(live, keys, Path(folder))), _ModelHost(live)
        listener.bind(str(Path(folder, "socket")))
        listener.listen()
        listener.settimeout(_PAUSE)

        def serve() -> None:
            with suppress(OSError, EOFError):  # no call came, or the worker gave up on this one
                (connected := listener.accept()[0]).setblocking(True)
                with Connection(connected.detach()) as channel:
                    answer(channel, host)

        return spawned([matrix or "-m", *words], out, {HELD_FOLDER: folder, AFRESH: secrets.token_hex(8)}, serve)
