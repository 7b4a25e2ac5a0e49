"""One point of the matrix, with every default worked out. Its fields declare the config's keys."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any, Literal

from driftmatrix.plan.declare import Key, declared, key
from driftmatrix.plan.first_keys import FIRST_KEYS
from driftmatrix.plan.kinds import DEVICE, FLAG, PRECISION, TEXT, choice, number, optional, several, whole
from driftmatrix.plan.names import PRECISIONS, PROBES, SIDES, WORKLOADS, Precision, Side
from driftmatrix.plan.quant_options import QuantOptions
from driftmatrix.plan.route_options import (
    OPTION_PREFIX,
    ROUTE_KEYS,
    EngineOptions,
    FileOptions,
    PrefillOptions,
    ServerOptions,
    TrustedOptions,
)


@dataclass(frozen=True)
class Cell:
    """One experiment. A key that the cell's route hides keeps the default that it has here."""

    model: str = key(
        TEXT,
        "",
        "a preset (`smollm2` is HuggingFaceTB/SmolLM2-135M-Instruct; `distilgpt2`), a Hugging Face id, a folder "
        "or a GGUF file",
        default="smollm2",
    )
    model_revision: str | None = key(
        optional(TEXT), None, "a branch or commit on the hub", means="the cached one, or main", dotted=True
    )
    model_remote_code: bool = key(
        FLAG,
        False,
        "run the checkpoint's [own modelling code](models.md#a-checkpoints-own-code) as the reference",
        in_matrices=False,
        dotted=True,
    )
    adapter: str | None = key(
        optional(TEXT),
        None,
        "a [LoRA adapter](models.md#adapters) on top of `model`: a folder that peft saved, or a Hugging Face id",
    )
    earlier: tuple[str, ...] = key(
        several(TEXT),
        (),
        "earlier checkpoints or adapters of the same training run, to [try stale weights](rollouts.md#causes) against",
    )
    width: int | None = key(
        optional(whole()),
        None,
        "the producer's static prefill width. A longer prompt goes in pieces; `null` is the prompt's own length",
        default=128,
    )
    padding: Literal["right", "left", "none"] = key(
        choice(("right", "left", "none")),
        "right",
        "how the last piece is filled: `right`, `left`, or `none` (it stays short)",
    )
    context: int | None = key(
        optional(whole()), None, "tokens that a lane holds; `input + output` must fit", means="the smallest that fits"
    )
    block_size: int = key(whole(), 16, "tokens in a block of the decoder's pool")
    batch: int = key(whole(most=4096), 1, "prompts in one prefill forward")
    concurrency: int = key(
        whole(most=4096), 1, "requests in flight: lanes that share decode steps, or parallel calls to a server"
    )
    precision: Precision = key(
        optional(PRECISION, "auto"),
        "bf16",
        "`bf16`, `fp16`, `fp32`, or `head_fp32` (BF16 with an FP32 output head). For a route that is not built in, "
        "what live claims",
        default="auto",
        means="[found from the evidence](verdict.md#the-precision); `bf16` for the built-in route, and for an engine "
        "that names the key",
    )
    device: str = key(DEVICE, "cpu", "a torch device")
    prompts: str = key(TEXT, "plain", "a bundled set or a file: see [prompts](prompts.md)")
    input: int | None = key(
        optional(whole(), "auto", "boundaries"),
        None,
        "prompt tokens; `null` is as written; `boundaries` makes an axis",
        default="auto",
        means="128 for the bundled plain-text sets; other prompts run as written",
    )
    edge: str | None = key(
        optional(TEXT),
        None,
        "[the model's edge](models.md#the-models-own-edges) that the cell was added to cross. It is no error if live "
        "has no room for such a cell",
    )
    output: int = key(whole(), 32, "tokens to generate")
    requests: int = key(
        optional(whole()), 1, "prompts in a cell", default=None, means="the largest of 3, batch and concurrency"
    )
    repeats: int = key(whole(most=10_000), 1, "times that live runs each request")
    eos: Literal["continue", "stop"] = key(
        choice(("continue", "stop")),
        "continue",
        "`continue` goes past an end token without masking it; `stop` ends there",
    )
    thinking: bool = key(FLAG, False, "passed to the chat template")
    temperature: float = key(
        number(0, 100), 0, "above 0, live [samples](traces.md#sampled-output) at this temperature; 0 is greedy"
    )
    top_k: int | None = key(optional(whole()), None, "it then samples among this many tokens")
    top_p: float = key(number(1e-6, 1), 1, "and among the fewest that have this much probability")
    workload: str = key(
        choice(WORKLOADS),
        "single",
        "[traffic](servers.md#cache-hits-and-conversations) for a server or an engine: also `repeat`, "
        "`prefix`, `turns`, `branch`, `cancel`, `long`",
    )
    workload_block: int = key(whole(2), 16, "tokens in a block of live's cache, for `workload=prefix`")
    workload_length: int = key(whole(8, 100_000), 48, "requests in `workload=long`")
    prefill: PrefillOptions = PrefillOptions()
    reference_device: str = key(
        optional(DEVICE),
        "cpu",
        "where the reference and the oracle run. `precision=fp32` needs FP64 there, which `mps` lacks",
        default=None,
        means="the cell's; for an engine, a server or a log, a GPU that nothing else uses, if one has room",
        dotted=True,
    )
    reference_width: int | None = key(
        optional(whole()), None, "prefill the reference in pieces, as a serving baseline may", dotted=True
    )
    reference_attention: str | None = key(
        optional(choice(("eager", "sdpa"))),
        None,
        "`eager` or `sdpa`: the reference's attention kernel, and so the floor's. The oracle keeps the model's",
        means="the model's",
        dotted=True,
    )
    reference_matmul: str | None = key(
        optional(choice(("native", "widened"))),
        None,
        "as `prefill.matmul`, for the reference and the floor. With both `widened`, a cell can still be `exact`",
        means="the bits of torch's own",
        dotted=True,
    )
    reference_stream: bool | Literal["auto"] = key(
        optional(FLAG, "auto"),
        "auto",
        "hold [one layer's weights at a time](models.md#models-larger-than-memory): `true`, `false`, or "
        "`auto` (if the model would not fit)",
        dotted=True,
    )
    reference: TrustedOptions = TrustedOptions()
    probes: tuple[str, ...] | Literal["auto"] = key(
        optional(several(choice(PROBES, more="probes")), "auto"),
        "auto",
        "a list, `[]`, or `auto`: see [probes](causes.md#probes)",
    )
    probe_widths: tuple[int, ...] = key(several(whole()), (), "piece sizes for `matched_prefill` to try", dotted=True)
    probe_prefix: tuple[int, ...] | None = key(
        optional(several(whole(0))), None, "output ids for `forced_prefix` to force", dotted=True
    )
    activations: bool | Literal["auto"] = key(
        optional(FLAG, "auto"),
        "auto",
        "when to ask live for one request's [activations](causes.md#modules), and judge its modules: "
        "`auto` (once for each configuration of live, and in every cell that does not pass), "
        "`true` (in every cell) or `false`",
    )
    activation_map: str | None = key(
        optional(TEXT), None, "a file that says which modules they are the outputs of", dotted=True
    )
    keep_kv: bool = key(FLAG, False, "save live's KV files in `kv/` under `out`")
    keep_traces: bool | Literal["only"] = key(
        optional(FLAG, "only"),
        False,
        "`true` saves live's [trace files](traces.md) in `traces/` under `out`; `only` saves them and judges nothing",
    )
    side: Side | None = key(
        optional(choice(SIDES)),
        None,
        "for [RL rollouts](rollouts.md), whose logprobs are judged: `rollout` or `trainer`",
        means="each that the file holds",
    )
    quant: QuantOptions = QuantOptions()
    server: ServerOptions = ServerOptions()
    kv: FileOptions = FileOptions()
    engine: EngineOptions = EngineOptions()
    file: str | None = None
    """The file that was given to `driftmatrix kv` or `driftmatrix traces`."""
    trainer_file: str | None = None
    """The file with the trainer's logprobs for the rollouts in `file`, where those have a file of their own."""
    recorded: bool = False
    """Whether `file` was given to `driftmatrix traces`."""
    finds_precision: bool = False
    """The key `precision` is `auto`. The field of that name then holds what live is being judged against."""
    finds_device: bool = False
    """The key `reference.device` is null. The field then holds the CPU, or the free GPU that was found."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Cell":
        """The inverse of `values`."""
        absent = {*hidden_keys(route := route_of(values)), *foreign_keys(route)}
        options = {k.removeprefix(OPTION_PREFIX): _frozen(v) for k, v in values.items() if k.startswith(OPTION_PREFIX)}
        engine = EngineOptions(options=tuple(sorted(options.items())) if values.get("engine") else ())
        plain = cls(engine=engine, **{name: values[name] for name in _CHOSEN if values.get(name)})
        return plain.but(**{name: value for name, value in values.items() if name in _PATHS and name not in absent})

    def but(self, **changes: Any) -> "Cell":
        """A copy with other values for these keys, named as in the config: `but(width=8, **{"kv.row": 1})`."""
        own: dict[str, Any] = {}
        if "precision" in changes:
            own["finds_precision"] = changes["precision"] in (None, "auto")
            changes["precision"] = "bf16" if own["finds_precision"] else changes["precision"]
        if "reference.device" in changes:
            own["finds_device"] = changes["reference.device"] is None
            changes["reference.device"] = changes["reference.device"] or "cpu"
        groups: dict[str, dict[str, Any]] = {}
        for name, value in changes.items():
            *group, last = (name,) if name in _CHOSEN else _PATHS[name]
            (groups.setdefault(group[0], {}) if group else own)[last] = _frozen(value)
        return replace(self, **own, **{name: replace(getattr(self, name), **inner) for name, inner in groups.items()})

    def value(self, name: str) -> Any:
        if name == "reference.device" and self.finds_device:
            return None
        return "auto" if name == "precision" and self.finds_precision else reduce(getattr, _PATHS[name], self)

    def values(self) -> dict[str, Any]:
        """Every axis under its config key, as records hold it. A hidden key is null; see also `FIRST_KEYS`."""
        hidden, foreign = self.hidden, foreign_keys(self.route)
        result: dict[str, Any] = {name: value for name in _CHOSEN if (value := getattr(self, name))}
        for name, spec in CELL_KEYS.items():
            value = None if name in hidden else self.value(name)
            is_set = name not in hidden and value != spec.default
            if name not in foreign and (name in FIRST_KEYS or is_set):
                result[name] = _thawed(value)
        return result | {OPTION_PREFIX + name: _thawed(value) for name, value in self.engine.options}

    @property
    def route(self) -> str:
        return route_of(
            {"file": self.file, "recorded": self.recorded, "server": self.server.name, "engine": self.engine.name}
        )

    @property
    def hidden(self) -> tuple[str, ...]:
        return hidden_keys(self.route)

    def applies(self, name: str) -> bool:
        """Whether the key means anything for this cell's route."""
        return name not in self.hidden and name not in foreign_keys(self.route)

    @property
    def floor_precision(self) -> Precision:
        """The coarsest precision declared anywhere on the route."""
        return min(self.precision, self.prefill.precision, key=PRECISIONS.index)

    @property
    def claim(self) -> str:
        """The value of `precision` with which to judge a recording of this cell."""
        return "auto" if self.finds_precision else self.floor_precision

    @property
    def weights(self) -> tuple[object, ...]:
        """Cells that agree in this have the same weights, and run them with the same code."""
        return self.model, self.model_revision, self.adapter, self.model_remote_code, bool(self.reference.server)

    @property
    def prompt_source(self) -> tuple[object, ...]:
        """Cells that agree in this run the same prompts, and so can share reference work."""
        return (self.file, self.kv.length, self.kv.row, self.kv.ids, self.prompts, self.input, self.thinking)

    @property
    def configuration(self) -> "Cell":
        """Cells that agree in this have the same live, and differ only in what they send it."""
        sent = ("prompts", "input", "edge", "output", "requests", "repeats", "context", "concurrency", "workload")
        same = {name: getattr(Cell, name) for name in (*sent, "probes")}
        return self.but(precision=self.value("precision"), **same)

    @property
    def may_take_a_gpu(self) -> bool:
        """Whether the reference looks for one by default. Where our own code decodes, it stays with the cell."""
        return self.route in ("engine", "server", "traces") and self.device == "cpu"

    def alone(self) -> "Cell":
        return replace(self, batch=1, concurrency=1)


_CHOSEN = ("file", "trainer_file", "recorded")
"""Values of a cell that the command sets, and no key."""
CELL_KEYS: dict[str, Key] = {name: spec for name, _, spec in declared(Cell)}
_PATHS = {name: path for name, path, _ in declared(Cell)}


def route_of(values: Mapping[str, Any]) -> str:
    """The name in `ROUTE_KEYS` of the route that these values choose."""
    marks = {"recorded": "traces", "file": "kv", "server": "server", "engine": "engine"}
    return next((route for name, route in marks.items() if values.get(name)), "paged")


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _thawed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _named(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(one for name in names for one in CELL_KEYS if one == name or one.startswith(name.rstrip(".") + "."))


@cache
def hidden_keys(route: str) -> tuple[str, ...]:
    return _named(ROUTE_KEYS[route].hides)


@cache
def foreign_keys(route: str) -> frozenset[str]:
    """The keys that belong to other routes."""
    owned = (name for keys in ROUTE_KEYS.values() for name in _named(keys.owns))
    return frozenset(owned) - frozenset(_named(ROUTE_KEYS[route].owns))


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]
