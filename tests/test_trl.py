"""A real GRPO step of TRL on SmolLM2 with a LoRA adapter, saved by the example and then audited."""

import peft
import pytest
import torch

from tests import rl
from tests.cells import SMOLLM2, cli, live_rows

pytestmark = pytest.mark.engines

QUESTIONS = ["Name a river, and say where it is.", "Why is the sky blue on a clear day, and red in the evening?"]


def rollouts(prompts, trainer):
    """transformers' `generate` stands in for vLLM. Like vLLM by default, it reports logprobs before the temperature."""
    tokenizer = trainer.processing_class
    given = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, padding_side="left", return_tensors="pt"
    )
    settings = {"do_sample": True, "temperature": 0.7, "top_k": 0, "max_new_tokens": 40, "use_cache": True}
    made = trainer.model.generate(**given, **settings, output_logits=True, return_dict_in_generate=True)
    outputs = made.sequences[:, given["input_ids"].shape[1] :]
    logprobs = torch.stack(made.logits, 1).float().log_softmax(-1).gather(2, outputs[..., None])[..., 0]
    ends = [[*row, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1 for row in outputs.tolist()]
    return {
        "prompt_ids": [
            row[mask.bool()].tolist() for row, mask in zip(given["input_ids"], given["attention_mask"], strict=True)
        ],
        "completion_ids": [row[:end].tolist() for row, end in zip(outputs, ends, strict=True)],
        "logprobs": [row[:end].tolist() for row, end in zip(logprobs, ends, strict=True)],
    }


def test_a_grpo_step_is_saved_and_the_samplers_raw_logprobs_are_named(tmp_path):
    import datasets
    import trl

    from examples.trl_rollouts import SavingTrainer

    adapter = rl.save_adapter(SMOLLM2, tmp_path / "adapter", 0.003)
    model = peft.PeftModel.from_pretrained(rl.load(SMOLLM2, torch.bfloat16), adapter, is_trainable=True)
    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 40, "max_steps": 1}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    SavingTrainer(
        model,
        reward_funcs=lambda completions, **_: [float(len(one[0]["content"])) for one in completions],
        args=trl.GRPOConfig(str(tmp_path), temperature=0.7, **sizes, **plain),
        train_dataset=datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": one}]} for one in QUESTIONS]),
        rollout_func=rollouts,
    ).train()
    done = cli("traces", tmp_path / "rollouts.jsonl", f"model={adapter}", f"out={tmp_path / 'out'}")
    found = {
        row["cell"]["side"]: (row["cause"] or row["verdict"], row["batch"]["temperature"])
        for row in live_rows(tmp_path / "out")
    }
    assert found == {"rollout": ("sampling", 1), "trainer": ("noise", 0.7)}, done.stdout
