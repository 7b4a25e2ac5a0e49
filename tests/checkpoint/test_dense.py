import json

import pytest

from driftmatrix.checkpoint.dense import dense_spec
from driftmatrix.checkpoint.locate import locate
from driftmatrix.cli.main import main

QWEN3 = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "sliding_window": None,
    "use_sliding_window": False,
    "attention_bias": False,
    "tie_word_embeddings": True,
}


@pytest.fixture
def folder(tmp_path):
    def write(**changes):
        (tmp_path / "config.json").write_text(json.dumps(QWEN3 | changes), encoding="utf-8-sig")
        return str(tmp_path)

    return write


def test_qwen3s_query_width_is_independent_of_its_hidden_size(folder):
    spec = dense_spec(locate(folder()))
    assert (spec.heads * spec.head_dim, spec.hidden, spec.qk_norm) == (2048, 1024, True)
    assert main(["check-model", folder()]) == 0


def test_old_and_new_spellings_of_rope_agree(folder):
    old = dense_spec(locate(folder(rope_scaling={"type": "linear", "factor": 2}))).rope
    new = dense_spec(
        locate(folder(rope_theta=None, rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 1e6}))
    ).rope
    assert [old[key] for key in new] == list(new.values())


def test_a_window_that_is_switched_off_is_no_obstacle(folder):
    assert main(["check-model", folder(model_type="qwen2", sliding_window=4096)]) == 0


def test_every_reason_is_listed_at_once(folder, capsys):
    changes = {
        "model_type": "mistral",
        "quantization_config": {"quant_method": "awq"},
        "rope_scaling": {"rope_type": "longrope"},
        "layer_types": ["sliding_attention"],
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 5,
    }
    assert main(["check-model", folder(**changes)]) == 2
    said = capsys.readouterr().err
    for word in ("mistral", "quantization_config", "longrope", "sliding", "attention_bias", "mlp_bias", "multiple"):
        assert word in said


def test_another_familys_own_names_for_its_sizes_are_no_further_reason(tiny, capsys):
    assert main(["check-model", tiny("gpt2")]) == 2
    assert capsys.readouterr().err.count("\n  - ") == 1


def test_the_same_check_guards_a_run(tiny, capsys):
    assert main(["plan", "bringup", f"model={tiny('mistral')}"]) == 2
    assert "sliding_window is 12" in capsys.readouterr().err
