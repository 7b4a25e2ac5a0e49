"""Adapters from peft, and rollouts from stock transformers, saved as RL frameworks save them.

The sampler decodes step by step with a cache, and the trainer scores each sequence in one pass. No code here is shared
with the product.
"""

import json
from pathlib import Path

import gguf
import peft
import torch
from safetensors.torch import load_file
from transformers import DynamicCache, TopKLogitsWarper, TopPLogitsWarper

from tests.cells import load
from tools.write_gguf import head_dim, pair_adjacent


def save_adapter(base, folder, size=0.05, seed=0, **options):
    """A LoRA adapter whose every trained tensor has moved by noise of this size."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 16, "target_modules": "all-linear", **options})
    model = peft.get_peft_model(load(base), config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(size * torch.randn_like(weight) if weight.requires_grad else 0)
    model.save_pretrained(folder)
    return str(folder)


def adapted(base, adapter, dtype=torch.bfloat16):
    return peft.PeftModel.from_pretrained(load(base, dtype), adapter, torch_device="cpu").eval()


def save_moved(base, folder, share, seed=1, dtype=torch.bfloat16):
    """The checkpoint with each matrix moved by this share of its own size, as by a step of training."""
    torch.manual_seed(seed)
    model = load(base)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.ndim > 1):
            weight.add_(share * weight.std() * torch.randn_like(weight))
    model.to(dtype).save_pretrained(folder)
    return str(folder)


def processed(logits, temperature=1.0, top_k=None, top_p=None):
    scores = logits.float() / temperature
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return (TopPLogitsWarper(top_p)(None, scores) if top_p else scores).log_softmax(-1)


def random_prompts(count, length=24, vocab=256, seed=0):
    return torch.randint(vocab, (count, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def sample(model, prompts, steps=32, sampler=None, reported=None, prefix=None, tool=(), seed=0):
    """Rollouts as lines of a plain log. `reported` are the settings of the logprobs, by default the sampler's.

    `prefix` is another model, and how many tokens it prefills. The output positions in `tool` are not sampled.
    """
    sampler = {"temperature": 0.7} if sampler is None else sampler
    generator, cache, fed = torch.Generator().manual_seed(seed), DynamicCache(), prompts
    if prefix:
        prefix[0](prompts[:, : prefix[1]], cache=cache)
        fed = prompts[:, prefix[1] :]
    tokens, logprobs = [], []
    for step in range(steps):
        logits = model(fed, cache=cache, logits_to_keep=1).logits[:, -1]
        fed = processed(logits, **sampler).exp().multinomial(1, generator=generator)
        own = processed(logits, **(sampler if reported is None else reported)).gather(1, fed)
        fed, own = (torch.randint(200, fed.shape, generator=generator), own * 0) if step in tool else (fed, own)
        tokens.append(fed), logprobs.append(own)
    mask = [int(step not in tool) for step in range(steps)]
    rows = zip(prompts.tolist(), torch.cat(tokens, 1).tolist(), torch.cat(logprobs, 1).tolist(), strict=True)
    return [
        {"id": f"r{number}", "prompt_ids": prompt, "output_ids": output, "logprobs": own, "loss_mask": mask}
        for number, (prompt, output, own) in enumerate(rows)
    ]


@torch.no_grad()
def train(model, lines, settings=None, pack=1, shift=0, process=processed):
    """The lines with the trainer's logprobs. With `pack`, so many sequences share a row under one causal mask."""
    settings, scored = {"temperature": 0.7} if settings is None else settings, []
    for start in range(0, len(lines), pack):
        group = lines[start : start + pack]
        sequences = [torch.tensor(line["prompt_ids"] + line["output_ids"]) for line in group]
        ids, positions = torch.cat(sequences)[None], torch.cat([torch.arange(len(one)) for one in sequences])[None]
        logits = model(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits[0]
        for line, own, rows in zip(group, sequences, logits.split(list(map(len, sequences))), strict=True):
            values = process(rows.roll(1 - shift, 0), **settings).gather(1, own[:, None])[:, 0]
            scored.append({**line, "trainer_logprobs": values[len(line["prompt_ids"]) :].tolist()})
    return scored


def write_log(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def _whole(line, name, fill):
    return [fill] * len(line["prompt_ids"]) + line[name]


def write_prime(folder, lines, step=3):
    entries = [
        {
            **{"schema_version": 1, "step": step, "rank": 0, "micro_step": number // 4},
            **{"micro_sequence_idx": number % 4, "export_sequence_idx": number, "env_name": "math"},
            "token_ids": line["prompt_ids"] + line["output_ids"],
            "loss_mask": list(map(bool, _whole(line, "loss_mask", 0))),
            "inference_logprobs": _whole(line, "logprobs", 0.0),
            "trainer_logprobs": _whole(line, "trainer_logprobs", None),
            "prob_delta": _whole(line, "logprobs", None),
        }
        for number, line in enumerate(lines)
    ]
    return [write_log(Path(folder, "token_exports", f"step_{step}", "rank_0.jsonl"), entries)]


def write_nemo(folder, lines, step=3):
    entries = [
        {
            "token_ids": [line["prompt_ids"] + line["output_ids"] + [0] * 5],
            "token_loss_mask": [_whole(line, "loss_mask", 0) + [0] * 5],
            "generation_logprobs": [_whole(line, "logprobs", 0.0) + [0.0] * 5],
            "prev_logprobs": [_whole(line, "trainer_logprobs", 0.0) + [-7.0] * 5],
            **{"sample_loss_mask": [1.0], "input_lengths": [len(_whole(line, "loss_mask", 0))]},
            **{"content": [["a", "b"]], "rewards": [0.0], "idx": number},
        }
        for number, line in enumerate(lines)
    ]
    return [write_log(Path(folder, f"train_data_step{step}.jsonl"), entries)]


def write_slime(folder, lines, step=3, **more):
    rollouts = [
        {
            **{"group_index": 0, "index": 100 * step + number, "prompt": "", "status": "completed"},
            **{"tokens": line["prompt_ids"] + line["output_ids"], "response_length": len(line["output_ids"])},
            **{"loss_mask": line["loss_mask"], "rollout_log_probs": line["logprobs"], "weight_versions": [str(step)]},
            **more,
        }
        for number, line in enumerate(lines)
    ]
    trained = [
        {"sample_index": 100 * step + number, "log_probs": torch.tensor(line["trainer_logprobs"])}
        for number, line in enumerate(lines)
    ]
    paths = [Path(folder, f"{name}_{step}.pt") for name in ("data", "train")]
    for path, samples in zip(paths, (rollouts, trained[::-1]), strict=True):
        torch.save({"rollout_id": step, "samples": samples}, path)
    return list(map(str, paths))


def write_gguf_adapter(adapter, out, config):
    """A Llama adapter as llama.cpp loads it. `config` is the base's config.json."""
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, peft.LoraConfig.from_pretrained(adapter).lora_alpha)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, tensor in load_file(Path(adapter, "adapter_model.safetensors")).items():
        path, factor = key.removeprefix("base_model.model.").removesuffix(".weight").split(".lora_")
        if factor == "B" and path.endswith(("q_proj", "k_proj")):
            tensor = pair_adjacent(tensor, head_dim(config))
        writer.add_tensor(f"{names.get_name(path)}.weight.lora_{factor.lower()}", tensor.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(out)
