"""The checks that need transformers, torch or a tokenizer, but no weights. They run before any cell does."""

import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial

from driftmatrix.checking.estimate import estimate
from driftmatrix.errors import InputError, RouteError
from driftmatrix.models.support import check_device, check_fp64, check_supported, device_memory
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.checks import check_length, source_of
from driftmatrix.plan.names import TORCH_PRODUCERS
from driftmatrix.plan.sizes import check_sizes
from driftmatrix.plan.weights import checkpoint_of
from driftmatrix.records.types import Record
from driftmatrix.routes import make_route
from driftmatrix.routes.route import Route
from driftmatrix.session import Session
from driftmatrix.wording import words


def preflight(cells: Sequence[Cell], here: bool, fetches: bool = True) -> dict[Cell, Hashable]:
    """Raises InputError. Returns what each cell loads.

    `here` is false where the cells will run on other machines. Without `fetches`, no weights are downloaded.
    """
    route_of = _routes()
    if here:
        used = dict.fromkeys(pair for cell in cells for pair in _torch_devices(cell))
        for key, name in used:
            check_device(key, name)
        for name in {cell.reference_device for cell in cells if cell.precision == "fp32"}:
            check_fp64("reference.device", name)
        check_sizes(cells, {name: size for _, name in used if (size := device_memory(name))})
    loads = {}
    for cell in sorted(cells, key=lambda cell: -(cell.input or 0)):
        route = route_of(cell)
        if cell.quant.source:
            route.session.once(("supported", cell.quant.source), partial(check_supported, source_of(cell)))
        if fetches and (cell.adapter or cell.earlier) and not cell.reference.server:
            route.session.once(("fits", cell.earlier), partial(_check_weights, cell, route.session))
        loads[cell] = route.check(here)
        tokens, name = route.longest_prompt()
        if cell.input is None:
            check_length(cell, route.session.weights.checkpoint, tokens, f"{name} ({tokens} tokens)")
        at_hand = fetches or not route.session.weights.checkpoint.on_hub
        if cell.reference_stream is True and at_hand and not route.session.weights.loader.can_stream:
            raise InputError(
                f"reference.stream=true: the files of model={cell.model} cannot be read one layer at a time. "
                "Remove the key, or give the model as safetensors."
            )
    with suppress(Exception):  # what is wrong with a cell's files is that cell's error
        if here and fetches and (said := estimate([route_of(cell) for cell in cells if not cell.reference.server])):
            print(words(said), file=sys.stderr, flush=True)
    return loads


def still_hold(records: Sequence[Record]) -> list[bool]:
    """For each record, whether its prompt file still reads as the same ids, and its route still answers the same.

    An earlier release may have read the same file otherwise. In doubt, a record does not hold.
    """
    route_of = _routes()

    def holds(record: Record) -> bool:
        try:
            route = route_of(Cell.of(record["cell"]))
            own, then = [list(one.ids) for one in route.requests()], [one["prompt_ids"] for one in record["requests"]]
            same = own == (then[: len(own)] if route.cell.workload == "single" else then)  # more evidence comes last
            return (
                same and not (route.unread_in_prompts() or route.cell.reference.server) and route.still_answers(record)
            )
        except (InputError, RouteError):
            return False

    return list(map(holds, records))


def _routes() -> Callable[[Cell], Route]:
    sessions: dict[Hashable, Session] = {}

    def route_of(cell: Cell) -> Route:
        if cell.weights not in sessions:
            check_supported(checkpoint := checkpoint_of(cell))
            sessions[cell.weights] = Session.of(checkpoint)
        return make_route(cell, sessions[cell.weights])

    return route_of


def _check_weights(cell: Cell, session: Session) -> None:
    """Each adapter must fit the model, and each earlier checkpoint must have the model's shape."""
    session.weights.check_adapter()
    for name, other in session.earlier(cell).items():
        other.check_adapter()
        if other.size != session.weights.size:
            raise InputError(f"earlier={name}: it has other weights than model={cell.model}. Give one of the same run.")


def _torch_devices(cell: Cell) -> list[tuple[str, str]]:
    """A route that is not ours gets `device` to make of what it will."""
    keys = ["device"] * cell.applies("prefill") + ["reference.device"]
    keys += ["prefill.device"] * (cell.applies("prefill") and cell.prefill.name in TORCH_PRODUCERS)
    return [(key, cell.value(key)) for key in keys if cell.value(key)]
