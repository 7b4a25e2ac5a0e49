"""Checks of a whole cell: keys against each other, and against the model's config.json."""

from driftmatrix.checkpoint.dense import dense_spec
from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.checkpoint.shape import kv_shape, position_limit
from driftmatrix.errors import InputError
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.names import GRAPH_PRODUCERS


def check_cell(cell: Cell, checkpoint: Checkpoint) -> None:
    check_length(cell, checkpoint, cell.input or 1, f"input={cell.input}" if cell.input else "a prompt of one token")
    if cell.server and not cell.server_url:
        raise InputError(f"server={cell.server} needs an address. Add server.url=http://host:port.")
    if cell.server_url and not cell.server:
        raise InputError("server.url is given but no dialect. Add server=llamacpp, vllm, sglang, furiosa or openai.")
    if cell.server and cell.file:
        raise InputError(f"server={cell.server}: `kv` audits files, not a server. Remove one of the two.")
    if cell.prefill in GRAPH_PRODUCERS:
        dense_spec(checkpoint)
    if cell.prefill == "command" and not cell.prefill_command:
        raise InputError("prefill=command needs a program. Add 'prefill.command=[python,my_prefill.py]' in the shell.")
    for key, value, producer in (
        ("prefill.command", cell.prefill_command, "command"),
        ("prefill.backend", cell.prefill_backend, "graph"),
        ("prefill.attention", cell.prefill_attention, "transformers"),
        ("prefill.matmul", cell.prefill_matmul, "transformers"),
    ):
        if value and cell.prefill != producer:
            raise InputError(f"{key} has no effect with prefill={cell.prefill}. Add prefill={producer}, or remove it.")
    if cell.probe_prefix and max(cell.probe_prefix) >= (vocab := kv_shape(checkpoint).vocab):
        raise InputError(f"probe.prefix holds {max(cell.probe_prefix)}, but ids end at {vocab - 1}. Correct it.")


def check_length(cell: Cell, checkpoint: Checkpoint, tokens: int, prompt: str) -> None:
    """`prompt` says where the `tokens` come from."""
    total = tokens + max(cell.output, len(cell.probe_prefix or ()) + 1)
    needs = f"{prompt} and output={cell.output} need {total} tokens"
    limit = position_limit(checkpoint)
    if limit and total > limit:
        raise InputError(f"{needs}, over the limit of {limit} positions of model={cell.model}. Lower input or output.")
    if cell.context and total > cell.context:
        raise InputError(f"{needs}, over context={cell.context}. Raise context to {total}, or lower input or output.")
