"""The cells that take live across the model's own edges, with one request each."""

from collections.abc import Iterator, Sequence
from typing import Literal

from driftmatrix.checkpoint.edges import Edge, affordable_length, edges_of
from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.checkpoint.stated import position_limit
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.matrix import Point

_LEAST_OUTPUT, _BEFORE = 24, 8
"""An edge is crossed in decoding after `_BEFORE` output tokens, which leaves enough for a verdict after it."""


def edges_within(checkpoint: Checkpoint, limit: int | Literal["auto"] | None) -> list[Edge]:
    """`limit` is the value of the key `edges`."""
    longest = limit if isinstance(limit, int) else affordable_length(checkpoint)
    return [edge for edge in edges_of(checkpoint) if edge.length <= longest]


def well_past(length: int) -> int:
    """A prompt's length at which a wrong edge at `length` has changed enough to be seen."""
    return length + max(16, length // 8)


def at_edge(values: Point, edge: Edge, length: int) -> Point:
    return values | {"input": length, "edge": edge.name, "requests": 1, "prompts": "plain"}


def room_in(values: Point, checkpoint: Checkpoint) -> float:
    """The most tokens that a request with these keys can hold."""
    return min(filter(None, [position_limit(checkpoint), values["context"]]), default=float("inf"))


def crossings(values: Point, planned: Sequence[Cell], checkpoint: Checkpoint) -> Iterator[Point]:
    """`values` with the keys that cross each edge in decoding, and in the prompt, unless a planned cell does that."""
    output, room = max(values["output"], _LEAST_OUTPUT), room_in(values, checkpoint)
    values = values | {"output": output, "workload": "single", "repeats": 1}
    sizes = [(cell.input, cell.input + cell.output) for cell in planned if cell.input]
    for edge in edges_within(checkpoint, values["edges"]):
        before, past = max(1, edge.length - _BEFORE), int(min(well_past(edge.length), room - output))
        if before + output <= room and not any(start <= edge.length < end - _BEFORE for start, end in sizes):
            yield at_edge(values, edge, before)
            sizes.append((before, before + output))
        if past > edge.length and not any(start >= past for start, _ in sizes):
            yield at_edge(values, edge, past)
            sizes.append((past, past + output))
