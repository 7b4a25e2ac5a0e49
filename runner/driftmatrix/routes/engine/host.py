"""Runs a user's engine: `python host.py CHANNEL SOURCE`, a file descriptor and `FILE.py:NAME` or `package.module:NAME`.

Any interpreter from Python 3.9 may run this, so it imports nothing but the standard library and NumPy. A message is
JSON, followed by the bytes of each array that the JSON describes; nothing is pickled.
"""

from __future__ import annotations

import sys

if __name__ == "__main__":
    sys.path[0] = ""  # the current folder, in place of this file's, whose other modules are not the engine's

import faulthandler
import importlib.util
import inspect
import json
import os
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np


def _loaded(name: str, path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_recorder = _loaded("_driftmatrix_recorder", Path(__file__).parents[1] / "recorder.py")


def send(channel: Connection, message: Any) -> None:
    arrays: list[Any] = []
    channel.send_bytes(json.dumps(_encoded(message, arrays)).encode())
    for array in arrays:
        channel.send_bytes(array.tobytes())


def receive(channel: Connection, make: Callable[[Any], Any] = lambda array: array) -> Any:
    """`make` turns each NumPy array into what the receiver works with."""

    def decoded(node: Any) -> Any:
        if isinstance(node, list):
            return [decoded(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "items" in node:
            return {key: decoded(value) for key, value in node["items"]}
        return make(np.frombuffer(bytearray(channel.recv_bytes()), node["dtype"]).reshape(node["shape"]))

    return decoded(json.loads(channel.recv_bytes()))


def _encoded(node: Any, arrays: list[Any]) -> Any:
    if node is None or type(node) in (bool, int, float, str):
        return node
    if isinstance(node, Mapping):
        keys = (key if isinstance(key, str) else _scalar(key) for key in node)
        return {"items": [[key, _encoded(value, arrays)] for key, value in zip(keys, node.values())]}  # noqa: B905
    if hasattr(node, "shape") and hasattr(node, "dtype"):
        if not len(node.shape):
            return _scalar(node)
        array = _recorder.as_numpy(node)
    elif isinstance(node, list) and len(node) > 8 and all(type(item) is float for item in node):
        array = np.array(node)  # far faster than JSON for a row of logits
    elif isinstance(node, Iterable) and not isinstance(node, (str, bytes)):
        return [_encoded(item, arrays) for item in node]
    else:
        return _scalar(node)
    arrays.append(array)
    return {"dtype": array.dtype.str, "shape": array.shape}


def _scalar(node: Any) -> Any:
    value = node.item() if hasattr(node, "item") else node
    return value if isinstance(value, (bool, int, float, str)) else f"<{type(node).__name__}>"


class Host:
    """Serves the messages from driftmatrix, each of which names one of its methods."""

    def __init__(self, source: str, engine: Any = None) -> None:
        """`engine` is one that is loaded already."""
        self._source, self._engine = source, engine
        self._class: Any = None

    def describe(self) -> dict[str, Any]:
        """Imports the engine. A `missing` entry says what of the source does not exist."""
        where, _, name = self._source.rpartition(":")
        try:
            module = _imported(where)
        except ModuleNotFoundError as error:
            if not f"{where}.".startswith(f"{error.name}."):
                raise
            return {"missing": f"{sys.executable} has no module {where}"}
        self._class = getattr(module, name, None)
        if not callable(self._class):
            classes = [key for key, value in vars(module).items() if hasattr(value, "generate")]
            return {"missing": f"{where} has no class {name}" + (f", but has {classes[0]}" if classes else "")}
        parameters = inspect.signature(self._class).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        return {
            "named": [one.name for one in named],
            "required": [one.name for one in named if one.default is one.empty],
            "takes_any": any(one.kind == one.VAR_KEYWORD for one in parameters),
        }

    def load(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self._engine = self._class(**arguments)
        return self.loaded()

    def loaded(self) -> dict[str, Any]:
        methods = [name for name in ("generate", "prefill", "resume") if callable(getattr(self._engine, name, None))]
        observable = "generate" in methods and (self._names("activations") or _recorder.models_in(self._engine))
        methods += ["observe"] * bool(observable) + ["images"] * ("generate" in methods and self._names("images"))
        return {"methods": methods, "python": sys.version.split()[0]}

    def call(self, method: str, *arguments: Any) -> Any:
        """`generate` and `observe` get each prompt's pictures last."""
        if method not in ("generate", "observe"):
            return getattr(self._engine, method)(*arguments)
        prompts, steps, images = arguments
        more = {"images": images} if self._names("images") else {}
        if self._names("activations"):
            return self._engine.generate(prompts, steps, activations=method == "observe", **more)
        return (
            self._observe(prompts, steps, more)
            if method == "observe"
            else self._engine.generate(prompts, steps, **more)
        )

    def _names(self, argument: str) -> bool:
        try:
            return argument in inspect.signature(self._engine.generate).parameters
        except ValueError:  # a compiled function may have no signature
            return False

    def _observe(self, prompts: list[list[int]], steps: int, more: dict[str, Any]) -> Any:
        """`generate` on one prompt, with the activations of the engine's modules."""
        with _recorder.recording(_recorder.models_in(self._engine)) as activations:
            (answer,) = self._engine.generate(prompts, steps, **more)
        outputs = [int(token) for token in answer["output_ids"]]
        return [{**answer, "activations": activations(prompts[0], outputs)}]


def _imported(where: str) -> Any:
    if not where.endswith(".py"):
        return importlib.import_module(where)
    path = Path(where).resolve()
    sys.path.insert(0, str(path.parent))
    return _loaded(f"_engine_{path.stem}" if path.stem in sys.modules else path.stem, path)


def answer(channel: Connection, host: Host) -> None:
    """Serves one message. Raises EOFError if the other side has gone."""
    method, *arguments = receive(channel)
    try:
        send(channel, {"result": getattr(host, method)(*arguments)})
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        lines = traceback.format_list([frame for frame in frames if not frame.filename.startswith("<frozen")])
        said = "".join(traceback.format_exception_only(type(error), error)).strip()
        send(channel, {"error": said, "traceback": "".join(lines)})


def main(descriptor: int, source: str) -> None:
    faulthandler.enable()  # so that a crash in native code says where it was
    os.set_inheritable(descriptor, False)
    sys.argv[1:] = []
    channel, host = Connection(descriptor), Host(source)
    with suppress(EOFError):
        while True:
            answer(channel, host)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
