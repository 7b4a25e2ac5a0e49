"""What the routes of recorded runs share. They cannot be run again, so their traces are all the evidence there is."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from driftmatrix.checkpoint.stated import position_limit
from driftmatrix.errors import RouteError
from driftmatrix.paths import local
from driftmatrix.picture import Picture
from driftmatrix.routes.answer import wrong
from driftmatrix.routes.answer_arrays import AnswerReader
from driftmatrix.routes.route import Route
from driftmatrix.sampler import sampler_of
from driftmatrix.statement import state
from driftmatrix.trace import Exchange, Exchanges, Request, Trace

_RANGES = {"temperature": (0, 100), "top_k": (-1, 2**31), "top_p": (1e-6, 1)}


@dataclass(frozen=True)
class RecordedRoute(Route):
    reruns = False

    @abstractmethod
    def recorded(self) -> Exchanges: ...

    @property
    def path(self) -> Path:
        return local(self.cell.file or "")

    @cached_property
    def reader(self) -> AnswerReader:
        return AnswerReader.of(self.cell, self.session)

    def longest_prompt(self) -> tuple[int, str]:
        return 0, str(self.cell.file)  # each request is held to the model's limit as it is read

    def serve(self, requests: Sequence[Request]) -> Exchanges:
        wanted = set(requests)
        return ((request, trace) for request, trace in self.recorded() if request in wanted)

    def request(
        self,
        name: str,
        prompt: tuple[int, ...],
        steps: int,
        stated: Mapping[str, Any],
        unmodelled: str | None = None,
        pictures: tuple[Picture, ...] = (),
    ) -> Request:
        """A sampling setting that is not `stated` is the cell's."""
        if not prompt:
            raise RouteError("its prompt has no tokens.")
        self.session.check_prompt(
            str(self.path) if name == self.path.name else f"{self.path}, {name}", prompt, pictures
        )
        limit = position_limit(self.session.weights.checkpoint)
        if limit and len(prompt) + steps - 1 > limit:
            raise RouteError(f"it has {len(prompt) + steps} tokens, and model={self.cell.model} has {limit} positions.")
        settings = {key: self.cell.value(key) if stated.get(key) is None else stated[key] for key in _RANGES}
        for key, (least, most) in _RANGES.items():
            value = settings[key]
            if value is not None and (type(value) not in (int, float) or not least <= value <= most):
                raise wrong(key, f"a number from {least:g} to {most:g}", value)
        sampler = sampler_of(settings["temperature"], int(settings["top_k"] or 0), settings["top_p"], unmodelled)
        return Request(name, prompt, steps, declared=sampler, pictures=pictures)

    def placed(self, request: Request, trace: Trace) -> Exchange:
        """The two as they are, unless the prompt has another number of placeholders than its pictures take.

        The reference cannot run such a prompt, so the request then keeps only its text.
        """
        processor = self.session.tokenizer.processor
        if not request.pictures:
            return request, trace
        wanted = self.session.once(
            ("placeholders", request.pictures), lambda: processor.prepare([one.rgb() for one in request.pictures])[1]
        )
        if (count := request.ids.count(processor.placeholder)) == wanted:
            return request, trace
        text = tuple(token for token in request.ids if token != processor.placeholder) or (0,)
        why = state("placeholders", seen=count, asked=wanted, pictures=len(request.pictures))
        return replace(request, ids=text, pictures=()), Trace(trace.tokens, misplaced=why)
