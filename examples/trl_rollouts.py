"""A TRL GRPO trainer that saves its first batch of rollouts, which the weights that it started from have made.

Then: driftmatrix traces OUTPUT_DIR/rollouts.jsonl model=MODEL
"""

from pathlib import Path

import torch
from trl import GRPOTrainer

import driftmatrix


class SavingTrainer(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        if self.state.global_step == 0:
            ids, mask = (
                torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask")
            )
            with torch.no_grad():
                trained = self._get_per_token_logps_and_entropies(
                    self.model, ids, mask, batch["completion_ids"].shape[1]
                )[0]
            driftmatrix.write_rollouts(
                Path(self.args.output_dir, "rollouts.jsonl"),
                prompt_ids=batch["prompt_ids"],
                prompt_mask=batch["prompt_mask"],
                output_ids=batch["completion_ids"],
                loss_mask=batch["completion_mask"] * batch.get("tool_mask", 1),
                logprobs=batch.get("sampling_per_token_logps"),  # which TRL has with vLLM or a rollout function
                trainer_logprobs=trained,
                step=self.state.global_step,
            )
        return batch
