"""A producer for `prefill=command`. It needs no driftmatrix, so it can live in an SDK's own container.

    driftmatrix bringup prefill=command 'prefill.command=[python,examples/prefill_command.py]'

Replace the two lines that load and run the model with your device's own.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, DynamicCache

request_path, kv_path = sys.argv[-2:]
request = json.loads(Path(request_path).read_text())
ids = torch.tensor(request["input_ids"])
dtype = {"fp16": torch.float16, "fp32": torch.float32}.get(request["precision"], torch.bfloat16)

model = AutoModelForCausalLM.from_pretrained(request["model"], revision=request["revision"], dtype=dtype)
with torch.no_grad():  # the fourth argument is the cache, whose name depends on transformers' version
    logits = model(ids[None], None, None, cache := DynamicCache(), logits_to_keep=1).logits

tensors = {"input_ids": ids, "last_logits": logits[0, -1]}
for index, layer in enumerate(cache.layers):  # [kv_heads, tokens, head_dim], K after RoPE
    tensors[f"layers.{index}.key"] = layer.keys[0].contiguous()
    tensors[f"layers.{index}.value"] = layer.values[0].contiguous()
save_file(tensors, kv_path, {"format": "driftmatrix-kv", "version": "1", "model": request["model"]})
