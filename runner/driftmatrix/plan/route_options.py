"""The keys that belong to one route each, and which of a cell's other keys that route can honour."""

from dataclasses import dataclass
from typing import Any

from driftmatrix.paths import HELD
from driftmatrix.plan import names
from driftmatrix.plan.declare import key
from driftmatrix.plan.kinds import (
    DEVICE,
    FLAG,
    FLOAT_SPELLINGS,
    PRECISION,
    SECONDS,
    TEXT,
    URL,
    choice,
    either,
    optional,
    pattern,
    several,
    whole,
)
from driftmatrix.plan.names import Precision

_DIALECT = choice(names.SERVERS, {"llama.cpp": "llamacpp", "furiosa_llm": "furiosa", "vllm_rbln": "vllm"}, "dialects")
_VARIABLE = pattern(r"[A-Z_][A-Z0-9_]*", "give the NAME of an environment variable, in capitals, not its value.")
_BACKEND = pattern(r"[\w-]+", "give the name of a torch.compile back end, such as inductor.")


@dataclass(frozen=True)
class PrefillOptions:
    """The built-in route's producer."""

    name: str = key(
        choice(names.PRODUCERS),
        "transformers",
        "the producer: also `graph`, `onnxruntime`, `openvino`, `command`. See [bring-up](bringup.md)",
    )
    device: str = key(optional(DEVICE), "cpu", "the producer's own device", default=None, means="the cell's")
    precision: Precision = key(optional(PRECISION), "fp32", "its own precision", default=None, means="the cell's")
    attention: str | None = key(
        optional(choice(("eager", "sdpa"))), None, "`eager` or `sdpa`, for `prefill=transformers`", means="the model's"
    )
    matmul: str | None = key(
        optional(choice(("native", "widened"))),
        None,
        "how that producer runs 16-bit linear layers on a CPU without 16-bit arithmetic. `native` is torch's kernel "
        "with no [shortcut](bringup.md#the-16-bit-shortcut); `widened` is the FP32 kernel, rounded, "
        "which changes bits",
        means="the bits of torch's own",
    )
    backend: str | None = key(optional(_BACKEND), None, "a `torch.compile` back end, for `prefill=graph`")
    command: tuple[str, ...] | None = key(
        optional(several(TEXT)), None, "the program and its arguments, for `prefill=command`", in_matrices=False
    )
    timeout: float = key(SECONDS, 600, "seconds for one call of that program")


@dataclass(frozen=True)
class ServerOptions:
    name: str | None = key(
        optional(_DIALECT),
        None,
        "the dialect: `llamacpp`, `vllm`, `sglang`, `furiosa`, `ollama`, `openai`, or a plug-in's",
    )
    url: str | None = key(
        optional(URL),
        None,
        "the server's address, with or without `/v1`. A URL with credentials or a query is refused",
        secret=True,
    )
    compare_url: str | None = key(
        optional(URL),
        None,
        "a second server of the same dialect, such as the unsplit one. It gets the same requests and a `compare` row, "
        "judged against the same oracle",
        secret=True,
    )
    model: str | None = key(
        optional(TEXT),
        None,
        "the model's name on the server. `sglang` needs none, and `llamacpp` sends it only if set",
        means="the only one that it lists",
    )
    api_key_env: str | None = key(
        optional(_VARIABLE),
        None,
        "the name of an environment variable that holds a bearer key",
        in_matrices=False,
        secret=True,
    )
    timeout: float = key(SECONDS, 300, "seconds for one request, with all its calls, retries and pauses")
    retries: int = key(whole(0, 20), 3, "retries of a call after a connection error, 429 or 503")
    logprobs: int = key(whole(0, 1000), 20, "top logprobs a token; 0 asks for none")
    allow_cached: bool = key(
        FLAG,
        False,
        "a cache hit is part of the route under test, as when a decode server gets its KV from a prefill server",
    )


@dataclass(frozen=True)
class TrustedOptions:
    """A server that stands in for transformers as the reference."""

    server: str | None = key(
        optional(_DIALECT), None, "the dialect of a [trusted server](servers.md#a-trusted-server-as-the-reference)"
    )
    url: str | None = key(optional(URL), None, "its address", secret=True)
    model: str | None = key(optional(TEXT), None, "the model's name on it", means="the only one that it lists")
    api_key_env: str | None = key(
        optional(_VARIABLE), None, "the variable that holds its bearer key", in_matrices=False, secret=True
    )


@dataclass(frozen=True)
class FileOptions:
    """How to read a dump."""

    layout: str | None = key(optional(TEXT), None, "one of the layouts below, for a dump that does not state its own")
    rope: str | None = key(
        optional(choice(("halves", "adjacent"))),
        None,
        "`adjacent`: RoPE paired dimensions (0, 1), (2, 3), ..., and K is reordered into halves. `halves`: K is in "
        "transformers' order, and is left as it is",
    )
    length: int | None = key(optional(whole()), None, "how many leading tokens are valid")
    ids: str | None = key(optional(TEXT), None, "a file of token ids")
    blocks: tuple[int, ...] | str | None = key(
        optional(either(several(whole(0)), TEXT)),
        None,
        "with `kv.layout`: the block table, or for `flat` each token's slot, as a list or a file",
    )
    row: int | None = key(
        optional(whole(0)), None, "with `kv.layout`: which request of a batch, from 0; needed if there are several"
    )
    dtype: str | None = key(
        optional(choice(("bf16", "fp16"), FLOAT_SPELLINGS)),
        None,
        "with `kv.layout`: `bf16` or `fp16`, for values stored as raw uint16, int16 or 2-byte void, "
        "as numpy stores BF16",
    )
    model: str | None = key(optional(TEXT), None, "the model name to accept in the file")


OPTION_PREFIX = "engine.options."


def goes_to_live(key: str) -> bool:
    """Whether the key's value is text that only live reads, and so may hold a secret."""
    return key.startswith(OPTION_PREFIX) or key in (
        "prefill.command",
        "server.url",
        "server.compare_url",
        "server.model",
        "reference.url",
        "reference.model",
    )


@dataclass(frozen=True)
class EngineOptions:
    name: str | None = key(
        optional(TEXT),
        None,
        "live is this class: `FILE.py:NAME`, `package.module:NAME`, or the name of a plug-in's route",
        in_matrices=False,
    )
    python: str | None = key(
        optional(TEXT),
        None,
        "the interpreter that runs it, which needs only NumPy besides the engine's own packages",
        means="driftmatrix's own",
        in_matrices=False,
    )
    timeout: float = key(SECONDS, 1800, "seconds for loading it, and for each call")
    options: tuple[tuple[str, Any], ...] = ()
    """The keys `engine.options.NAME`, by NAME."""

    @property
    def is_held(self) -> bool:
        """Live is an object in the process that called `driftmatrix.check`."""
        return bool(self.name and self.name.startswith(HELD))


@dataclass(frozen=True)
class RouteKeys:
    """Which keys apply to one route. A name here stands for its group too: `prefill` for `prefill.device`."""

    label: str
    """What a message calls the route."""
    hides: tuple[str, ...] = ()
    """Keys that mean nothing for it. A cell's values have them as null, and the audit as n/a."""
    owns: tuple[str, ...] = ()
    """Keys that only the routes that own them have at all."""
    command: str = "-m"
    """The word after `driftmatrix` in the command that runs one of the route's cells."""
    changes_unseen: bool = False
    """The route can change without any file here changing, so a resumed run has to ask it again."""


_SHAPING = ("width", "padding", "batch", "context", "block_size", "keep_kv", "prefill")
_SERVING = ("concurrency", "prompts", "input", "requests", "repeats", "thinking")
_WORKLOAD = ("workload", "workload_block", "workload_length")
_SAMPLING = ("temperature", "top_k", "top_p")

ROUTE_KEYS = {
    "paged": RouteKeys("the built-in route", owns=("edge",)),
    "server": RouteKeys("a server", _SHAPING, ("server.", "edge", *_WORKLOAD, *_SAMPLING), changes_unseen=True),
    "engine": RouteKeys("an engine", ("prefill",), ("engine.", "edge", *_WORKLOAD, *_SAMPLING)),
    "kv": RouteKeys("a KV file", (*_SHAPING, *_SERVING, "keep_traces"), ("kv.",), "kv"),
    "traces": RouteKeys(
        "a recorded run",
        (*_SHAPING, *_SERVING, "keep_traces", "output", "eos"),
        ("kv.model", "side", *_SAMPLING),
        "traces",
    ),
}
