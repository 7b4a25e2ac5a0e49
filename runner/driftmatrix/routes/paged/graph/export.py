"""The dense graph as an FP32 ONNX file, made once for each model, batch and width, and run by another runtime."""

import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from driftmatrix.checkpoint.dense import dense_spec
from driftmatrix.errors import InputError, RouteError, describe
from driftmatrix.extras import install_hint
from driftmatrix.plan.cell import Cell, digest
from driftmatrix.routes.paged.graph.feeding import INPUTS, OUTPUTS, GraphProducer, Run, empty_past
from driftmatrix.routes.paged.graph.loading import load_graph
from driftmatrix.session import Session

Compile = Callable[[Path], tuple[Run, str]]
"""An ONNX file to a way to run it, and the precision that the runtime says it will use."""


def check_extra(name: str) -> None:
    if missing := [module for module in (name, "onnx", "onnxscript") if not find_spec(module)]:
        raise InputError(f"prefill={name} needs {', '.join(missing)}. {install_hint(name)}")


def compiler_message(error: BaseException) -> str:
    """Exporters and compilers wrap the error that says what went wrong in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return describe(error).strip()[:2000]


def exported(session: Session, batch: int, width: int) -> Path:
    weights = session.weights
    adapter = [weights.adapter.name, weights.adapter.revision] if weights.adapter else []
    name = digest([weights.checkpoint.name, weights.checkpoint.revision, *adapter, torch.__version__])
    folder = session.out / "onnx" / f"{name}-{batch}x{width}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            scratch = Path(tempfile.mkdtemp(dir=folder.parent))
            try:
                _export(session, batch, width, scratch / "graph.onnx")
                scratch.rename(folder)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return folder / "graph.onnx"


def _export(session: Session, batch: int, width: int, path: Path) -> None:
    spec = dense_spec(session.weights.checkpoint)
    graph = load_graph(spec, session.weights, torch.float32)
    ids = torch.zeros(batch, width, dtype=torch.long)
    example = (ids, ids.clone(), torch.ones_like(ids, dtype=torch.bool), *empty_past(spec, batch, torch.float32))
    past = torch.export.Dim("past")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                graph,
                example,
                path,
                input_names=INPUTS,
                output_names=OUTPUTS,
                dynamic_shapes=(None, None, None, {3: past}, {3: past}, {1: past}),
                dynamo=True,
                external_data=True,
                optimize=False,  # each runtime does that itself
                verbose=False,
            )
    except Exception as error:
        raise RouteError(f"the ONNX export failed: {compiler_message(error)}") from None


def onnx_producer(cell: Cell, session: Session, compile_file: Compile) -> GraphProducer:
    """A piece of another shape than the cell's, as `padding=none` makes, costs an export of its own."""

    def compiled(batch: int, width: int) -> tuple[Run, str]:
        def build() -> tuple[Run, str]:
            path = exported(session, batch, width)
            try:
                return compile_file(path)
            except Exception as error:
                raise RouteError(
                    f"{cell.prefill.name} could not compile the graph: {compiler_message(error)}"
                ) from None

        return session.built((cell.prefill.name, cell.prefill.precision, cell.prefill.device, batch, width), build)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        return compiled(*inputs[0].shape)[0](*inputs)

    _, precision = compiled(min(cell.batch, cell.requests), cell.width or cell.input or 2)
    spec = dense_spec(session.weights.checkpoint)
    return GraphProducer(spec, run, torch.float32, cell.width, cell.padding, precision)
