"""How long the reference's passes will take, and how much memory they need. It is said before a long run."""

import time
from collections.abc import Sequence
from functools import cache

import torch

from driftmatrix.models.continuation import READS
from driftmatrix.models.shortcut import lacks_arithmetic
from driftmatrix.plan.cell import Cell
from driftmatrix.reference.forcing import MOST_LOGITS
from driftmatrix.routes.abilities import HoldsRollouts, Recording
from driftmatrix.routes.route import Route
from driftmatrix.statement import Statement, state

_WORTH_SAYING = 120  # seconds
_IDLE = 600 * 2**20  # bytes: Python, torch and transformers
_READ = 500e6  # bytes a second, from a disk
_STEP = 16
"""A decoded token costs about as much as this many in a pass, since it reads every weight for one row."""


def estimate(routes: Sequence[Route]) -> Statement | None:
    """The time and memory that a run will need; None for a short run that is not streamed.

    Live's own time is known only on the built-in route.
    """
    seconds, memory, streamed = 0.0, 0, False
    for route in routes:
        cell, reference = route.cell, route.session.reference(route.cell)
        weights, (prompts, outputs, longest) = reference.weights, _tokens(route)
        size, large = weights.size, reference.for_tokens(prompts + outputs).large
        rows = (prompts + outputs) * _passes(cell) + _STEP * outputs * (cell.applies("prefill") or not large)
        rows += (2 * prompts + _STEP * outputs) * cell.repeats * cell.applies("prefill")
        seconds += rows * size.per_token / _speed(cell.reference_device)
        held = weights.bytes_whole(cell)
        if weights.streamed:
            reads = 1 + bool(weights.shape.states) + READS * (not weights.shape.plain)
            seconds += reads * sum(shard.stat().st_size for shard in weights.shards) / _READ
            held, streamed = held * size.largest_part // size.total, True
        logits = max(min(MOST_LOGITS, outputs * weights.shape.vocab), longest * weights.shape.vocab)
        memory = max(memory, _IDLE + held + 10 * logits)
    if seconds < _WORTH_SAYING and not streamed:
        return None
    return state("estimate", minutes=max(1, round(seconds / 60)), gib=memory / 2**30, streamed=streamed)


def _tokens(route: Route) -> tuple[int, int, int]:
    """The number of tokens in all of the cell's prompts, in all of its outputs, and in its longest output."""
    if recording := route.offers(Recording):
        if batch := route.offers(HoldsRollouts):  # whose requests cannot be made before its sampler is found
            sizes = [(len(one.prompt), len(one.output)) for one in batch.rollouts()]
        else:
            sizes = [(len(request.ids), request.output) for request, _ in recording.recorded()]
        outputs = [output for _, output in sizes]
        return sum(prompt for prompt, _ in sizes), sum(outputs), max(outputs, default=0)
    cell = route.cell
    count = 1 if cell.file else cell.workload_length if cell.workload == "long" else cell.requests
    return count * (cell.input or route.longest_prompt()[0]), count * cell.output, cell.output


def _passes(cell: Cell) -> float:
    """The oracle and the floor, in units of one FP32 pass."""
    return 3 if cell.precision == "fp32" or lacks_arithmetic(torch.device(cell.reference_device), torch.bfloat16) else 2


@cache
def _speed(device: str) -> float:
    """How many FP32 multiplications the device does in a second."""
    x, weight, times = torch.ones(256, 1024, device=device), torch.ones(1024, 1024, device=device), []
    for _ in range(3):
        started = time.perf_counter()
        float((x @ weight)[0, 0])
        times.append(time.perf_counter() - started)
    return x.numel() * len(weight) / min(times)
