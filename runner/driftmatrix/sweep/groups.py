"""Orders cells so that a model loads once and reference work is shared, and divides them among jobs."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby

from driftmatrix.plan.cell import Cell


def group_cells(cells: Sequence[Cell], workers: int, loads: Mapping[Cell, Hashable]) -> list[list[Cell]]:
    """Groups that each share a model: one for each model, cut further only to give every worker something to do.

    `loads` has what each cell's route loads, if that is known.
    """
    met: dict[object, int] = {}

    def first_met(*key: object) -> int:
        return met.setdefault(key, len(met))

    def order(cell: Cell) -> tuple[int, ...]:
        model, precision = first_met(cell.weights), first_met(cell.precision, cell.device)
        producer = first_met(cell.prefill.name, cell.prefill.precision)
        loaded = first_met(loads.get(cell))
        return (
            model,
            loaded,
            precision,
            first_met(cell.prompt_source),
            producer,
            -cell.output,
        )  # long outputs hold short ones

    ordered = sorted(cells, key=order)
    share = sum(map(_cost, cells)) / workers
    models = (list(same) for _, same in groupby(ordered, lambda cell: cell.weights))
    return [part for same in models for part in _split(same, max(1, round(sum(map(_cost, same)) / share)))]


def _cost(cell: Cell) -> float:
    """A rough cost of the cell in decode steps, each of which costs about as much as ten tokens of prefill."""
    return cell.requests * (cell.repeats + 1) * (cell.output + max(cell.input or 128, cell.width or 0) / 10)


def _split(cells: list[Cell], count: int) -> list[list[Cell]]:
    parts: list[list[Cell]] = [[] for _ in range(count)]
    total, done = sum(map(_cost, cells)), 0.0
    for cell in cells:
        parts[int((done + _cost(cell) / 2) / total * count)].append(cell)
        done += _cost(cell)
    return [part for part in parts if part]
