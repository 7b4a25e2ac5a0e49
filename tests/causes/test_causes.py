"""Dumps made with transformers and torch alone, so that no fault shares code with the fit that must find it."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import DynamicCache

from driftmatrix import causes
from driftmatrix.selftest.faults import KINDS
from tests.cells import SMOLLM2, audit, load, plain_pass, session

TOKENS = 70


class Bench:
    def __init__(self, model, folder, dtype=torch.bfloat16):
        self.model, self.folder, self.dtype = model, folder, dtype
        encode = session(model).tokenizer.encode
        self.ids = encode(
            "The ferry left at dawn with 214 crates of pears, a piano, and a doctor who hated boats. " * 5
        )[:TOKENS]
        self.other = encode("for row in table: total += row.price * row.count  # sum up; print(total) " * 9)[:TOKENS]

    def kv(self, ids=None, edit=None, config=None, **arguments):
        """`[layers, 2, heads, tokens, dim]`"""
        module = load(self.model, self.dtype, **config or {})
        if edit:
            edit(module)
        return torch.stack([torch.stack(layer) for layer in plain_pass(module, ids or self.ids, **arguments)[1]])

    def seeing(self, visible):
        q, k = torch.arange(TOKENS)[:, None], torch.arange(TOKENS)
        return self.kv(attention_mask=torch.where(visible(q, k), 0, -1e30).to(self.dtype).expand(1, 1, TOKENS, TOKENS))

    def audited(self, kv, **keys):
        tensors = {
            f"layers.{i}.{name}": kv[i, side].clone().contiguous()
            for i in range(len(kv))
            for side, name in enumerate(("key", "value"))
        }
        path = self.folder / "dump.safetensors"
        save_file(
            {**tensors, "input_ids": torch.tensor(self.ids)},
            path,
            {"format": "driftmatrix-kv", "version": "1", "model": self.model},
        )
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        return audit(self.model, file=str(path), precision=precision, output=4, **keys)


def put(kv, where, values):
    kv = kv.clone()
    kv[where] = values(kv[where]) if callable(values) else values
    return kv


def at(*index):
    return tuple(slice(None) if item is ... else item for item in index)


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


FAULTS = [
    ("layout", "pages of 12 tokens", lambda b: paged_wrongly(b.kv(), 12)),
    ("layout", "pages of 70 tokens", lambda b: (kv := b.kv()).transpose(3, 4).reshape(kv.shape)),
    ("layout", "changed places", lambda b: b.kv().flip(1)),
    ("layout", "pages of", lambda b: (kv := b.kv()).permute(0, 2, 3, 1, 4).reshape(kv.shape)),
    ("head_order", "[2, 0, 1] in K and V of layer 1", lambda b: put(b.kv(), 1, lambda x: x[:, [2, 0, 1]])),
    ("head_order", "[0, 0, 0]", lambda b: b.kv()[:, :, [0, 0, 0]]),
    ("layer_order", "layer 0 holds layer 2", lambda b: b.kv().roll(1, 0)),
    ("token_shift", "3 later", lambda b: put(b.kv().roll(3, 3), at(..., ..., ..., slice(3)), 0)),
    ("token_shift", "1 earlier", lambda b: put(b.kv(), at(2, 1), lambda x: x.roll(-1, 1))),
    ("missing_slots", "V of layer 1, head 2, position 33", lambda b: put(b.kv(), (1, 1, 2, 33), 0)),
    ("missing_slots", "positions 64-69", lambda b: put(b.kv(), at(..., ..., ..., slice(64, None)), 0)),
    ("foreign_block", "positions 24-35", lambda b: put(b.kv(), w := at(1, ..., ..., slice(24, 36)), b.kv(b.other)[w])),
    ("foreign_block", "positions 16-31 hold", block_read_by_attention),
    ("dtype_bits", "BF16 bits were read as FP16", lambda b: b.kv().view(torch.float16)),
    ("dtype_bits", "FP16 bits were read as BF16", lambda b: b.kv().half().view(torch.bfloat16)),
    ("scale", "scaled by 0.37", lambda b: put(b.kv().float(), at(..., 0, 1), lambda x: x * 0.3705)),
    ("kv_quantized", "256 values", lambda b: b.kv().to(torch.float8_e5m2)),
    ("kv_quantized", "256 values", lambda b: b.kv(edit=quantize_inside)),
    ("kv_quantized", "INT4", lambda b: per_token_int(b.kv(), 7)),
    (
        "rope_pairing",
        "kv.rope=adjacent",
        lambda b: put(b.kv(), at(..., 0), lambda k: k.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)),
    ),
    ("rope_theta", "K fits base 7,300, the model has 50,000", lambda b: b.kv(config=rope(rope_theta=7300.0))),
    ("rope_theta", "scaling by 2.5", lambda b: b.kv(config=rope(rope_type="linear", factor=2.5))),
    ("positions", "token 27 has position 0", lambda b: b.kv(position_ids=torch.arange(TOKENS)[None] % 27)),
    ("positions", "token 0 has position 301", lambda b: b.kv(position_ids=torch.arange(TOKENS)[None] + 301)),
    ("positions", "6 pads on the left were counted", lambda b: b.kv([257] * 6 + b.ids)[:, :, :, 6:]),
    ("norm_epsilon", "epsilon 0.003, the model has 1e-05", lambda b: b.kv(config={"rms_norm_eps": 0.003})),
    ("mask", "no causal mask", lambda b: b.seeing(lambda q, k: k >= 0)),
    ("mask", "window of 23", lambda b: b.seeing(lambda q, k: (k <= q) & (k > q - 23))),
    ("mask", "inside pieces of 20", lambda b: b.seeing(lambda q, k: k // 20 <= q // 20)),
    ("mask", "9 pads", visible_pads),
    (
        "overflow",
        "layer 1 K, head 0, position 5",
        lambda b: put(b.kv(), at(slice(1, None), ..., ..., slice(5, None)), torch.inf),
    ),
    ("prompt_ids", "[256] added", lambda b: b.kv([256, *b.ids[:-1]])),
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
    "a wrong weight": lambda b: b.kv(edit=lambda m: m.model.layers[0].mlp.down_proj.weight.data.mul_(1.3)),
    "frequencies in FP8": lambda b: b.kv(edit=round_frequencies),
    "no RoPE": lambda b: b.kv(position_ids=torch.zeros(1, TOKENS, dtype=torch.long)),
    "two faults": lambda b: put(b.kv()[:, :, [1, 0, 2]], at(..., 1), lambda x: x * 2),
}


@pytest.fixture
def bench(tiny, tmp_path):
    torch.manual_seed(0)
    return Bench(tiny(), tmp_path)


def test_every_cause_is_registered_and_planted_by_the_self_test():
    files = {path.stem for path in Path(causes.__file__).parent.glob("*.py") if "\ndef in_" in path.read_text()}
    assert files == set(causes.CAUSES) == set(KINDS)


@pytest.mark.parametrize(("cause", "fitted", "make"), FAULTS, ids=[f"{cause}-{fitted}" for cause, fitted, _ in FAULTS])
def test_a_cause_is_named_with_what_was_fitted(bench, cause, fitted, make):
    record = bench.audited(make(bench))
    assert (record["verdict"], record["cause"], fitted in record["finding"]) == ("drift", cause, True), record[
        "finding"
    ]


@pytest.mark.parametrize("name", OTHER_FAULTS)
def test_any_other_fault_is_drift_without_a_name_and_with_its_place(bench, name):
    record = bench.audited(OTHER_FAULTS[name](bench))
    assert (record["verdict"], record["cause"]) == ("drift", "unexplained"), record["finding"]
    assert "first leaves the floor in layer" in record["finding"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_healthy_dump_passes_in_any_float_type(bench, dtype):
    assert bench.audited(bench.kv(config={"attn_implementation": "eager"}).to(dtype))["verdict"] == "noise"


def test_an_fp32_cell_looks_beneath_the_bf16_floor(tiny, tmp_path):
    coarse, fine = (Bench(tiny(), tmp_path, dtype) for dtype in (torch.bfloat16, torch.float32))
    assert coarse.audited(coarse.kv(config={"rms_norm_eps": 1e-6}))["verdict"] == "noise"
    assert (
        "norm_epsilon: the norms fit epsilon 1e-06" in fine.audited(fine.kv(config={"rms_norm_eps": 1e-6}))["finding"]
    )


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
    assert "window of 13" in mistral.audited(mistral.kv(config={"sliding_window": 13}))["finding"]


def test_learned_positions_are_fitted_too(tiny, tmp_path):
    bench = Bench(tiny("gpt2"), tmp_path)
    assert "token 0 has position 5" in bench.audited(bench.kv(position_ids=torch.arange(TOKENS)[None] + 5))["finding"]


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
