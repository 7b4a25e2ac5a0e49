"""The model's own edges are read from its config, crossed by the bundled matrices, and named where they were not."""

import shlex

import pytest
import torch
import transformers

from driftmatrix.checkpoint.edges import affordable_length, edges_of
from driftmatrix.checkpoint.locate import locate
from tests.cells import audit, cli, live_rows
from tests.explain.test_projection import PROMPT, log_of
from tests.routes.tiny_server import tiny_server

pytestmark = pytest.mark.usefixtures("engines_inline")
ENGINE, WINDOW = "engine=tests.stock_engine:Hidden", 300
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48, "rope_theta": 1e4}


@pytest.fixture
def windowed(tiny):
    return f"model={tiny('mistral', sliding_window=WINDOW)}"


def saved(tmp_path, kind, **config):
    transformers.AutoConfig.for_model(kind, **config).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    return locate(str(tmp_path))


@pytest.mark.parametrize(
    ("kind", "config", "edges"),
    [
        ("llama", {}, []),
        ("qwen2", {}, []),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 4}, [1024]),
        ("mistral", {}, [4096]),
        ("mistral", {"max_position_embeddings": 4096}, []),
        ("gemma3", {}, [4096]),
        ("gpt_oss", {}, [128]),
        ("gpt_neo", {}, [256]),
        ("recurrent_gemma", {}, [2048]),
        ("llama4_text", {}, [8192]),
        ("mamba2", {}, [256]),
        ("bamba", {}, [256]),
        ("qwen3_next", {}, [64]),
        ("minimax", {}, [256]),
        ("phi3", {"max_position_embeddings": 131072, "rope_parameters": LONGROPE}, [4096]),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, [2048]),
    ],
)
def test_edges_are_read_from_the_configs_that_transformers_writes(tmp_path, kind, config, edges):
    assert [edge.length for edge in edges_of(saved(tmp_path, kind, **config))] == edges


def test_a_window_of_4096_is_crossed_unasked_on_a_small_model_only(tmp_path):
    small = saved(tmp_path / "small", "mistral", hidden_size=2048, num_hidden_layers=26)
    assert affordable_length(small) == 4096 > affordable_length(saved(tmp_path / "7b", "mistral"))


def added(*words):
    lines = cli("plan", *words).stdout.splitlines()
    return [int(line.split("input=")[1].split()[0]) for line in lines if "edge=sliding_window" in line]


def test_the_bundled_matrices_cross_an_edge_in_decoding_and_in_the_prompt(windowed):
    assert added("quick", ENGINE, windowed) == added("serving", ENGINE, windowed) == [292, 337]
    assert added("boundaries", ENGINE, windowed) == [299, 300, 301, 337]
    assert added("-m", "input=boundaries", windowed) == [299, 300, 301]
    for words in ([], [ENGINE, "edges=0"], [ENGINE, "edges=299"], [ENGINE, "input=64"]):
        assert added("quick", windowed, *words) == []


@pytest.mark.parametrize(("dtype", "window"), [("bfloat16", 10_000), ("float32", WINDOW + 1)])
@pytest.mark.slow
def test_quick_finds_an_engine_with_another_window(windowed, tmp_path, dtype, window):
    options = [f"engine.options.dtype={dtype}", f"engine.options.window={window}"]
    done = cli("quick", ENGINE, windowed, *options, "requests=1", f"out={tmp_path}")
    failed = [row for row in live_rows(tmp_path) if row["verdict"] != "noise"]
    assert done.returncode == 1 and {(row["verdict"], row["cause"]) for row in failed} == {("drift", "mask")}
    assert all(row["cell"]["edge"] == "sliding_window" for row in failed), done.stdout
    assert ("ignores sliding_window" if window > 1000 else "it uses 301") in failed[-1]["finding"]


@pytest.mark.slow(inline=True)
def test_a_pass_names_the_edge_that_it_left_out_with_a_command_that_reaches_it(windowed, tmp_path):
    done = cli("-m", ENGINE, windowed, "input=40", "requests=1", f"out={tmp_path / 'short'}")
    summary = (tmp_path / "short" / "audit.json").read_text().partition('"summary": ')[2].partition("\n")[0]
    assert done.returncode == 0 and "Not tested: the model's sliding_window at 300 tokens." in summary
    command = shlex.split(summary.partition("To reach it: ")[2].partition("\\n")[0])
    again = cli(*command[1:], f"out={tmp_path / 'long'}")
    assert (again.returncode, "Not tested: the model" in again.stdout) == (0, False)
    assert live_rows(tmp_path / "long")[0]["edges"] == [{"name": "sliding_window", "length": 300, "reached": True}]


def test_an_engine_without_room_for_an_edge_passes_and_the_edge_is_named(windowed, tmp_path):
    keys = [ENGINE, windowed, "engine.options.room=200", "requests=1"]
    done = cli("-m", *keys, "edges=auto", f"out={tmp_path / 'added'}")
    assert done.returncode == 0 and "Start live with room for it" in " ".join(done.stdout.split()), done.stdout
    assert cli("-m", *keys, "input=337", f"out={tmp_path / 'asked'}").returncode == 3


@pytest.mark.slow
def test_a_server_crosses_an_edge_too(tiny, tmp_path):
    model = tiny("mistral", sliding_window=140)
    with tiny_server(tiny("mistral", sliding_window=None), "vllm") as server:
        keys = ["server=vllm", f"server.url={server.url}", f"model={model}", "requests=1", "output=4"]
        assert cli("-m", *keys, "edges=auto", f"out={tmp_path}").returncode == 1
    assert {row["cell"]["input"]: row["cause"] for row in live_rows(tmp_path)} == {128: None, 132: "mask", 157: "mask"}


@pytest.mark.slow(inline=True)
def test_a_window_one_key_too_wide_in_the_prefill_alone_is_named(tiny, tmp_path):
    def sees(query, key):
        return (key <= query) & (query - key < 12 + (query < PROMPT))

    model = tiny("mistral")
    record = audit(model, **log_of(model, tmp_path, sees=sees, dtype=torch.float32))
    assert (record["cause"], "it uses 13, where config.json has 12, in the prefill only" in record["finding"]) == (
        "mask",
        True,
    ), record["finding"]
