"""Stock transformers as an engine, or as the writer of a log: healthy, as a mixture of precisions, or with a fault.

It imports nothing of driftmatrix.
"""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask


def _attention(dtype, cache_only, module, query, key, value, *given, **named):
    if cache_only:
        return sdpa_attention_forward(module, query, *(x.to(dtype).to(query) for x in (key, value)), *given, **named)
    mixed, _ = sdpa_attention_forward(module, *(x.to(dtype) for x in (query, key, value)), *given, **named)
    return mixed.to(query), None


KERNELS = {
    "bf16_attention": (torch.bfloat16, False),
    "fp16_attention": (torch.float16, False),
    "fp8_cache": (torch.float8_e4m3fn, True),
}
for _name, _how in KERNELS.items():
    AttentionInterface.register(_name, partial(_attention, *_how))
    AttentionMaskInterface.register(_name, sdpa_mask)


def quantized(weight, way):
    """`Q4_0` and its kin are llama.cpp's own code."""
    if way == "fp8":
        scale = weight.float().abs().max() / 448
        return (weight.float() / scale).to(torch.float8_e4m3fn).float() * scale
    if way.startswith("int8"):
        scale = weight.float().abs().amax(1, keepdim=True) / 127
        levels = weight.float() / scale
        return (levels.bfloat16().float() if way == "int8_in_bf16" else levels).round() * scale
    from gguf import GGMLQuantizationType, quants

    kind = GGMLQuantizationType[way]
    return torch.from_numpy(quants.dequantize(quants.quantize(weight.float().numpy(), kind), kind))


@torch.no_grad()
def built(folder, dtype, mixture=None, scale=1.0, nudge=0.0, layer=None, weights=None, config=None):
    """`scale` is a factor on the attention scale. `nudge` adds that share of noise to the MLP's last matrix."""
    kernel = {"attn_implementation": mixture} if mixture in KERNELS else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype), **kernel, **config or {}).eval()
    noise = torch.Generator().manual_seed(0)
    for number, block in enumerate(model.model.layers):
        for part in block.modules():
            if weights and isinstance(part, torch.nn.Linear):
                part.weight.copy_(quantized(part.weight, weights))
        if layer in (None, number) and scale != 1:
            block.self_attn.scaling *= scale
        if layer in (None, number) and nudge:
            weight = block.mlp.down_proj.weight
            weight += nudge * weight.float().std() * torch.randn(weight.shape, generator=noise)
    if head := {"fp32_head": torch.float32, "bf16_head": torch.bfloat16}.get(mixture):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.to(head))
        model.lm_head.register_forward_pre_hook(lambda _head, given: given[0].to(head))
    return model


@torch.no_grad()
def decoded(model, ids, steps, mixture=None):
    """Greedy ids, their logits, and the cache."""
    cache, fed, rows = DynamicCache(), list(ids), []
    for step in range(steps):
        narrow = mixture == "autocast" or (mixture == "bf16_decoder" and step)
        with torch.autocast("cpu", torch.bfloat16) if narrow else nullcontext():
            rows.append(model(torch.tensor([fed]), cache=cache).logits[0, -1].float())
        fed = [int(rows[-1].argmax())]
    return [int(row.argmax()) for row in rows], torch.stack(rows), cache


def as_logprobs(tokens, logits, top, digits=None):
    """With `top=0`, only the chosen token's."""
    logprobs = logits.log_softmax(-1).double()
    logprobs = logprobs.round(decimals=digits) if digits else logprobs
    if not top:
        return {"output_ids": tokens, "logprobs": logprobs[range(len(tokens)), tokens].tolist()}
    best = logprobs.topk(top)
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return {"output_ids": tokens, "top_logprobs": [dict(zip(*pair, strict=True)) for pair in pairs]}


def logged(folder, path, dtype, top=20, digits=None, prompts=None, steps=24, **how):
    model, seeded = built(folder, dtype, **how), torch.Generator().manual_seed(0)
    lines = []
    for ids in prompts or torch.randint(3, 250, (3, 40), generator=seeded).tolist():
        tokens, logits, _ = decoded(model, ids, steps, how.get("mixture"))
        lines.append(json.dumps({"prompt_ids": ids, **as_logprobs(tokens, logits, top, digits)}) + "\n")
    path.write_text("".join(lines))
    return str(path)


class Hidden:
    """It shows only logprobs. `window` replaces the model's sliding window, and `room` is its longest request."""

    def __init__(self, model, dtype="bfloat16", window=None, room=None, log=None, misread=None, **how):
        config = {"sliding_window": window} if window else dict([misread.split("=")]) if misread else None
        self._held, self._mixture = [built(model, dtype, **how, config=config)], how.get("mixture")
        self._room, self._log = room, log

    def generate(self, prompts, steps):
        if self._room and max(map(len, prompts)) + steps > self._room:
            raise ValueError(f"the prompt is too long for {self._room} tokens")
        if self._log:
            with Path(self._log).open("a") as file:
                print(len(prompts[0]), steps, bool(self._held[0].lm_head._forward_hooks), file=file)
        return [self._shown(*decoded(self._held[0], ids, steps, self._mixture)) for ids in prompts]

    def _shown(self, tokens, logits, _cache):
        return as_logprobs(tokens, logits, 20)


class Hookable(Hidden):
    def __init__(self, model, **options):
        super().__init__(model, **options)
        self.model = self._held[0]


class Chosen(Hidden):
    def _shown(self, tokens, logits, _cache):
        return as_logprobs(tokens, logits, 0)


class Ids(Hidden):
    def _shown(self, tokens, _logits, _cache):
        return {"output_ids": tokens}


class WithCache(Hidden):
    def _shown(self, tokens, logits, cache):
        return {"output_ids": tokens, "logits": logits, "kv": [(one.keys[0], one.values[0]) for one in cache.layers]}


class Named(Hidden):
    def __init__(self, model, precision):
        super().__init__(model, {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}[precision])


class Staged(Hidden):
    """It has noise in its weights in the decode steps, or else wherever a sequence has `start` tokens or more.

    With `after`, only the steps from that position on are wrong.
    """

    def __init__(self, model, start=None, after=0):
        super().__init__(model)
        healthy, noisy = self._held[0], built(model, "bfloat16", nudge=0.3)

        def either(ids, cache):
            decodes = (past := cache.get_seq_length()) > 0
            is_wrong = decodes and past >= after if start is None else past + ids.shape[1] >= start
            return (noisy if is_wrong else healthy)(ids, cache=cache)

        self._held = [either]
