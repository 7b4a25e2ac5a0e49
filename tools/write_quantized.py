"""Writes tests/quantized/checkpoints with the makers' own libraries: `python -m tools.write_quantized [NAME...]`.

Each folder holds a tiny checkpoint as its maker saved it, and `expected.safetensors`, the logits that its maker's own
layers compute from it. The libraries pin other versions than driftmatrix has, so run this in an environment of its own
with llmcompressor, gptqmodel and auto-round. tests/quantized/checkpoints/README.md has the versions.
"""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoRoundConfig, AutoTokenizer

from tests.tiny import save_tiny

FOLDER = Path(__file__).parents[1] / "tests" / "quantized" / "checkpoints"
SOURCE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
IDS = torch.arange(3, 250, 21)[None]
TEXTS = torch.randint(3, 250, (16, 64), generator=torch.Generator().manual_seed(0))


def keep(name, saved, model):
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    (FOLDER / name).mkdir(parents=True)
    for file in ("config.json", "model.safetensors"):
        shutil.copy(next(Path(saved).rglob(file)), FOLDER / name)
    with torch.no_grad():
        logits = model(IDS).logits[0].float()
    save_file({"input_ids": IDS[0], "logits": logits}, FOLDER / name / "expected.safetensors")


def compressor(scheme, source, out, smoothed=False, **more):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    data = Dataset.from_dict({"input_ids": TEXTS.tolist(), "attention_mask": torch.ones_like(TEXTS).tolist()})
    recipe = [
        *[SmoothQuantModifier()] * smoothed,
        QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"], **more),
    ]
    oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(TEXTS))
    model.save_pretrained(out, save_compressed=True)
    return AutoModelForCausalLM.from_pretrained(out, dtype=torch.bfloat16)


def gptq(source, out, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(source, QuantizeConfig(group_size=32, device="cpu", offload_to_disk=False, **settings))
    model.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in TEXTS], batch_size=1)
    model.save(out)
    return GPTQModel.load(out, device="cpu", backend=BACKEND.TORCH).model


def awq(source, out):
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.quantization import AWQConfig

    model = GPTQModel.load(
        source,
        AWQConfig(bits=4, group_size=32, sym=False, device="cpu", offload_to_disk=False),
        backend=BACKEND.TORCH_AWQ,
    )
    model.quantize(
        [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in TEXTS], backend=BACKEND.TORCH_AWQ
    )
    model.save(out)
    return GPTQModel.load(out, device="cpu", backend=BACKEND.TORCH_AWQ).model


def gptqmodel_fp8(source, out):
    from gptqmodel import GPTQModel
    from gptqmodel.quantization import FP8Config

    blocks = {r"+:.*\.1\.mlp\.": {"weight_scale_method": "block", "weight_block_size": [32, 64]}}
    model = GPTQModel.load(source, FP8Config(dynamic=blocks, device="cpu", offload_to_disk=False))
    model.quantize(None)
    model.save(out)
    return GPTQModel.load(out, device="cpu").model


def mixed(packing, bits, source, out, **settings):
    """Some modules have a group size and bits of their own."""
    own = {
        "model.layers.0.mlp.up_proj": {"group_size": 32, "bits": 4},
        "model.layers.1.self_attn.o_proj": {"group_size": 128, "bits": 4},
        "model.layers.1.mlp.down_proj": {"group_size": 32, "bits": bits},
    }
    saved = auto_round(packing, source, out, scheme="W4A16", group_size=64, layer_config=own, **settings)
    backend = AutoRoundConfig(backend="torch")
    return AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16, quantization_config=backend)


def fp8(scheme, source, out):
    return AutoModelForCausalLM.from_pretrained(auto_round("fp8", source, out, scheme=scheme), dtype=torch.bfloat16)


def auto_round(packing, source, out, **settings):
    from auto_round import AutoRound

    options = {"dataset": list(TEXTS[:, None]), "nsamples": len(TEXTS), "seqlen": TEXTS.shape[1], "device_map": "cpu"}
    tokenizer = AutoTokenizer.from_pretrained(source)
    AutoRound(source, tokenizer, iters=0, **options, **settings).quantize_and_save(out, format=packing)
    return next(Path(out).rglob("config.json")).parent


WRITERS = {
    "ct-w4a16-asym": partial(compressor, "W4A16_ASYM"),
    "ct-w8a8-smoothed": partial(compressor, "W8A8", smoothed=True),
    "ct-fp8-block": partial(compressor, "FP8_BLOCK"),
    "ct-fp8-tensor-kv": partial(
        compressor, "FP8", kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor"}
    ),
    "ct-mxfp4": partial(compressor, "MXFP4A16"),
    "gptq-act-order": partial(gptq, bits=4, desc_act=True, act_group_aware=False, sym=False),
    "awq": awq,
    "fp8-block": partial(fp8, "FP8_BLOCK"),
    "fp8-divisors": gptqmodel_fp8,
    "gptq-mixed": partial(mixed, "auto_round:auto_gptq", 8),
    "gptq-v2-mixed": partial(mixed, "auto_round", 8, sym=False),
    "awq-mixed": partial(mixed, "auto_round:auto_awq", 4, sym=False),
}

if __name__ == "__main__":
    os.cpu_count = lambda: 4  # GPTQModel does not start with fewer than three
    source = FOLDER / "source"
    if not source.is_dir():
        save_tiny(source, **SOURCE, num_key_value_heads=2)
    for name in sys.argv[1:] or WRITERS:
        with tempfile.TemporaryDirectory() as out:
            keep(name, out, WRITERS[name](str(source), out))
