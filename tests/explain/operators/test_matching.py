"""Tensors under an engine's own names, and in its own layouts."""

import random

import pytest
import torch

from driftmatrix.errors import InputError
from tests.cells import audit, make_cell
from tests.explain.operators.hooked import PROMPT, judged, named, noisy, only, passes, reweigh, run, saved, together

OWN = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "Qcur",
    "self_attn.k_proj": "Kcur",
    "self_attn.v_proj": "Vcur",
    "self_attn.o_proj": "kqv_out",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "fc1",
    "mlp.up_proj": "fc3",
    "mlp.down_proj": "fc2",
    "": "l_out",
}


def renamed(shown, layers=3):
    paths = {
        f"blk.{n}.{own}": f"model.layers.{n}.{path}".rstrip(".") for n in range(layers) for path, own in OWN.items()
    }
    return {name: shown[path] for name, path in paths.items()}


def matches(record):
    return {one["name"]: one["site"] for one in record["requests"][0]["modules"]["matched"]}


def unmatched(record):
    return {one["name"]: one["reason"] for one in record["requests"][0]["modules"]["unmatched"]}


def test_the_mapping_is_found_and_shown_by_layer(tiny, tmp_path):
    tensors, shown = run(tiny())
    record = judged(tiny(), tmp_path, tensors, renamed(shown))
    assert matches(record) == {
        f"blk.{{n}}.{own}": f"model.layers.{{n}}.{path}".rstrip(".") for path, own in OWN.items()
    }
    assert (passes(record), unmatched(record)) == (True, {})


@pytest.mark.parametrize("layers", [[0], [2], [0, 1, 2]])
@pytest.mark.parametrize("change", [noisy, lambda weight: weight.flip(1)], ids=["slight", "garbage"])
@pytest.mark.slow
def test_a_faulty_tensor_is_placed_too(tiny, tmp_path, layers, change):
    paths = [f"model.layers.{layer}.mlp.gate_proj" for layer in layers]
    tensors, shown = run(tiny(), together(*(reweigh(path, change) for path in paths)))
    record = judged(tiny(), tmp_path, tensors, renamed(shown))
    assert (named(record), unmatched(record)) == (paths, {})


def test_names_that_say_nothing_and_come_in_any_order_are_enough(tiny, tmp_path):
    path, rng = "model.layers.1.self_attn.o_proj", random.Random(0)
    tensors, shown = run(tiny(), reweigh(path, lambda weight: weight.T))
    hashed = {"".join(rng.choices("abcdefgh", k=8)): tensor for tensor in renamed(shown).values()}
    assert named(judged(tiny(), tmp_path, tensors, dict(sorted(hashed.items())))) == [path]


def by_kv_head(q, k, v):
    return torch.cat([x.unflatten(1, (3, -1)) for x in (q, k, v)], -1).flatten(1)


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    ("qkv", "gate_up"),
    [
        (lambda *parts: torch.cat(parts, 1)[None], lambda gate, up: torch.cat([up, gate], 1)),
        (by_kv_head, lambda gate, up: torch.stack([gate, up], -1).flatten(1)),
    ],
    ids=["joined", "interleaved"],
)
def test_the_faulty_part_of_a_fused_tensor_is_named(tiny, tmp_path, qkv, gate_up):
    paths = ["model.layers.1.self_attn.k_proj", "model.layers.2.mlp.up_proj"]
    tensors, shown = run(tiny(), together(*(reweigh(path, noisy) for path in paths)))
    own = renamed(shown)
    for n in range(3):
        own[f"blk.{n}.qkv"] = qkv(*(own.pop(f"blk.{n}.{side}cur") for side in "QKV"))
        own[f"blk.{n}.fc13"] = gate_up(own.pop(f"blk.{n}.fc1"), own.pop(f"blk.{n}.fc3"))
    record = judged(tiny(), tmp_path, tensors, own)
    assert (named(record), unmatched(record)) == (paths, {})


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x[None],
        lambda x: x[:, None],
        lambda x: x.unflatten(1, (-1, 16)),
        lambda x: x.unflatten(1, (-1, 16)).transpose(0, 1)[None],
        lambda x: x.T,
        lambda x: x[:PROMPT],
        lambda x: torch.cat([x[:PROMPT], x[:8]]),
        lambda x: torch.cat([x, x[:1]]),
    ],
    ids=["batch", "batch second", "heads", "heads first", "channels first", "prefill", "pads", "a step more"],
)
def test_a_layout_needs_no_declaring(tiny, tmp_path, layout):
    path = "model.layers.1.self_attn.q_proj"
    tensors, shown = run(tiny(), reweigh(path, noisy))
    record = judged(tiny(), tmp_path, tensors, {name: layout(tensor) for name, tensor in renamed(shown).items()})
    assert (named(record), unmatched(record)) == ([path], {})


def test_hidden_states_whose_last_is_normed_are_no_fault_under_either_name(tiny, tmp_path):
    tensors, shown = run(tiny())
    states = [shown[path] for path in ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm")]
    del tensors["logits"]
    for names in ([f"h{n}" for n in range(4)], ["model.embed_tokens", *(f"model.layers.{n}" for n in range(3))]):
        record = judged(tiny(), tmp_path, tensors, dict(zip(names, states, strict=True)))
        assert (record["verdict"], matches(record)[names[-1]]) == ("noise", "model.norm")


def test_a_tensor_that_only_resembles_a_module_is_listed_and_not_blamed(tiny, tmp_path):
    tensors, shown = run(tiny())
    own = renamed(shown) | {"sampler": torch.ones(5, 7)}
    for n in range(3):
        own[f"blk.{n}.Qcur"] = own[f"blk.{n}.Qcur"] * 0.75  # as if part of the attention's scale were in it
    record = judged(tiny(), tmp_path, tensors, own)
    assert (passes(record), set(unmatched(record))) == (True, {"blk.{n}.Qcur", "sampler"})
    assert "4 were not matched, and so not checked: blk.0.Qcur" in record["finding"]


def test_a_name_is_not_believed_against_the_tensors_after_it(tiny, tmp_path):
    tensors, shown = run(tiny())
    shown |= {name: tensor * 0.25 for name, tensor in only(shown, "q_proj").items()}
    record = judged(tiny(), tmp_path, tensors, shown)
    assert passes(record)
    assert "not computed from it" in unmatched(record)["model.layers.{n}.self_attn.q_proj"]


def interleaved(name, tensor):
    pairs = name.endswith(("q_proj", "k_proj", "q_norm", "k_norm"))
    return tensor.unflatten(1, (-1, 2, 16)).mT.flatten(1) if pairs else tensor


@pytest.mark.parametrize(
    ("family", "convention"),
    [
        ("qwen3", lambda shown: {name: interleaved(name, tensor) for name, tensor in shown.items()}),
        ("llama", lambda shown: {f"model.layers.{n}": shown[f"model.layers.{n}.mlp"] for n in range(3)}),
        ("llama", lambda shown: {name: torch.cat([x[PROMPT:], x[:1]]) for name, x in shown.items()}),
        ("llama", lambda shown: {name: torch.cat([x[:PROMPT], x[:8]]) for name, x in shown.items()}),
        ("llama", lambda shown: {name: x.roll(3, 0) for name, x in shown.items()}),
    ],
    ids=["other pairing", "residual kept apart", "decode steps and one more", "pads", "another order of tokens"],
)
def test_a_healthy_engines_other_conventions_are_no_fault(tiny, tmp_path, family, convention):
    tensors, shown = run(tiny(family))
    record = judged(tiny(family), tmp_path, tensors, convention(shown))
    assert (passes(record), record["operator"]) == (True, None), record["finding"]


def test_the_user_can_place_a_tensor_and_leave_one_out(tiny, tmp_path):
    path = "model.layers.2.mlp.down_proj"
    tensors, shown = run(tiny(), reweigh(path, lambda weight: weight.flip(0)))
    own = {f"In{n + 1}": shown[f"model.layers.{n}.post_attention_layernorm"] for n in range(3)}
    own |= {"Odd": shown[path], "junk": torch.ones(PROMPT, 96)}
    del tensors["logits"]
    assert "Odd" in unmatched(judged(tiny(), tmp_path, tensors, own))
    lines = f'"In{{n+1}}": model.layers.{{n}}.post_attention_layernorm\nOdd: {path}\njunk: null\n'
    (tmp_path / "map.yaml").write_text(lines)
    record = judged(tiny(), tmp_path, tensors, own, activation_map=str(tmp_path / "map.yaml"))
    assert (record["operator"], list(unmatched(record))) == (path, ["junk"])
    assert all(list(one["by"]) == ["map"] for one in record["requests"][0]["modules"]["matched"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x: model.layers.0.mpl", "Did you mean model.layers.0.mlp?"),
        ("x: model.layers.0.mlp.up_proj", "128 channels"),
        ("y: model.layers.0.mlp", "no activation named y"),
    ],
)
def test_a_wrong_map_is_an_error_that_says_how_to_mend_it(tiny, tmp_path, line, message):
    tensors, shown = run(tiny())
    (tmp_path / "map.yaml").write_text(line)
    file = saved(tiny(), tmp_path, tensors, {"x": shown["model.layers.0.mlp"]})
    record = audit(tiny(), file=str(file), recorded=True, activation_map=str(tmp_path / "map.yaml"))
    assert (record["verdict"], message in record["finding"]) == ("error", True), record["finding"]


def test_a_map_of_the_wrong_form_is_refused_before_anything_runs(tiny, tmp_path):
    (tmp_path / "map.yaml").write_text("x: [a, b]")
    with pytest.raises(InputError, match="line 1: x is not given one module"):
        make_cell(tiny(), activation_map=str(tmp_path / "map.yaml"))
