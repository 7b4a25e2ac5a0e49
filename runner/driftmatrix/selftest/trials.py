"""Draws healthy runs, and runs with a fault of a known cause."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import cycle, islice

from driftmatrix.checkpoint.dense import dense_spec
from driftmatrix.errors import InputError
from driftmatrix.plan.cell import Cell
from driftmatrix.prompts.requests import make_requests
from driftmatrix.selftest.faults import KINDS, Site
from driftmatrix.selftest.planted import Fault, PlantedRoute
from driftmatrix.session import Session
from driftmatrix.trace import Request


@dataclass(frozen=True)
class Trial:
    kind: str | None
    """The cause that was planted; None for a healthy run."""
    fault: Fault
    cell: Cell
    requests: list[Request]

    def route(self, session: Session) -> PlantedRoute:
        return PlantedRoute(self.cell, session, self.fault)


@dataclass(frozen=True)
class Design:
    trials: list[Trial]
    impossible: list[str]
    """Kinds of fault that this model cannot have."""


def design(cell: Cell, session: Session, healthy: int, faults: int, kinds: Sequence[str], seed: int) -> Design:
    """`cell.requests` prompts take turns. Every kind comes up equally often."""
    rng, weights = random.Random(seed), session.weights
    prompts, cell = shuffled_prompts(cell, session, rng), cell.but(activations=False)
    model = weights.reference(cell.precision, cell.reference_device)
    bos = getattr(model.config, "bos_token_id", None)
    traits = (bos if isinstance(bos, int) else 0, model.module, model.takes_positions)

    def site(turn: int) -> tuple[Request, Site]:
        request, other = prompts[turn % len(prompts)], prompts[(turn + 1) % len(prompts)]
        return request, Site(rng, weights.shape, len(request.ids), other.ids * len(request.ids), *traits)

    if faults and not weights.shape.plain:
        raise InputError(
            f"model={cell.model}: the faults are planted in K and V of one shape in every layer, and this model keeps "
            "something else. Use another model, plant=operators, or faults=0 to count false alarms alone."
        )
    possible = [kind for kind in kinds if not weights.shape.plain or KINDS[kind](site(0)[1])]
    if faults and not possible:
        raise InputError(f"kinds={list(kinds)}: model={cell.model} cannot have these faults. Choose others.")
    trials = []
    for turn, kind in enumerate(islice(cycle(possible), faults)):
        request, drawn = site(rng.randrange(len(prompts)) if turn else 0)
        fault = KINDS[kind](drawn)
        assert fault is not None
        # Whole or in pieces, but without pads: a planted mask stands in for the one that hides them.
        width = rng.choice([None, _width(rng, len(request.ids))]) if kind != "mask" else None
        trials.append(Trial(kind, fault, cell.but(width=width, padding="none", requests=1), [request]))
    trials += _healthy(cell, session, prompts, healthy, rng)
    return Design(trials, [kind for kind in kinds if kind not in possible])


def shuffled_prompts(cell: Cell, session: Session, rng: random.Random) -> list[Request]:
    prompts = make_requests(cell, session.tokenizer, session.weights.shape.vocab)
    if len(prompts) < 2 or min(len(request.ids) for request in prompts) < 16:
        raise InputError("selftest needs two prompts of 16 tokens or more. Raise input and requests.")
    rng.shuffle(prompts)
    return prompts


def has_dense_graph(session: Session) -> bool:
    try:
        dense_spec(session.weights.checkpoint)
    except InputError:
        return False
    return True


def _width(rng: random.Random, tokens: int) -> int:
    return rng.randint(max(2, tokens // 4), tokens - 1)


def _healthy(cell: Cell, session: Session, prompts: list[Request], count: int, rng: random.Random) -> Iterator[Trial]:
    variations = ["pieces", "padding", "batch", "eager attention", "an FP32 producer"]
    if has_dense_graph(session):
        variations += ["the graph", *(["OpenVINO"] if all(map(find_spec, ("openvino", "onnx", "onnxscript"))) else [])]
    drawn: list[Trial] = []
    for variation in cycle(variations):
        left = count - sum(len(trial.requests) for trial in drawn)
        if left <= 0:
            break
        needed = 2 if variation == "batch" else 1
        if needed > left:
            continue
        requests = rng.sample(prompts, needed)
        tokens = max(len(request.ids) for request in requests)
        shaped = replace(
            cell, width=_width(rng, tokens), padding=rng.choice(["left", "right", "none"]), requests=len(requests)
        )
        varied = {
            "pieces": shaped.but(padding="none"),
            "padding": shaped.but(width=tokens + rng.randint(1, 64), padding=rng.choice(["left", "right"])),
            "batch": shaped.but(batch=len(requests), concurrency=len(requests)),
            "eager attention": shaped.but(**{"prefill.attention": "eager"}),
            "an FP32 producer": shaped.but(**{"prefill.precision": "fp32"}),
            "the graph": shaped.but(prefill="graph"),
            "OpenVINO": shaped.but(prefill="openvino", width=64, padding="right", **{"prefill.device": "cpu"}),
        }[variation]
        drawn.append(Trial(None, Fault(f"healthy: {variation}"), varied, requests))
    return iter(sorted(drawn, key=lambda trial: trial.cell.prefill.name))  # each graph is built once


def in_fp32(trial: Trial) -> Trial:
    return replace(trial, cell=trial.cell.but(precision="fp32", **{"prefill.precision": "fp32"}))
