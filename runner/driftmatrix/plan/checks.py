"""Checks of a whole cell: keys against each other, and against the model's config.json."""

from collections.abc import Mapping
from typing import Any

from driftmatrix.checkpoint.adapter import locate_adapter
from driftmatrix.checkpoint.dense import dense_spec
from driftmatrix.checkpoint.locate import Checkpoint, locate
from driftmatrix.checkpoint.scheme import scheme_of
from driftmatrix.checkpoint.stated import position_limit, stated_vocab
from driftmatrix.errors import InputError
from driftmatrix.paths import HELD, local
from driftmatrix.plan.activation_map import read_activation_map
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.names import GRAPH_PRODUCERS, PRESETS, TURN_TOKENS, TURNS
from driftmatrix.plan.weights import earlier_of, with_code_of


def check_values(values: Mapping[str, Any]) -> None:
    """The keys that choose the route must choose one, and all of it."""
    if values["server"] and not values["server.url"]:
        raise InputError(f"server={values['server']} needs an address. Add server.url=http://host:port.")
    if values["server.url"] and not values["server"]:
        raise InputError(
            "server.url is given but no dialect. Add server=llamacpp, vllm, sglang, furiosa, ollama or openai."
        )
    if bool(values["reference.server"]) != bool(values["reference.url"]):
        raise InputError("a trusted server needs both keys. Give reference.server=NAME reference.url=http://host:port.")
    if len(chosen := [f"{key}={values[key]}" for key in ("server", "engine", "file") if values.get(key)]) > 1:
        raise InputError(f"{' and '.join(chosen)} each say what live is. Remove one of them.")


def check_cell(cell: Cell, checkpoint: Checkpoint) -> None:
    if not cell.temperature and (cell.top_k or cell.top_p < 1):
        raise InputError("top_k and top_p have no effect on greedy output. Add temperature=, or remove them.")
    check_length(cell, checkpoint, cell.input or 1, f"input={cell.input}" if cell.input else "a prompt of one token")
    if cell.prefill.name in GRAPH_PRODUCERS:
        dense_spec(checkpoint)
    if cell.prefill.name == "command" and not cell.prefill.command:
        raise InputError("prefill=command needs a program. Add 'prefill.command=[python,my_prefill.py]' in the shell.")
    for key, value, producer in (
        ("prefill.command", cell.prefill.command, "command"),
        ("prefill.backend", cell.prefill.backend, "graph"),
        ("prefill.attention", cell.prefill.attention, "transformers"),
        ("prefill.matmul", cell.prefill.matmul, "transformers"),
    ):
        if value and cell.prefill.name != producer:
            raise InputError(
                f"{key} has no effect with prefill={cell.prefill.name}. Add prefill={producer}, or remove it."
            )
    if cell.reference.server:
        _check_trusted(cell, checkpoint)
    if cell.engine.is_held and not local(f"{HELD}socket").exists():
        raise InputError(
            f"engine={cell.engine.name} was an object in a Python process. Call driftmatrix.check on it again."
        )
    scheme_of(checkpoint)
    if cell.adapter:
        locate_adapter(cell.adapter)
    earlier_of(cell, checkpoint)
    if cell.quant.source:
        source_of(cell)
    if cell.activation_map:
        read_activation_map(cell.activation_map, 1)
    if cell.probe_prefix and (vocab := stated_vocab(checkpoint)) and max(cell.probe_prefix) >= vocab:
        raise InputError(f"probe.prefix holds {max(cell.probe_prefix)}, but ids end at {vocab - 1}. Correct it.")


def _check_trusted(cell: Cell, checkpoint: Checkpoint) -> None:
    if cell.route in ("paged", "kv"):
        raise InputError(
            "reference.server judges a server, an engine or a log. Add server=NAME server.url=URL, or engine=FILE:NAME."
        )
    if (cell.reference.url, cell.reference.model) == (cell.server.url, cell.server.model):
        raise InputError("reference.url is server.url, so the server would be held against itself. Give another one.")
    needing_weights: dict[str, object] = {"quant.source": cell.quant.source, "earlier": cell.earlier, "side": cell.side}
    needing_weights |= {"workload": cell.workload != "single", "keep_traces": cell.keep_traces}
    if key := next((key for key, value in needing_weights.items() if value), None):
        what = "a batch of rollouts" if key == "side" else key
        raise InputError(f"{what} needs transformers as the reference. Leave it out, or remove reference.server.")
    if not stated_vocab(checkpoint):
        raise InputError(f"model={cell.model}: with reference.server, its config.json must state vocab_size.")


def source_of(cell: Cell) -> Checkpoint:
    try:
        return with_code_of(cell, locate(PRESETS.get(name := str(cell.quant.source), name)))
    except InputError as error:
        raise InputError(str(error).replace("model=", "quant.source=", 1)) from None


def check_length(cell: Cell, checkpoint: Checkpoint, tokens: int, prompt: str) -> None:
    """`prompt` says where the `tokens` come from."""
    total = tokens + max(cell.output, len(cell.probe_prefix or ()) + 1)
    needs = f"{prompt} and output={cell.output} need"
    if cell.workload in ("turns", "branch"):
        total, needs = total + (TURNS - 1) * (cell.output + TURN_TOKENS), f"with workload={cell.workload}, {needs}"
    needs += f" {total} tokens"
    limit = position_limit(checkpoint)
    if limit and total > limit:
        raise InputError(f"{needs}, over the limit of {limit} positions of model={cell.model}. Lower input or output.")
    if cell.context and total > cell.context:
        raise InputError(f"{needs}, over context={cell.context}. Raise context to {total}, or lower input or output.")
