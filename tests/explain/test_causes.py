"""Dumps made with transformers and torch alone, so that no fault shares code with the fit that must find it."""

import re
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache

from driftmatrix.explain import causes
from driftmatrix.kv import spool
from driftmatrix.selftest.faults import KINDS
from tests.cells import SMOLLM2, load
from tests.dumps import TOKENS, Bench, at, put


def per_token_int(x, levels):
    step = x.float().abs().amax(-1, keepdim=True) / levels
    return ((x.float() / step).round() * step).to(x.dtype)


def paged_wrongly(kv, page):
    padded = torch.nn.functional.pad(kv, (0, 0, 0, -TOKENS % page)).unflatten(3, (-1, page)).transpose(2, 3)
    return padded.reshape(*padded.shape[:3], page, 3, -1).permute(0, 1, 4, 2, 3, 5).flatten(3, 4)[:, :, :, :TOKENS]


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50000.0, **parameters}}


def round_frequencies(module):
    module.model.rotary_emb.inv_freq = module.model.rotary_emb.inv_freq.to(torch.float8_e4m3fn).float()


def quantize_inside(module):
    for layer in module.model.layers:
        layer.self_attn.v_proj.register_forward_hook(lambda _m, _i, v: v.to(torch.float8_e5m2).to(v.dtype))


def visible_pads(bench):
    positions = torch.tensor([[0] * 9 + list(range(TOKENS))])
    return bench.kv([257] * 9 + bench.ids, position_ids=positions, attention_mask=torch.ones_like(positions))[
        :, :, :, 9:
    ]


def block_read_by_attention(bench):
    """Later tokens attend to the foreign block, so from layer 1 on they are wrong too."""
    module, start = load(bench.model, bench.dtype), bench.kv(bench.ids[:32])
    start[:, :, :, 16:] = bench.kv(bench.other)[:, :, :, 16:32]
    cache = DynamicCache()
    for index, (key, value) in enumerate(start):
        cache.update(key[None], value[None], index)
    with torch.no_grad():
        module(torch.tensor([bench.ids[32:]]), None, None, cache)
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])


def second_piece(bench, config, **arguments):
    """The first 32 tokens are right, and the rest are computed with this config and these arguments."""
    cache = DynamicCache()
    for index, (key, value) in enumerate(bench.kv(bench.ids[:32])):
        cache.update(key[None], value[None], index)
    with torch.no_grad():
        load(bench.model, bench.dtype, **config)(
            torch.tensor([bench.ids[32:]]), arguments.get("attention_mask"), None, cache
        )
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])


TAIL_OF_LAYER_1 = at(1, ..., ..., slice(64, None))

FAULTS = [
    ("layout", "pages of 12 tokens", lambda b: paged_wrongly(b.kv(), 12)),
    ("layout", "pages of 70 tokens", lambda b: (kv := b.kv()).transpose(3, 4).reshape(kv.shape)),
    ("layout", "changed places", lambda b: b.kv().flip(1)),
    ("layout", "pages of", lambda b: (kv := b.kv()).permute(0, 2, 3, 1, 4).reshape(kv.shape)),
    (
        "head_order",
        "KV head 0 holds head 2's values, head 1 holds head 0's, head 2 holds head 1's, in K and V of layer 1",
        lambda b: put(b.kv(), 1, lambda x: x[:, [2, 0, 1]]),
    ),
    ("head_order", "KV head 1 holds head 0's values, head 2 holds head 0's, in", lambda b: b.kv()[:, :, [0, 0, 0]]),
    ("layer_order", "layer 0 holds layer 2", lambda b: b.kv().roll(1, 0)),
    ("token_shift", "3 positions later", lambda b: put(b.kv().roll(3, 3), at(..., ..., ..., slice(3)), 0)),
    ("token_shift", "1 position earlier", lambda b: put(b.kv(), at(2, 1), lambda x: x.roll(-1, 1))),
    ("missing_slots", "V of layer 1, head 2, position 33", lambda b: put(b.kv(), (1, 1, 2, 33), 0)),
    ("missing_slots", "positions 64-69", lambda b: put(b.kv(), at(..., ..., ..., slice(64, None)), 0)),
    ("foreign_block", "positions 24-35", lambda b: put(b.kv(), w := at(1, ..., ..., slice(24, 36)), b.kv(b.other)[w])),
    ("foreign_block", "positions 16-31 hold", block_read_by_attention),
    ("dtype_bits", "BF16 bits were read as FP16", lambda b: b.kv().view(torch.float16)),
    ("dtype_bits", "FP16 bits were read as BF16", lambda b: b.kv().half().view(torch.bfloat16)),
    ("scale", "scaled by 0.37", lambda b: put(b.kv().float(), at(..., 0, 1), lambda x: x * 0.3705)),
    ("kv_quantized", "the grid of FP8 e5m2", lambda b: b.kv().to(torch.float8_e5m2)),
    ("kv_quantized", "256 distinct values", lambda b: (b.kv().float() * 3).to(torch.float8_e5m2).float() / 3),
    ("kv_quantized", "the grid of FP8 e5m2", lambda b: b.kv(edit=quantize_inside)),
    ("kv_quantized", "INT4", lambda b: per_token_int(b.kv(), 7)),
    (
        "rope_pairing",
        "kv.rope=adjacent",
        lambda b: put(b.kv(), at(..., 0), lambda k: k.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)),
    ),
    ("rope_theta", "has base 7,300, where the model has 50,000", lambda b: b.kv(config=rope(rope_theta=7300.0))),
    ("rope_theta", "scaling by 2.5", lambda b: b.kv(config=rope(rope_type="linear", factor=2.5))),
    ("positions", "token 27 has position 0", lambda b: b.kv(position_ids=torch.arange(TOKENS)[None] % 27)),
    ("positions", "token 0 has position 301", lambda b: b.kv(position_ids=torch.arange(TOKENS)[None] + 301)),
    ("positions", "6 pads on the left were counted", lambda b: b.kv([257] * 6 + b.ids)[:, :, :, 6:]),
    (
        "norm_epsilon",
        "rms_norm_eps: it uses 0.003, where config.json has 1e-05",
        lambda b: b.kv(config={"rms_norm_eps": 0.003}),
    ),
    ("mask", "no causal mask", lambda b: b.seeing(lambda q, k: k >= 0)),
    ("mask", "window of 23", lambda b: b.seeing(lambda q, k: (k <= q) & (k > q - 23))),
    ("mask", "inside each piece of 20", lambda b: b.seeing(lambda q, k: k // 20 <= q // 20)),
    ("mask", "9 pads", visible_pads),
    (
        "overflow",
        "layer 1 K, head 0, position 5",
        lambda b: put(b.kv(), at(slice(1, None), ..., ..., slice(5, None)), torch.inf),
    ),
    ("prompt_ids", "[256] were added", lambda b: b.kv([256, *b.ids[:-1]])),
    ("missing_slots", "NaN, as in memory", lambda b: put(b.kv(), at(..., ..., ..., slice(16, 32)), torch.nan)),
    ("missing_slots", "layer 1, every head, positions 64-69", lambda b: put(b.kv(), TAIL_OF_LAYER_1, torch.nan)),
    ("missing_slots", "positions 2-69", lambda b: put(b.kv(), at(..., ..., ..., slice(2, None)), 0)),
    (
        "foreign_block",
        "positions 4-69",
        lambda b: put(b.kv(), w := at(..., ..., ..., slice(4, None)), b.kv(b.other)[w]),
    ),
    ("foreign_block", "positions 1-64", lambda b: put(b.kv(), w := at(1, ..., ..., slice(1, 65)), b.kv(b.other)[w])),
    ("foreign_block", "positions 0-16", lambda b: put(b.kv(), w := at(..., ..., ..., slice(17)), b.kv(b.ids[::-1])[w])),
    ("token_shift", "60 positions later", lambda b: put(b.kv().roll(60, 3), at(..., ..., ..., slice(60)), 0)),
    (
        "rope_theta",
        "base 7,300, where the model has 50,000, at positions",
        lambda b: second_piece(b, rope(rope_theta=7300.0)),
    ),
    ("norm_epsilon", "at positions 32-69 only", lambda b: second_piece(b, {"rms_norm_eps": 0.003})),
    ("mask", "no causal mask", lambda b: second_piece(b, {}, attention_mask=torch.zeros(1, 1, 38, TOKENS).bfloat16())),
]

OTHER_FAULTS = {
    "noise everywhere": lambda b: (kv := b.kv()) + 0.15 * torch.randn_like(kv),
    "noise in a span": lambda b: put(b.kv(), at(1, ..., ..., slice(16, 32)), lambda x: x + 0.4 * torch.randn_like(x)),
    "large garbage in a span": lambda b: put(b.kv(), at(1, ..., ..., slice(16, 32)), lambda x: 9 * torch.randn_like(x)),
    "a constant in a span": lambda b: put(b.kv(), at(1, ..., ..., slice(16, 32)), 0.7),
    "a negated span": lambda b: put(b.kv(), at(..., ..., ..., slice(16, 32)), lambda x: -x),
    "one slot repeated": lambda b: put(kv := b.kv(), at(..., ..., ..., slice(16, 32)), kv[:, :, :, 15:16]),
    "negated V": lambda b: put(b.kv(), at(..., 1), lambda x: -x),
    "clipping": lambda b: b.kv().clamp(-1, 1),
    "a bias": lambda b: put(b.kv(), at(1, 1), lambda x: x + 0.3),
    "a scale for each channel": lambda b: b.kv() * torch.linspace(0.7, 1.3, 16),
    "a wrong weight": lambda b: b.kv(edit=lambda m: m.model.layers[0].mlp.down_proj.weight.data[::3].mul_(1.5)),
    "frequencies in FP8": lambda b: b.kv(edit=round_frequencies),
    "no RoPE": lambda b: b.kv(position_ids=torch.zeros(1, TOKENS, dtype=torch.long)),
    "two faults": lambda b: put(b.kv()[:, :, [1, 0, 2]], at(..., 1), lambda x: x * 2),
}


@pytest.fixture
def bench(tiny, tmp_path):
    torch.manual_seed(0)
    return Bench(tiny(), tmp_path)


def test_every_file_of_causes_is_in_the_catalogue_and_the_self_test_plants_none_without_one():
    folder = Path(causes.__file__).parent
    files = {path.stem for path in folder.glob("*.py")} - {"__init__", "angles", "plugin", "preparing"}
    catalogue = (folder / "__init__.py").read_text().partition("STATES = ")[2]
    assert files == set(re.findall(r"Cause\((?:_from_cache\()?(\w+)\.", catalogue))
    assert files | {"qk_norm"} >= set(KINDS)  # which is one of the modules that can be skipped


@pytest.mark.parametrize(("cause", "fitted", "make"), FAULTS, ids=[f"{cause}-{fitted}" for cause, fitted, _ in FAULTS])
def test_a_cause_is_named_with_what_was_fitted(bench, cause, fitted, make):
    record = bench.audited(make(bench))
    assert (record["verdict"], record["cause"], fitted in record["finding"]) == ("drift", cause, True), record[
        "finding"
    ]


WHOLE_FAULTS = {
    "layout": lambda b: paged_wrongly(b.kv(), 12),
    "head_order": lambda b: b.kv()[:, :, [2, 0, 1]],
    "layer_order": lambda b: b.kv().roll(1, 0),
    "token_shift": lambda b: b.kv().roll(3, 3),
    "missing_slots": lambda b: put(b.kv(), at(..., ..., ..., slice(24, 48)), 0),
    "foreign_block": lambda b: put(b.kv(), w := at(..., ..., ..., slice(24, 48)), b.kv(b.other)[w]),
    "dtype_bits": lambda b: b.kv().half().view(torch.bfloat16),
    "scale": lambda b: put(b.kv(), at(..., 1), lambda x: x * 1.5),
    "kv_quantized": lambda b: per_token_int(b.kv(), 7),
    "rope_pairing": lambda b: put(b.kv(), at(..., 0), lambda k: k.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)),
    "rope_theta": lambda b: put(b.kv(), at(0, 0), b.kv(config=rope(rope_theta=7300.0))[0, 0]),
    "positions": lambda b: b.kv(position_ids=torch.arange(TOKENS)[None] % 27),
}


@pytest.mark.parametrize("cause", WHOLE_FAULTS)
def test_a_fault_that_begins_at_a_later_piece_is_named(bench, cause):
    later = at(..., ..., ..., slice(24, None))
    record = bench.audited(put(bench.kv(), later, WHOLE_FAULTS[cause](bench)[later]))
    assert record["cause"] == cause, record["finding"]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("rows", [at(..., ..., ..., [9, 58]), at(2, 1, ..., [9, 58])], ids=["everywhere", "one V"])
@pytest.mark.parametrize("cause", WHOLE_FAULTS)
def test_a_fault_beside_a_few_other_wrong_rows_is_named_and_so_are_they(bench, cause, rows):
    record = bench.audited(put(WHOLE_FAULTS[cause](bench), rows, lambda x: 3 * torch.randn_like(x)))
    assert (record["cause"], "except at positions 9, 58" in record["finding"]) == (cause, True), record["finding"]


def test_what_was_fitted_is_kept_as_data(bench):
    (request,) = bench.audited(bench.kv(config=rope(rope_theta=7300.0)))["requests"]
    assert request["cause"]["parameters"].items() >= {("base", 7300), ("model_base", 50000)}
    assert [statement["kind"] for statement in request["statements"]][-3:] == ["beyond", "cause", "replay"]


def test_a_setting_next_to_the_models_own_is_not_named(tiny, tmp_path):
    bench = Bench(tiny(), tmp_path, torch.float32)
    record = bench.audited(bench.kv(config={"rms_norm_eps": 1.02e-5}))
    assert (record["verdict"], record["cause"]) == ("drift", "unexplained"), record["finding"]


def test_a_fault_inside_a_layer_is_sought_before_the_first_wrong_k_and_v(bench):
    record = bench.audited(bench.kv(edit=lambda m: m.model.layers[1].mlp.down_proj.weight.data[::3].mul_(1.5)))
    assert "the MLP of layer 1 first" in record["finding"]
    assert "the MLP" not in bench.audited(OTHER_FAULTS["a bias"](bench))["finding"]


@pytest.mark.slow(inline=True)
def test_the_search_works_on_an_fp32_file_and_on_a_cache_that_waits_on_disk(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 0)
    bench = Bench(tiny(), tmp_path, torch.float32)
    assert "search failed" not in bench.audited(OTHER_FAULTS["a wrong weight"](bench))["finding"]
    assert bench.audited(bench.kv(edit=quantize_inside))["cause"] == "kv_quantized"


def test_a_cause_that_raises_costs_no_other(bench, monkeypatch):
    def fail(_clues):
        raise MemoryError("no room")

    monkeypatch.setattr(causes, "CATALOGUE", (causes.Cause(fail), *causes.CATALOGUE, causes.Cause(fail)))
    assert bench.audited(bench.kv()[:, :, [2, 0, 1]])["cause"] == "head_order"
    assert "Part of the search failed: MemoryError" in bench.audited(-bench.kv())["finding"]


def test_a_file_whose_positions_start_later_is_replayed_from_there(tiny, tmp_path):
    bench = Bench(tiny(), tmp_path, torch.float32)
    record = bench.audited(bench.kv(position_ids=torch.arange(TOKENS)[None] + 7))
    assert (record["verdict"], record["cause"], record["tokens_equal"]) == ("drift", "positions", True)
    assert "Differs at" not in record["finding"]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("name", OTHER_FAULTS)
def test_any_other_fault_is_drift_without_a_name_and_with_its_place(bench, name):
    record = bench.audited(OTHER_FAULTS[name](bench))
    assert (record["verdict"], record["cause"]) == ("drift", "unexplained"), record["finding"]
    assert "first exceeds rounding in layer" in record["finding"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_healthy_dump_passes_in_any_float_type(bench, dtype):
    assert bench.audited(bench.kv(config={"attn_implementation": "eager"}).to(dtype))["verdict"] == "noise"


def test_an_fp32_cell_looks_beneath_the_bf16_floor(tiny, tmp_path):
    coarse, fine = (Bench(tiny(), tmp_path, dtype) for dtype in (torch.bfloat16, torch.float32))
    assert coarse.audited(coarse.kv(config={"rms_norm_eps": 1e-6}))["verdict"] == "noise"
    assert "rms_norm_eps: it uses 1e-06" in fine.audited(fine.kv(config={"rms_norm_eps": 1e-6}))["finding"]


def test_a_file_coarser_than_its_claim_is_told_so(tiny, tmp_path):
    bench = Bench(tiny(), tmp_path, torch.float32)
    assert "stored as bfloat16, which is coarser" in bench.audited(bench.kv().bfloat16())["finding"]


def test_a_cache_that_is_not_finite_has_a_ratio_that_is_not(bench):
    (ratio,) = bench.audited(put(bench.kv(), (1, 0, 0, 5), torch.nan))["requests"][0]["ratios"]
    assert (ratio["name"], ratio["ratio"]) == ("slot", None)


def test_qwen3_without_its_norms_and_a_window_off_by_one_are_named(tiny, tmp_path):
    def skip(module):
        for layer in module.model.layers:
            layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()

    qwen, mistral = Bench(tiny("qwen3"), tmp_path), Bench(tiny("mistral"), tmp_path)
    assert qwen.audited(qwen.kv(edit=skip))["cause"] == "qk_norm"
    assert "sliding_window: it uses 13" in mistral.audited(mistral.kv(config={"sliding_window": 13}))["finding"]


def test_learned_positions_are_fitted_too(tiny, tmp_path):
    bench = Bench(tiny("gpt2"), tmp_path)
    assert "token 0 has position 5" in bench.audited(bench.kv(position_ids=torch.arange(TOKENS)[None] + 5))["finding"]


@pytest.mark.slow
def test_on_smollm2_subtle_faults_are_named_and_flat_noise_is_no_foreign_block(tmp_path):
    def to_bf16(module):
        module.model.rotary_emb.inv_freq = module.model.rotary_emb.inv_freq.bfloat16().float()

    torch.manual_seed(0)
    bench, block = Bench(SMOLLM2, tmp_path), at(17, ..., ..., slice(32, 48))
    healthy = bench.kv()
    assert bench.audited(put(healthy, block, bench.kv(bench.other)[block]))["cause"] == "foreign_block"
    flat = put(healthy, block, lambda x: torch.randn_like(x) * x.float().std((1, 2, 3), keepdim=True).to(x.dtype))
    assert bench.audited(flat)["cause"] == "unexplained"
    assert "in K and V of every layer" in bench.audited(per_token_int(healthy, 127))["finding"]
    assert bench.audited(bench.kv(edit=to_bf16))["cause"] == "rope_precision"
    assert "a window of 64" in bench.audited(bench.seeing(lambda q, k: (k <= q) & (q - k < 64)))["finding"]
