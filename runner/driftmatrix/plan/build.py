"""Points become typed, checked cells."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from driftmatrix.checkpoint.locate import locate
from driftmatrix.errors import InputError
from driftmatrix.plan.cell import Cell, foreign_keys, hidden_keys, route_of
from driftmatrix.plan.checks import check_cell, check_values
from driftmatrix.plan.edges import at_edge, crossings, edges_within, room_in
from driftmatrix.plan.expand import MAX_CELLS, boundary_lengths, expand, too_many
from driftmatrix.plan.keys import GROUPS, RUN_KEYS, Settings, show
from driftmatrix.plan.matrix import Axes, Matrix, Point
from driftmatrix.plan.names import PRESETS, PROMPT_SETS, TEXT_SETS, TURN_TOKENS, TURNS
from driftmatrix.plan.recordings import recordings
from driftmatrix.plan.route_options import OPTION_PREFIX, ROUTE_KEYS, goes_to_live
from driftmatrix.plan.weights import Find, as_run_by, with_base
from driftmatrix.secret import sealed

Compose = Callable[[tuple[tuple[str, Any], ...]], Mapping[str, Any]]
"""Takes the choices of config groups, and returns a value for every key."""


@dataclass(frozen=True)
class Plan:
    name: str
    cells: tuple[Cell, ...]
    settings: Settings


def build_plan(matrix: Matrix, shell: Axes, compose: Compose, count_prompts: Callable[[str], int], files: Axes) -> Plan:
    """`files` has the axes that a command adds: one cell for each of its files, at every point."""
    for key in shell.keys() & RUN_KEYS.keys():
        if len(shell[key]) > 1:
            raise InputError(f"{key}={show(shell[key])}: it holds for the whole run. Give one value.")
    compose, count_prompts, find = cache(compose), cache(count_prompts), cache(locate)
    seal = lru_cache(None, typed=True)(sealed)
    cells: dict[Cell, None] = {}
    run: dict[str, Any] = {}
    lives: dict[Hashable, tuple[Point, list[Cell]]] = {}

    def added(values: Point) -> Cell:
        cell = Cell.of(values | {key: seal(key, values[key]) for key in sorted(filter(goes_to_live, values))})
        check_values(values)
        check_cell(cell, as_run_by(cell, find(cell.model, cell.model_revision)))
        cells[cell] = None
        if len(cells) > MAX_CELLS:
            raise too_many(f"over {MAX_CELLS:,}")
        return cell

    asks_for_traffic = False
    for point, excludable in _points(matrix, shell, files):
        defaults = compose(tuple((group, point[group]) for group in GROUPS if group in point))
        given = {**defaults, **{key: value for key, value in point.items() if key not in GROUPS}}
        is_default = "model" not in point and given["model"] == PRESETS["smollm2"]
        adapters = (given["adapter"], *shell.get("adapter", ()), *matrix.axes.get("adapter", ()))
        given = with_base(given, find, next(filter(None, adapters), None) if is_default else None)
        run = {key: given[key] for key in RUN_KEYS}
        for values in _resolved(given, count_prompts, find):
            if excludable and any(_matches(rule, point, values) for rule in matrix.exclude):
                continue
            _check_unused(values, shell, compose(()))
            cell = added(values)
            asks_for_traffic |= values["workload"] != "single"
            if run["edges"] and cell.applies("workload") and cell.prompts in TEXT_SETS and "input" not in shell:
                live = (cell.weights, cell.server, cell.engine, cell.value("precision"), cell.quant)
                lives.setdefault(live, (given, []))[1].append(cell)
    for given, planned in lives.values():
        for crossing in crossings(given, planned, find(planned[0].model, planned[0].model_revision)):
            for values in _resolved(crossing, count_prompts, find):
                added(values)
    if not cells:
        raise InputError(f"matrix {matrix.name}: exclude removes every cell. Narrow the rule, or add values.")
    if asks_for_traffic and all(cell.workload == "single" for cell in cells):
        raise InputError(
            f"matrix {matrix.name}: its workloads need a server or an engine. "
            "Add server=NAME server.url=URL, or engine=FILE.py:NAME."
        )
    return Plan(matrix.name, tuple(cells), Settings(**run))


def _points(matrix: Matrix, shell: Axes, files: Axes) -> Iterator[tuple[Point, bool]]:
    """As `expand`. A file of rollouts has a point for each side, unless the key `side` chooses one."""
    if not files.get("recorded"):
        yield from expand(matrix, shell | files)
        return
    found = recordings(files["file"])
    for point, excludable in expand(matrix, shell | files | {"file": list(found)}):
        chosen = [more for more in found[point["file"]] if point.get("side") in (None, more.get("side", "rollout"))]
        if not chosen:
            raise InputError(f"side={point['side']}: {point['file']} holds no logprobs of that side.")
        yield from ((point | more, excludable) for more in chosen)


def _resolved(given: Point, count_prompts: Callable[[str], int], find: Find) -> Iterator[Point]:
    """`given` with the defaults that follow other keys filled in; several, if it asks for boundaries."""
    values = dict(given)
    if values["precision"] in (None, "auto"):
        values["precision"] = "bf16" if route_of(values) == "paged" else "auto"
    for key, leader in (("prefill.device", "device"), ("prefill.precision", "precision")):
        values[key] = values[key] or values[leader]
    # Only a reference on live's own device can be bit-equal to it.
    if values["gate"] == "exact" or not Cell.of(values).may_take_a_gpu:
        values["reference.device"] = values["reference.device"] or values["device"]
    values["probes"], values["activations"] = values["probes"] or (), values["activations"] or False
    if values["prompts"].lower() in PROMPT_SETS:
        values["prompts"] = values["prompts"].lower()
    available = count_prompts(values["prompts"])
    values["requests"] = values["requests"] or min(available, max(3, values["batch"], values["concurrency"]))
    if values["input"] == "auto":
        values["input"] = 128 if values["prompts"] in TEXT_SETS else None
    for one in _at_boundaries(values, find) if values["input"] == "boundaries" else [values]:
        room = one["input"] and one["input"] + _after_prompt(one)
        fitting = room and -(-room // one["block_size"]) * one["block_size"]
        yield one | {"context": one["context"] or fitting}


def _after_prompt(values: Point) -> int:
    """How many tokens a lane must hold besides the prompt."""
    turns = (TURNS - 1) * (values["output"] + TURN_TOKENS) * (values["workload"] in ("turns", "branch"))
    return int(max(values["output"], len(values["probe.prefix"] or ()) + 1) + turns)


def _at_boundaries(values: Point, find: Find) -> Iterator[Point]:
    longest = values["context"] and max(1, values["context"] - values["output"])
    lengths = boundary_lengths(values["width"], values["block_size"], longest)
    points = {length: values | {"input": length} for length in lengths}
    checkpoint = find(values["model"], values["model.revision"])
    for edge in edges_within(checkpoint, values["edges"]):
        for length in range(max(1, edge.length - 1), edge.length + 2):
            if length <= lengths[-1]:
                points[length] = values | {"input": length}
            elif values["prompts"] in TEXT_SETS and length + _after_prompt(values) <= room_in(values, checkpoint):
                points[length] = at_edge(values, edge, length)
    return (points[length] for length in sorted(points))


def _matches(rule: Axes, point: Point, values: Point) -> bool:
    return all(values.get(key) in wanted or (key in point and point[key] in wanted) for key, wanted in rule.items())


def _check_unused(values: Point, shell: Axes, defaults: Mapping[str, Any]) -> None:
    """A matrix runs on any route, minus the axes that the route hides. Asking for one in the shell is a mistake."""
    route = route_of(values)
    for key, asked in shell.items():
        # A server's keys may be given without one, so that an axis of `server` can hold null.
        stands_for = "engine.python" if key.startswith(OPTION_PREFIX) else key
        foreign = stands_for in foreign_keys(route) and not key.startswith("server.")
        if (key in hidden_keys(route) and asked != [defaults[key]] and key != "context") or foreign:
            owners = " or ".join(
                keys.label for name, keys in ROUTE_KEYS.items() if stands_for not in foreign_keys(name)
            )
            mend = f"Remove it; it is for {owners}." if foreign else "Remove it."
            raise InputError(f"{key}={','.join(map(show, asked))} does not apply to {ROUTE_KEYS[route].label}. {mend}")
