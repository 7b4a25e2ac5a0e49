"""The built-in live route: a producer, a handover through host memory, and paged lanes."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from driftmatrix.kv.direct import DirectLane
from driftmatrix.kv.lanes import Lanes
from driftmatrix.kv.paged import PagedLanes
from driftmatrix.models.model import Model
from driftmatrix.plan.cell import Cell
from driftmatrix.routes.decoder import Decoder, Job
from driftmatrix.routes.producers import Producer, Workshop, make_producer
from driftmatrix.trace import Prefilled, Request, Trace


class Route(Protocol):
    def serve(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Trace]]:
        """Really runs every request, and yields traces as they finish."""


@dataclass(frozen=True)
class LiveRoute:
    """A probe reruns it with another cell through `varied`, which keeps whatever a subclass has changed."""

    cell: Cell
    workshop: Workshop

    def varied(self, cell: Cell) -> "LiveRoute":
        return replace(self, cell=cell)

    def producer(self) -> Producer:
        return make_producer(self.cell, self.workshop)

    def decoder_model(self) -> Model:
        return self.workshop.weights.live(self.cell.precision, self.cell.device)

    def lanes(self, context: int, model: Model) -> Lanes:
        cell, shape = self.cell, self.workshop.weights.shape
        return PagedLanes(shape, cell.concurrency, context, cell.block_size, model.dtype, model.device)

    def decoder(self, requests: Sequence[Request], direct: bool = False) -> Decoder:
        model = self.decoder_model()
        context = self.cell.context or max(len(request.ids) + request.output for request in requests)
        if direct:
            return Decoder(model, DirectLane(self.workshop.weights.shape, context, model.dtype, model.device))
        return Decoder(model, self.lanes(context, model))

    def prefill(self, requests: Sequence[Request]) -> Iterator[Prefilled]:
        producer = self.producer()
        for start in range(0, len(requests), self.cell.batch):
            started = time.perf_counter()
            results = producer.prefill([request.ids for request in requests[start : start + self.cell.batch]])
            seconds = time.perf_counter() - started
            yield from (replace(result, seconds=seconds) for result in results)

    def serve(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Trace]]:
        return self.decoder(requests).run(map(Job, requests, self.prefill(requests)))

    def resume(self, request: Request, prefilled: Prefilled) -> Trace:
        """One request alone, from any cache."""
        ((_, trace),) = self.decoder([request]).run([Job(request, prefilled)])
        return trace
