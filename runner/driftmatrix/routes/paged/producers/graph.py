"""Prefills with the dense graph in torch: as it is, or through a `torch.compile` back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from driftmatrix.checkpoint.dense import dense_spec
from driftmatrix.errors import InputError, RouteError, suggest
from driftmatrix.models.numerics import NUMERICS
from driftmatrix.plan.cell import Cell
from driftmatrix.routes.paged.graph.export import compiler_message
from driftmatrix.routes.paged.graph.feeding import GraphProducer, Run
from driftmatrix.routes.paged.graph.loading import load_graph
from driftmatrix.session import Session


def check(cell: Cell) -> None:
    if cell.prefill.backend and cell.prefill.backend not in (known := torch.compiler.list_backends(())):
        raise InputError(
            f"prefill.backend={cell.prefill.backend}: torch.compile has no such back end; an SDK registers its own "
            f"under the torch_dynamo_backends entry point. {suggest(cell.prefill.backend, known)}"
        )


def make(cell: Cell, session: Session) -> GraphProducer:
    spec, dtype = dense_spec(session.weights.checkpoint), NUMERICS[cell.prefill.precision].compute
    backend, device = cell.prefill.backend, cell.prefill.device

    def build() -> Run:
        graph = load_graph(spec, session.weights, dtype, cell.prefill.precision == "head_fp32").to(device)
        if not backend:
            return graph
        torch.compiler.reset()
        # With a whole graph demanded, too many shapes are an error and never a quiet fall back to eager.
        return torch.compile(graph, backend=backend, fullgraph=True)

    graph = session.built(("graph", cell.prefill.precision, device, backend, backend and cell), build)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        try:
            with torch.no_grad():
                return [output.cpu() for output in graph(*(tensor.to(device) for tensor in inputs))]
        except Exception as error:
            if not backend:
                raise
            raise RouteError(f"the {backend} back end failed: {compiler_message(error)}") from None

    return GraphProducer(spec, run, dtype, cell.width, cell.padding, cell.prefill.precision, None if backend else graph)
