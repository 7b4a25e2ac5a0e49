"""A small Llama engine in NumPy, with a paged KV cache. Copy it as the template for an adapter of your own.

    driftmatrix boundaries engine=examples/engine.py:Engine
    driftmatrix -m engine=examples/engine.py:Engine precision=fp32 engine.options.kernel=flash,naive

driftmatrix needs only `Engine.__init__` and `Engine.generate`. This one computes in FP32, and imports neither torch nor
driftmatrix.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np


class Engine:
    shown = None

    def __init__(self, model, width, block_size, kernel="flash"):
        """`model`, `width` and `block_size` are the cell's keys. `kernel` is ours: `engine.options.kernel`."""
        self.config = json.loads(Path(model, "config.json").read_bytes())
        self.weights = dict(item for path in Path(model).glob("*.safetensors") for item in read_weights(path))
        self.width, self.block_size, self.attend = width, block_size, {"flash": flash, "naive": naive}[kernel]
        self.dim = self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"]
        base = self.config.get("rope_theta") or self.config["rope_parameters"]["rope_theta"]
        self.frequencies = (base ** -(np.arange(0, self.dim, 2) / self.dim)).astype(np.float32)

    def generate(self, prompts, steps, activations=False):
        """Greedy, and on past an end token. Only `output_ids` is required; the rest is more evidence.

        `activations` is optional. If you name it, it is true when driftmatrix wants one prompt's inner tensors.
        """
        self.shown = defaultdict(list) if activations else None
        answers = [self._decode(*self._prefill(ids), steps) for ids in prompts]
        if activations:
            answers[0]["activations"] = {name: np.concatenate(parts, -2) for name, parts in self.shown.items()}
        self.shown = None
        return answers

    def prefill(self, prompts):
        """Optional: the prefill alone."""
        return [{"kv": cache.layers(), "logits": logits} for cache, logits in map(self._prefill, prompts)]

    def resume(self, prompts, caches, steps):
        """Optional: as `generate`, from caches that hold every token of a prompt but the last."""
        answers = []
        for ids, given in zip(prompts, caches, strict=True):
            cache = self._new_cache()
            for layer, (key, value) in enumerate(given):
                cache.append(layer, key, value)
            answers.append(self._decode(cache, self._forward(ids[-1:], cache), steps))
        return answers

    def _new_cache(self):
        return Cache(self.config["num_hidden_layers"], self.block_size)

    def _prefill(self, ids):
        cache, width = self._new_cache(), self.width or len(ids)
        for start in range(0, len(ids), width):
            logits = self._forward(ids[start : start + width], cache)
        return cache, logits

    def _decode(self, cache, first_logits, steps):
        logits = [first_logits]
        while len(logits) < steps:
            logits.append(self._forward([logits[-1].argmax()], cache))
        return {"output_ids": np.argmax(logits, -1), "logits": np.stack(logits), "kv": cache.layers()}

    def _forward(self, ids, cache):
        """Runs `ids` after what `cache` holds, and returns the logits at the last of them."""
        positions = np.arange(len(ids)) + cache.lengths[0]
        x = self._show("embedded", self.weights["model.embed_tokens.weight"][ids])
        for layer in range(self.config["num_hidden_layers"]):
            x = self._show(f"mid{layer}", x + self._attention(x, layer, cache, positions))
            x = self._show(f"out{layer}", x + self._mlp(x, layer))
        head = "lm_head" if "lm_head.weight" in self.weights else "model.embed_tokens"
        return self._linear(self._norm(x[-1], "model.norm"), head)

    def _attention(self, x, layer, cache, positions):
        own = f"model.layers.{layer}"
        normed = self._show(f"attn_in{layer}", self._norm(x, f"{own}.input_layernorm"))
        query, key, value = (
            self._show(f"{n}{layer}", self._heads(self._linear(normed, f"{own}.self_attn.{n}_proj"))) for n in "qkv"
        )
        cache.append(layer, self._rope(key, positions), value)
        mixed = self.attend(self._rope(query, positions) * self.dim**-0.5, cache.blocks(layer), positions)
        merged = self._show(f"heads{layer}", mixed).transpose(1, 0, 2).reshape(len(x), -1)
        return self._show(f"attn_out{layer}", self._linear(merged, f"{own}.self_attn.o_proj"))

    def _mlp(self, x, layer):
        own = f"model.layers.{layer}"
        normed = self._show(f"ffn_in{layer}", self._norm(x, f"{own}.post_attention_layernorm"))
        gate, up = (self._show(f"{n}{layer}", self._linear(normed, f"{own}.mlp.{n}_proj")) for n in ("gate", "up"))
        gated = self._show(f"gated{layer}", self._silu(gate) * up)
        return self._show(f"ffn_out{layer}", self._linear(gated, f"{own}.mlp.down_proj"))

    def _show(self, name, x):
        """Any names will do, and `[tokens, width]` or `[heads, tokens, head_dim]` alike."""
        if self.shown is not None:
            self.shown[name].append(x)
        return x

    def _silu(self, x):
        return x * np.exp(-np.logaddexp(0, -x))

    def _linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T

    def _norm(self, x, name):
        size = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / size * self.weights[f"{name}.weight"]

    def _heads(self, x):
        return x.reshape(len(x), -1, self.dim).transpose(1, 0, 2)

    def _rope(self, x, positions):
        angles = positions[:, None].astype(np.float32) * self.frequencies
        (first, second), cos, sin = np.split(x, 2, -1), np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Cache:
    """One request's K and V, in blocks of `[2, kv_heads, block_size, head_dim]`."""

    def __init__(self, layers, block_size):
        self.tables, self.lengths, self.block_size = [[] for _ in range(layers)], [0] * layers, block_size

    def append(self, layer, key, value):
        for token in np.stack([key, value]).transpose(2, 0, 1, 3):
            slot = self.lengths[layer] % self.block_size
            if slot == 0:
                self.tables[layer].append(np.zeros((2, len(key), self.block_size, key.shape[-1]), np.float32))
            self.tables[layer][-1][:, :, slot] = token
            self.lengths[layer] += 1

    def blocks(self, layer):
        """The written part of each block."""
        return [block[:, :, : self.lengths[layer] - n * self.block_size] for n, block in enumerate(self.tables[layer])]

    def layers(self):
        """As driftmatrix wants it: for each layer K and V as `[kv_heads, tokens, head_dim]`, with K after RoPE."""
        return [tuple(np.concatenate(self.blocks(layer), 2)) for layer in range(len(self.tables))]


def scores_and_values(query, block, start, positions):
    key, value = np.repeat(block, len(query) // block.shape[1], axis=1)
    seen = np.arange(start, start + key.shape[1]) <= positions[:, None]
    return np.where(seen, query @ key.transpose(0, 2, 1), -np.inf), value


def naive(query, blocks, positions):
    """One softmax over all of the cache."""
    scores, value = scores_and_values(query, np.concatenate(blocks, 2), 0, positions)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ value


def flash(query, blocks, positions):
    """The same a block at a time, with a running maximum and a running sum."""
    top, total, mixed, start = np.float32(-np.inf), 0, 0, 0
    for block in blocks:
        scores, value = scores_and_values(query, block, start, positions)
        higher = np.maximum(top, scores.max(-1, keepdims=True))
        weights, fade = np.exp(scores - higher), np.exp(top - higher)
        total, mixed = total * fade + weights.sum(-1, keepdims=True), mixed * fade + weights @ value
        top, start = higher, start + block.shape[2]
    return mixed / total


def read_weights(path):
    """Each tensor of a safetensors file in FP32. The library would need torch for BF16, which is FP32's upper half."""
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int(data[:8].view("<u8")[0])
    for name, entry in json.loads(bytes(data[8:start])).items():
        if name != "__metadata__":
            raw = np.array(data[start:][slice(*entry["data_offsets"])])
            if entry["dtype"] == "BF16":
                raw = raw.view("<u2").astype("<u4") << 16
            yield name, raw.view("<f2" if entry["dtype"] == "F16" else "<f4").astype(np.float32).reshape(entry["shape"])
