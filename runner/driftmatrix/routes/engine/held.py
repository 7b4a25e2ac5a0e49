"""An engine or a model object in the process that called `driftmatrix.check`, seen from the worker."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Client
from typing import Any

import torch

from driftmatrix.errors import InputError, RouteError
from driftmatrix.paths import HELD, local
from driftmatrix.plan.names import Precision
from driftmatrix.records.types import Provenance
from driftmatrix.routes.engine import host
from driftmatrix.routes.engine.process import failure_in
from driftmatrix.routes.engine.route import EngineRoute, Hosted
from driftmatrix.routes.route import Route
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request
from driftmatrix.verdict import Basis


class _Caller:
    @cached_property
    def loaded(self) -> dict[str, Any]:
        return dict(self.call("its description", "loaded", timeout=60))

    def call(self, doing: str, method: str, *arguments: Any, timeout: float) -> Any:
        try:
            with Client(str(local(f"{HELD}socket"))) as channel:
                host.send(channel, [method, *arguments])
                if not channel.poll(timeout):
                    raise RouteError(f"The engine ran past engine.timeout={timeout:g} seconds in {doing}.")
                reply = host.receive(channel, torch.from_numpy)
        except (EOFError, OSError):
            raise RouteError(f"The process that holds the engine stopped answering in {doing}.") from None
        if "error" in reply:
            raise RouteError(failure_in(doing, reply))
        return reply["result"]


@dataclass(frozen=True)
class HeldRoute(EngineRoute):
    def check(self, here: bool) -> Hashable:
        if self.cell.engine.options or self.cell.temperature:
            key = "temperature" if self.cell.temperature else "engine.options"
            raise InputError(f"{key}: the object is loaded already, and is asked for greedy output. Remove the key.")
        return None

    def start(self, provenance: Provenance) -> None:
        provenance["devices"]["engine"] = self._held.get("device", "the caller's process")
        if "generate" not in self._methods:
            raise RouteError("The engine has no method generate(prompts, steps). Add one.")

    def notes(self) -> list[Statement]:
        kind = self._held.get("quantized")
        was_read = bool(self.session.weights.checkpoint.dequantized)
        return [*Route.notes(self), *[state("note.held_quantized", name=kind, was_read=was_read)] * bool(kind)]

    def own_precision(self, provenance: Provenance) -> tuple[Precision, Basis] | None:
        return (precision, "reported") if (precision := self._held.get("precision")) else None

    def _images(self, request: Request) -> Any:
        """A model object has no processor, so it is given what the model's own makes."""
        if not (request.pictures and self._held):
            return super()._images(request)
        sight = self.session.tokenizer.sights.of(request.ids, request.pictures)
        return {"inputs": sight.inputs, "placeholder": sight.placeholder}

    def _process(self) -> Hosted:
        return self.session.once("caller", _Caller)

    @property
    def _held(self) -> dict[str, Any]:
        """What is known of a model object. It is empty for an engine."""
        return dict(self._process().loaded["model"])

    @cached_property
    def _signature(self) -> dict[str, Any]:
        return {"named": []}
