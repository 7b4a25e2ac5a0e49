"""The main paths on a device that is not the CPU, with random models that are built on the spot.

`make test-gpu` runs them on the accelerator that torch finds, and prints the figures as a table. `make test-sim` runs
them on `tests/second_device.py`, with fewer requests.
"""

import os
import sys
import time
from typing import get_args

import pytest
import torch

from driftmatrix.judge.bounds import BOUNDS, RatioName
from driftmatrix.models import long_attention
from driftmatrix.models.numerics import widest
from tests import rl, stock_engine, vision
from tests.cells import audit, cli, live_rows, load, session
from tests.quantized.test_checkpoints import FOLDER, NAMES, SOURCE, makers_trace
from tests.routes.tiny_server import tiny_server
from tests.tiny import save_tiny

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engines_inline")]
DEVICE = os.environ.get("DRIFTMATRIX_TEST_DEVICE") or str(torch.accelerator.current_accelerator(check_available=True))
SIM = sys.modules.get("tests.second_device")
ON_DEVICE = {"device": DEVICE, "prefill_device": DEVICE, "reference_device": DEVICE}
HEALTHY = {
    "pieces": {"width": 24, "padding": "none"},
    "left pads and a batch": {"width": 48, "padding": "left", "batch": 3},
    "three lanes": {"concurrency": 3},
    "eager attention": {"prefill_attention": "eager"},
    "the dense graph": {"prefill": "graph", "width": 32},
    "an FP32 producer": {"prefill_precision": "fp32"},
    "a CPU producer": {"prefill_device": "cpu"},
    "a CPU reference": {"reference_device": "cpu"},
}


@pytest.fixture(scope="module")
def table():
    assert DEVICE != "None", "torch finds no accelerator"
    rows = []
    yield rows
    name = torch.cuda.get_device_name(DEVICE) if DEVICE.startswith("cuda") else DEVICE
    print(f"\n| on {name}, torch {torch.__version__} | result |\n|---|---|")
    print(*(f"| {what} | {result} |" for what, result in rows), sep="\n")


@pytest.fixture(scope="module")
def model(table, tmp_path_factory):
    size = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6, "initializer_range": 0.04}
    return save_tiny(tmp_path_factory.mktemp("model"), **{} if SIM else size | {"max_position_embeddings": 40_000})


@pytest.fixture(autouse=True)
def _nothing_was_refused():
    yield
    refused = SIM and [SIM.REFUSED.pop() for _ in range(len(SIM.REFUSED))]
    assert not refused, "\n".join(set(refused))


def judged(model, **keys):
    record = audit(model, reference_device=DEVICE, **keys)
    assert "failed" not in record["finding"] and record["verdict"] != "error", record["finding"]
    return record


def log(model, folder, **how):
    return {"file": stock_engine.logged(model, folder / "log.jsonl", "bfloat16", **how), "recorded": True}


def test_the_probes_and_a_kv_file_pass(model, tmp_path):
    keys = [f"model={model}", f"device={DEVICE}", "input=40", "output=8", "requests=2", "concurrency=2", "keep_kv=true"]
    probes = "kv_repeat,padded_prefill,matched_prefill,kv_replay,solo,forced_prefix,lane_reuse,importers,head_precision"
    done = cli("-m", *keys, "width=32", f"probes=[{probes}]", "probe.prefix=[5]", f"out={tmp_path}")
    assert done.returncode == 0 and "(error)" not in done.stdout, done.stdout
    done = cli("kv", next(tmp_path.glob("kv/*")), *keys[:2], "output=8", f"out={tmp_path / 'file'}")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("plant", ["causes", "operators"])
def test_the_self_test_passes(model, table, tmp_path, plant):
    sizes = ["healthy=1", "faults=5"] if SIM else []
    done = cli("selftest", f"model={model}", f"device={DEVICE}", f"plant={plant}", *sizes, f"out={tmp_path}")
    verdicts = [(row["cell"]["planted"].startswith("healthy"), row["verdict"]) for row in live_rows(tmp_path)]
    faults, found = (sum(not is_healthy for is_healthy, _ in verdicts), verdicts.count((False, "drift")))
    table.append((f"self-test, {plant}", f"{found} of {faults} found, {verdicts.count((True, 'drift'))} false alarms"))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_healthy_routes_stay_within_the_bounds(model, table, precision):
    if precision == "fp32" and widest(torch.device(DEVICE)) != torch.float64:
        refused = cli("plan", f"model={model}", f"device={DEVICE}", "precision=fp32")
        assert refused.returncode == 2 and "needs an oracle in FP64" in refused.stderr
        return
    worst, failed = dict.fromkeys(get_args(RatioName), 0.0), {}
    sizes = {"input": 40, "output": 4, "requests": 3} if SIM else {"input": 96, "output": 24, "requests": 6}
    for name, keys in HEALTHY.items():
        record = audit(model, precision=precision, **sizes, **ON_DEVICE | keys)
        failed |= {} if record["verdict"] in ("exact", "noise") else {name: record["finding"]}
        for ratio in (ratio for request in record["requests"] for ratio in request["ratios"]):
            worst[ratio["name"]] = max(worst[ratio["name"]], ratio["ratio"])
    ratios = "; ".join(f"{name} {ratio:.1f} of {BOUNDS[name]:g}" for name, ratio in worst.items() if ratio)
    table.append((f"largest healthy ratios in {precision.upper()}", ratios))
    assert failed == {}


@pytest.mark.parametrize("stream", [False, True])
def test_a_log_is_judged_and_its_fault_named(model, table, tmp_path, stream):
    started, healthy = time.perf_counter(), judged(model, reference_stream=stream, **log(model, tmp_path))
    middle, wrong = time.perf_counter(), judged(model, reference_stream=stream, **log(model, tmp_path, scale=1.5))
    ratio = (time.perf_counter() - middle) / (middle - started)
    table.append((f"a named fault over a healthy log{', streamed' * stream}", f"{ratio:.1f} times as long"))
    assert (healthy["verdict"], wrong["cause"]) == ("noise", "attention_scale")


@pytest.mark.parametrize("engine", ["Hidden", "WithCache", "Hookable"])
def test_the_whole_search_runs_for_a_fault_that_nothing_explains(tiny, engine):
    options = {"nudge": 1.0, "layer": 1}
    record = judged(tiny(), engine=f"tests.stock_engine:{engine}", options=options, requests=1, probes="auto")
    assert record["verdict"] == "drift" and (
        engine != "Hookable" or record["operator"] == "model.layers.1.mlp.down_proj"
    )


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_next", "deepseek_v3"])
def test_experts_states_and_latent_caches_pass(any_model, model_type):
    assert judged(any_model(model_type), device=DEVICE, output=4, width=16)["verdict"] in ("noise", "exact")


def test_a_server_passes(tiny):
    with tiny_server(tiny(), "vllm") as server:
        assert judged(tiny(), server="vllm", server_url=server.url, probes="auto")["verdict"] == "noise"


def test_quantized_weights_pass_as_a_checkpoint_and_as_declared(tiny, tmp_path):
    keys = makers_trace(NAMES[0], tmp_path) | {"precision": "bf16", "quant_source": SOURCE}
    assert judged(str(FOLDER / NAMES[0]), **keys)["verdict"] != "drift"
    assert judged(tiny(), quant_weights="int8", **log(tiny(), tmp_path, weights="int8"))["verdict"] == "noise"


def test_an_adapter_that_the_sampler_left_out_is_named(tiny, tmp_path):
    adapter = rl.save_adapter(tiny(), tmp_path / "adapter", use_dora=True)
    lines = rl.sample(load(tiny(), torch.bfloat16), rl.random_prompts(4), steps=16)
    file = rl.write_log(tmp_path / "log.jsonl", rl.train(rl.adapted(tiny(), adapter), lines))
    sides = [
        judged(tiny(), adapter=str(adapter), file=file, recorded=True, side=side) for side in ("rollout", "trainer")
    ]
    assert [one["cause"] for one in sides] == ["adapter", None]


@pytest.mark.parametrize(("fault", "cause"), [(None, None), ("bgr", "image_processing")])
def test_pictures_are_judged(tmp_path, fault, cause):
    keys = {"engine": f"{vision.__file__}:Engine", "prompts": "images", "input": None, "options": {"fault": fault}}
    assert judged(vision.save_vision(tmp_path, "qwen2_vl"), **keys)["cause"] == cause


def test_a_long_prompt_needs_no_tensor_of_tokens_by_tokens(table, tmp_path, monkeypatch):
    tokens, sizes = 1500 if SIM else 32_000, {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    model = save_tiny(
        tmp_path / "model",
        **sizes,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=40_000,
        initializer_range=0.15,
    )
    keys = log(model, tmp_path, prompts=torch.randint(3, 250, (1, tokens)).tolist(), scale=1.5)
    if SIM:
        monkeypatch.setattr(long_attention, "LONG", 2**16)
        monkeypatch.setitem(long_attention._SCORES, False, 2**19)
        session(model).weights.oracle(torch.float32, DEVICE)
        SIM.LARGEST[0] = 0
    else:
        torch.accelerator.reset_peak_memory_stats()
    assert judged(model, **keys)["cause"] == "attention_scale"
    values = SIM.LARGEST[0] if SIM else torch.accelerator.max_memory_allocated() // 4
    table.append((f"a drifting prompt of {tokens:,} tokens", f"{4 * values / 2**30:.2f} GiB"))
    assert values < tokens**2 / (2 if SIM else 1)


@pytest.mark.skipif(DEVICE != "cuda", reason="only CUDA says which GPU is free")
def test_the_reference_takes_a_free_gpu_by_itself(tiny, tmp_path):
    from driftmatrix.checking import placing

    placing._ours.setdefault("cuda:0", None)  # the tests before this one have used it
    assert audit(tiny(), **log(tiny(), tmp_path))["provenance"]["devices"]["reference"].startswith("cuda")
