"""driftmatrix on CUDA, with a random model that is built on the spot. `make test-gpu` runs this and prints the figures.

With DRIFTMATRIX_TEST_DEVICE=cpu the same tests run without a GPU, which checks only the tests themselves.
"""

import os
from typing import get_args

import pytest
import torch

from driftmatrix.judge.bounds import BOUNDS, RatioName
from tests.cells import audit, cli, live_rows, load
from tests.reference.test_forcing import log_of
from tests.tiny import save_tiny

pytestmark = pytest.mark.gpu
DEVICE = os.environ.get("DRIFTMATRIX_TEST_DEVICE", "cuda")
ON_DEVICE = {"device": DEVICE, "prefill_device": DEVICE, "reference_device": DEVICE}
HEALTHY = {
    "pieces": {"width": 24, "padding": "none"},
    "left pads and a batch": {"width": 48, "padding": "left", "batch": 3},
    "three lanes": {"concurrency": 3},
    "eager attention": {"prefill_attention": "eager"},
    "an FP32 producer": {"prefill_precision": "fp32"},
    "a CPU producer": {"prefill_device": "cpu"},
    "a CPU reference": {"reference_device": "cpu"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    assert DEVICE == "cpu" or torch.cuda.is_available(), "torch finds no CUDA device"
    size = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6, "initializer_range": 0.04}
    return save_tiny(tmp_path_factory.mktemp("model"), **size)


def test_quick_passes(model, tmp_path):
    done = cli("quick", f"model={model}", f"device={DEVICE}", f"out={tmp_path}")
    print(done.stdout)
    assert (done.returncode, {row["verdict"] for row in live_rows(tmp_path)} <= {"exact", "noise"}) == (0, True)


def test_the_self_test_passes(model, tmp_path):
    done = cli("selftest", f"model={model}", f"device={DEVICE}", f"out={tmp_path}")
    print(done.stdout)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_healthy_routes_stay_within_the_bounds(model, precision):
    worst, failed = dict.fromkeys(get_args(RatioName), 0.0), {}
    for name, keys in HEALTHY.items():
        record = audit(model, precision=precision, input=96, output=24, requests=6, **ON_DEVICE | keys)
        failed |= {} if record["verdict"] in ("exact", "noise") else {name: record["finding"]}
        for ratio in (ratio for request in record["requests"] for ratio in request["ratios"]):
            worst[ratio["name"]] = max(worst[ratio["name"]], ratio["ratio"])
    print(
        DEVICE, precision, *(f"{name} {ratio:.1f} (bound {BOUNDS[name]:g});" for name, ratio in worst.items() if ratio)
    )
    assert failed == {}


@pytest.mark.parametrize("stream", [False, True])
def test_a_log_from_the_cpu_is_judged_on_the_device(model, tmp_path, stream):
    keys = log_of(tmp_path / "log.jsonl", model, load(model, torch.bfloat16), 24, 3)
    record = audit(model, reference_device=DEVICE, reference_stream=stream, **keys)
    assert record["verdict"] == "noise", record["finding"]
