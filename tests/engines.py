"""Engines with a fault that an option chooses: the NumPy template, and stock transformers with no adapter code."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import engine as template


class Faulty(template.Engine):
    """`fault` is in layer `layer`. With `needs`, only prompts of at least that many tokens meet it."""

    def __init__(self, model, width, block_size, fault=None, layer=1, needs=0):
        super().__init__(model, width, block_size)
        self.fault, self.layer, self.needs, self.at, self.length = fault, layer, needs, None, 0
        self.healthy_attend, self.attend = self.attend, self._attend
        own, weights = f"model.layers.{layer}", self.weights
        if fault == "transposed":
            weights[f"{own}.self_attn.o_proj.weight"] = weights[f"{own}.self_attn.o_proj.weight"].T
        if fault == "swapped":
            gate, up = (f"{own}.mlp.{name}_proj.weight" for name in ("gate", "up"))
            weights[gate], weights[up] = weights[up], weights[gate]
        if fault == "plus_one":
            weights[f"{own}.post_attention_layernorm.weight"] += 1
        if fault == "shard":
            weights[f"{own}.mlp.down_proj.weight"][: self.config["hidden_size"] // 4] = 0
        if fault == "int8":
            weight = weights[f"{own}.mlp.up_proj.weight"]
            step = np.abs(weight).max() / 127
            weight[:] = np.rint(weight / step) * step
        if fault == "neighbour":
            weights[f"{own}.mlp.down_proj.weight"] = weights[f"model.layers.{layer + 1}.mlp.down_proj.weight"]
        if fault == "tied":
            del weights["lm_head.weight"]

    def _prefill(self, ids):
        self.length = len(ids)
        return super()._prefill(ids)

    def _is(self, fault):
        return self.fault == fault and self.at == self.layer and self.length >= self.needs

    def _attention(self, x, layer, cache, positions):
        self.at = layer
        return super()._attention(x, layer, cache, positions)

    def _attend(self, query, blocks, positions):
        if self._is("tiled"):
            blocks = [np.tile(block, (1, len(query) // block.shape[1], 1, 1)) for block in blocks]
        if self._is("capped"):
            scores, value = template.scores_and_values(query, np.concatenate(blocks, 2), 0, positions)
            weights = np.where(np.isinf(scores), 0, np.exp(np.tanh(scores)))
            return weights / weights.sum(-1, keepdims=True) @ value
        return self.healthy_attend(query * (1.25 if self._is("scale") else 1), blocks, positions)

    def _silu(self, x):
        return np.maximum(x, 0) if self._is("relu") else super()._silu(x)


class CacheOnly(Faulty):
    def generate(self, prompts, steps):
        return super().generate(prompts, steps)


class Stock:
    """It has no cache, so each step computes the whole sequence again, behind two pads."""

    def __init__(self, model, fault=None, log=None):
        import torch
        from transformers import AutoModelForCausalLM

        self.model, self.log = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16), log
        if fault:
            self.model.model.layers[1].mlp.act_fn = torch.nn.GELU()

    def generate(self, prompts, steps):
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(f"{len(prompts)} {bool(self.model.lm_head._forward_hooks)}\n")
        return [self._one(ids, steps) for ids in prompts]

    def _one(self, ids, steps):
        import torch

        rows = []
        for _ in range(steps):
            fed = torch.tensor([[0, 0, *ids, *(int(row.argmax()) for row in rows)]])
            columns = torch.arange(fed.shape[1])[None]
            with torch.no_grad():
                output = self.model(fed, attention_mask=(columns > 1).long(), position_ids=(columns - 2).clamp(min=0))
            rows.append(output.logits[0, -1])
        return {"output_ids": [int(row.argmax()) for row in rows], "logits": torch.stack(rows)}
