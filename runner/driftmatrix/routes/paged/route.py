"""The built-in live route: a producer, a handover through host memory, and paged lanes."""

import tempfile
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Self

import torch

from driftmatrix.errors import InputError
from driftmatrix.kv.cache import in_memory
from driftmatrix.kv.direct import DirectLane
from driftmatrix.kv.file import read_kv_file, write_kv_file
from driftmatrix.kv.lanes import Lanes
from driftmatrix.kv.paged import PagedLanes
from driftmatrix.models.model import Model
from driftmatrix.models.support import device_name
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.names import TORCH_PRODUCERS
from driftmatrix.records.provenance import this_machine
from driftmatrix.records.types import Provenance
from driftmatrix.routes.paged.decoder import Admission, Decoder
from driftmatrix.routes.paged.producers import Producer, check_producer, make_producer
from driftmatrix.routes.paged.producers.transformers import padding_for
from driftmatrix.routes.recorder import recording
from driftmatrix.routes.route import Route
from driftmatrix.trace import Exchanges, Prefilled, Request, Trace


@dataclass(frozen=True)
class PagedRoute(Route):
    decodes_with_reference = True

    def varied(self, cell: Cell) -> Self:
        """Whatever a subclass has changed stays."""
        return replace(self, cell=cell)

    @property
    def prefill_batch(self) -> int:
        return self.cell.batch

    @property
    def not_applied(self) -> tuple[str, ...]:
        cell = self.cell
        lanes = min(cell.requests, max(1, cell.output - 1))  # one joins each step
        rows = 1 if cell.prefill.name == "command" else cell.requests
        unreached = [key for key, most in (("concurrency", lanes), ("batch", rows)) if most < cell.value(key)]
        return tuple(dict.fromkeys([*unreached, *self._beyond_the_model()]))

    def _beyond_the_model(self) -> list[str]:
        cell, carrier = self.cell, self.session.weights.carrier
        ours, shape = cell.prefill.name == "transformers", carrier.shape
        beyond = {
            "width": ours and not carrier.takes_pieces,
            "padding": ours and (bool(shape.states) or padding_for(cell, self.session.weights) != cell.padding),
            "batch": bool(shape.states) and cell.batch > 1 and cell.input is None,
            "concurrency": self._lane_count < cell.concurrency,
            "context": not shape.attending,
            "block_size": not shape.attending,
        }
        return [key for key, out in beyond.items() if out]

    def check(self, here: bool) -> Hashable:
        cell = self.cell
        if here:
            self.session.once(cell.prefill, lambda: check_producer(cell))
        if cell.prefill.name == "transformers" and (unread := self.unread_in_prompts()):
            raise InputError(
                f"prompts={cell.prompts}: it holds recorded output ({', '.join(unread)}), which would not be judged: "
                "this run would compare transformers with itself. Remove those keys to use the prompts alone."
            )
        return None

    def start(self, provenance: Provenance) -> None:
        cell, prefill = self.cell, self.cell.prefill
        if prefill.name in ("onnxruntime", "openvino"):
            provenance["packages"] = this_machine(prefill.name)["packages"]
        producer = device_name(prefill.device) if prefill.name in TORCH_PRODUCERS else prefill.device
        provenance["devices"] |= {"producer": producer, "decoder": device_name(cell.device)}
        provenance["precision"] |= {"producer": self.producer().precision, "decoder": cell.precision}
        self.decoder_model()  # loaded here, so that no request's time includes it

    def producer(self) -> Producer:
        return make_producer(self.cell, self.session)

    def decoder_model(self) -> Model:
        return self.session.weights.claimed_by(self.cell).live(self.cell.precision, self.cell.device)

    @property
    def _lane_count(self) -> int:
        """The number of lanes.

        Shorter lanes are filled on the left, so a model that cannot mask those slots has only one.
        """
        cell, weights = self.cell, self.session.weights
        if cell.concurrency == 1 or not weights.carrier.shares_steps:
            return 1
        return cell.concurrency if weights.shape.states or weights.masks_left_pads(cell.reference_device) else 1

    def lanes(self, context: int, model: Model) -> Lanes:
        cell, shape = self.cell, self.session.weights.shape
        return PagedLanes(shape, self._lane_count, context, cell.block_size, model.dtype, model.device)

    def decoder(self, requests: Sequence[Request], direct: bool = False) -> Decoder:
        model = self.decoder_model()
        context = self.cell.context or max(len(request.ids) + request.output for request in requests)
        if direct:
            return Decoder(model, DirectLane(self.session.weights.shape, context, model.dtype, model.device))
        return Decoder(model, self.lanes(context, model))

    def prefill(self, requests: Sequence[Request]) -> Iterator[Prefilled]:
        producer = self.producer()
        for start in range(0, len(requests), self.cell.batch):
            started = time.perf_counter()
            results = producer.prefill([request.ids for request in requests[start : start + self.cell.batch]])
            seconds = time.perf_counter() - started
            yield from (replace(result, seconds=seconds) for result in results)

    def serve(self, requests: Sequence[Request]) -> Exchanges:
        return self.resume(requests, self.prefill(requests))

    def resume(self, requests: Sequence[Request], caches: Iterable[Prefilled]) -> Exchanges:
        return self.decoder(requests).run(map(Admission, requests, caches))

    def observed(self, request: Request) -> Trace:
        """A producer that is no torch module, or is compiled, shows nothing of the prefill."""
        producer, decoder = self.producer(), self.decoder([request])
        with recording(filter(None, [getattr(producer, "module", None), decoder.model.module])) as activations:
            ((_, trace),) = decoder.run([Admission(request, producer.prefill([request.ids])[0])])
        shown = activations(request.ids, trace.tokens or ())
        return replace(trace, activations={name: torch.from_numpy(array) for name, array in shown.items()})

    def after_cancelled(self, request: Request, prefilled: Prefilled) -> Trace:
        # A longer prompt, so that stale values also lie in the slots that this request has yet to write.
        extra = request.output // 2
        ids = tuple(islice(cycle(reversed(request.ids)), len(request.ids) + extra))
        earlier = Request("cancelled", ids, request.output - extra)
        (stale,) = self.prefill([earlier])
        both = [Admission(earlier, stale, cancel_after=max(1, earlier.output - 1)), Admission(request, prefilled)]
        return dict(self.decoder([request]).run(both))[request]

    def imported(self, request: Request, prefilled: Prefilled) -> tuple[Trace, Trace]:
        with tempfile.TemporaryDirectory(dir=self.session.out, prefix=".importers-") as folder:
            path = Path(folder, "kv.safetensors")
            write_kv_file(path, prefilled.kv, request.ids, prefilled.logits, self.cell.model)
            dump = read_kv_file(path, self.session.weights.shape, self.cell.model)
            admission = Admission(request, Prefilled(in_memory(dump.kv), dump.last_logits))
        direct, paged = (dict(self.decoder([request], direct=kind).run([admission]))[request] for kind in (True, False))
        return direct, paged
