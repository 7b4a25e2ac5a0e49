"""Prefills with the dense graph in torch: as it is, or through a `torch.compile` back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from driftmatrix.checkpoint.dense import dense_spec
from driftmatrix.errors import InputError, RouteError, suggest
from driftmatrix.models.model import DTYPES
from driftmatrix.plan.cell import Cell
from driftmatrix.routes.graph.export import compiler_message
from driftmatrix.routes.graph.feeding import GraphProducer, Run
from driftmatrix.routes.graph.loading import load_graph
from driftmatrix.routes.producers import Workshop


def check(cell: Cell) -> None:
    if cell.prefill_backend and cell.prefill_backend not in (known := torch.compiler.list_backends(())):
        raise InputError(
            f"prefill.backend={cell.prefill_backend}: torch.compile has no such back end; an SDK registers its own "
            f"under the torch_dynamo_backends entry point. {suggest(cell.prefill_backend, known)}"
        )


def make(cell: Cell, workshop: Workshop) -> GraphProducer:
    spec, dtype = dense_spec(workshop.weights.checkpoint), DTYPES[cell.prefill_precision]
    backend, device = cell.prefill_backend, cell.prefill_device

    def build() -> Run:
        graph = load_graph(spec, workshop.weights.shards, dtype, cell.prefill_precision == "head_fp32").to(device)
        if not backend:
            return graph
        torch.compiler.reset()
        # With a whole graph demanded, too many shapes are an error and never a quiet fall back to eager.
        return torch.compile(graph, backend=backend, fullgraph=True)

    graph = workshop.built(("graph", cell.prefill_precision, device, backend, backend and cell), build)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        try:
            with torch.no_grad():
                return [output.cpu() for output in graph(*(tensor.to(device) for tensor in inputs))]
        except Exception as error:
            if not backend:
                raise
            raise RouteError(f"the {backend} back end failed: {compiler_message(error)}") from None

    return GraphProducer(spec, run, dtype, cell.width, cell.padding, cell.prefill_precision)
