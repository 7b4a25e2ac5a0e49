import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F

from driftmatrix.models.model import Intercepted
from driftmatrix.plan.names import PRODUCERS, SERVERS
from driftmatrix.reference.scoring import prefill
from driftmatrix.routes.http import DIALECTS
from driftmatrix.routes.paged import producers
from driftmatrix.routes.paged.producers import openvino
from tests.cells import ROOT, audit, session

EXAMPLE = (sys.executable, str(ROOT / "examples" / "prefill_command.py"))
BRINGUP = {"prompts": "chat", "input": None, "requests": 3, "width": 64, "context": 512, "probes": ("importers",)}


def test_every_producer_and_dialect_is_registered():
    assert {path.stem for path in Path(producers.__file__).parent.glob("[a-z]*.py")} == set(PRODUCERS)
    assert set(DIALECTS) == set(SERVERS)


@pytest.mark.parametrize("name", PRODUCERS)
@pytest.mark.slow
def test_every_producer_passes_bringup_in_fp32(tiny, name):
    keys = {"prefill_command": EXAMPLE, "requests": 1} if name == "command" else {}
    record = audit(tiny("qwen3"), prefill=name, precision="fp32", **BRINGUP | keys)
    assert record["verdict"] in ("noise", "exact"), record["finding"]
    assert record["provenance"]["precision"]["producer"].startswith("fp32")
    for request, answer in zip(record["requests"], record["probes"][0]["requests"], strict=True):
        assert request["live"]["ids"] == request["reference"]["ids"]
        assert request["live"]["ids"][0] == request["oracle_first_token"]
        assert (answer["changed_bits"], answer["readback"]) == (False, {"exact": 12, "total": 12})


@pytest.mark.slow
def test_an_export_is_made_once_and_a_failed_one_keeps_the_exporters_message(tiny, monkeypatch):
    model = tiny("qwen3")
    assert audit(model, prefill="onnxruntime", width=64)["provenance"]["precision"]["producer"] == "fp32"

    def refuse(*_arguments, **_options):
        raise ValueError("unsupported operator aten::frob")

    monkeypatch.setattr(torch.onnx, "export", refuse)
    assert audit(model, prefill="openvino", width=64)["verdict"] == "noise"
    record = audit(model, prefill="openvino", width=32)
    assert (record["verdict"], "aten::frob" in record["finding"]) == ("error", True)
    assert len([path for path in (session(model).out / "onnx").iterdir() if path.is_dir()]) == 1


@pytest.mark.slow
def test_openvino_is_imported_without_its_telemetry():
    code = (
        "import sys; from driftmatrix.routes.paged.producers.openvino import _runtime; _runtime().Core();"
        "assert not [name for name, module in sys.modules.items() if module and 'openvino_telemetry' in name]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


WRITER = """
import json, sys, numpy
from safetensors.numpy import save_file
request = json.load(open(sys.argv[-2]))
ids, model, heads = request["input_ids"], request["model"], 3
{edit}
names = [f"layers.{{i}}.{{side}}" for i in range(3) for side in ("key", "value")]
tensors = {{name: numpy.ones((heads, len(ids), 16), "f") for name in names}}
metadata = {{"format": "driftmatrix-kv", "version": "1", "model": model}}
save_file({{**tensors, "input_ids": numpy.array(ids)}}, sys.argv[-1], metadata)
"""


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    ("edit", "verdict", "words"),
    [
        ("", "drift", "what rounding gives"),
        ("ids = [1] + ids", "error", "[1] were added at position 0"),
        ("model = 'some/other'", "error", "some/other"),
        ("heads = 2", "error", "shape"),
        ("sys.exit('device lost')", "error", "exited with 1: device lost"),
        ("sys.exit(0)", "error", "wrote no KV file"),
    ],
)
def test_a_commands_wrong_result_is_never_a_pass(tiny, edit, verdict, words):
    record = audit(
        tiny(), prefill="command", prefill_command=(sys.executable, "-c", WRITER.format(edit=edit)), requests=1
    )
    assert (record["verdict"], words in record["finding"]) == (verdict, True), record["finding"]


def test_a_command_and_its_children_are_stopped_at_the_time_limit(tiny, tmp_path):
    script = f"sleep 100 & echo $! > {tmp_path}/pid; wait"
    record = audit(tiny(), prefill="command", prefill_command=("sh", "-c", script), prefill_timeout=1)
    assert "ran past prefill.timeout=1" in record["finding"]
    child = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_device_that_takes_static_shapes_only_gets_them(tiny, monkeypatch):
    core, dynamic = openvino._runtime().Core, []
    compile_model = core.compile_model

    def noting(self, *arguments):
        compiled = compile_model(self, *arguments)
        dynamic.append(any(port.get_partial_shape().is_dynamic for port in compiled.inputs))
        return compiled

    monkeypatch.setattr(core, "compile_model", noting)
    monkeypatch.setattr(openvino, "_STATIC_ONLY", ("CPU",))
    record = audit(tiny("qwen2"), prefill="openvino", precision="fp32", width=64, input=150, requests=1)
    assert (record["verdict"], dynamic) == ("noise", [False] * 3), record["finding"]


def test_the_widened_matmul_reaches_gpt2s_layers(tiny):
    model, kernels = session(tiny("gpt2")).weights.live("bf16", "cpu", matmul="widened"), []

    def noting(function):
        return lambda x, *more: kernels.append(x.dtype) or function(x, *more)

    prefill(Intercepted(model, {kernel: noting(kernel) for kernel in (torch.addmm, F.linear)}), range(20))
    assert kernels[:-1] == [torch.float32] * 12  # the head has one row, which is faster as it is
