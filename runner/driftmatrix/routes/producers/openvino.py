"""Prefills with the exported graph on OpenVINO.

Left alone, OpenVINO picks BF16 where the CPU has it and still returns FP32 arrays. So the precision is set, and read
back for the record: a device that lacks the one asked for computes in another.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from driftmatrix.plan.cell import Cell
from driftmatrix.routes.graph.export import check_extra, onnx_producer
from driftmatrix.routes.graph.feeding import INPUTS, OUTPUTS, GraphProducer, Run
from driftmatrix.routes.producers import Workshop

_HINTS = {"bf16": "bf16", "head_fp32": "bf16", "fp16": "f16", "fp32": "f32"}


def check(cell: Cell) -> None:
    check_extra("openvino")


def _runtime() -> Any:
    """The package reports usage when it is imported, unless its telemetry module cannot be."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def _compile(cell: Cell, path: Path) -> tuple[Run, str]:
    device = cell.prefill_device.upper().replace(":", ".")
    settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": _HINTS[cell.prefill_precision]}
    if device == "CPU":
        settings["INFERENCE_NUM_THREADS"] = torch.get_num_threads()
    compiled = _runtime().Core().compile_model(path, device, settings)
    effective = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        results = compiled({name: tensor.numpy() for name, tensor in zip(INPUTS, inputs, strict=True)})
        return [torch.from_numpy(results[name]) for name in OUTPUTS]

    return run, {"f16": "fp16", "f32": "fp32"}.get(effective, effective)


def make(cell: Cell, workshop: Workshop) -> GraphProducer:
    return onnx_producer(cell, workshop, partial(_compile, cell))
