"""The figures that RL frameworks print for the mismatch between the trainer's logprobs and the rollout's."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

FIGURES: dict[str, tuple[str, float | None]] = {
    "rollout_probs_diff_mean": ("verl", 0.01),
    "k3_kl": ("verl", None),
    "effective sample size": ("verl", 0.3),
    "token_mult_prob_error": ("NeMo-RL", 1.05),
    "train_rollout_logprob_abs_diff": ("slime", 0.1),
}
"""Each figure's framework, and its fixed limit there, which for the effective sample size is a lower one."""
_MOST = 20.0
"""Nats at which a difference is cut before it is exponentiated, as verl does."""


@dataclass
class Mismatch:
    _sums: Tensor = field(default_factory=lambda: torch.zeros(7, dtype=torch.float64))

    def add(self, rollout: Tensor, trainer: Tensor) -> None:
        """A token whose logprob is not finite on either side is left out."""
        finite = (trainer - rollout).isfinite()
        rollout, trainer = rollout[finite], trainer[finite]
        apart = (trainer - rollout).clamp(-_MOST, _MOST)
        terms = (trainer.exp() - rollout.exp()).abs(), apart.expm1() - apart, apart.exp(), (2 * apart).exp()
        self._sums += torch.stack([torch.ones_like(apart), *terms, apart.abs().exp(), (trainer - rollout).abs()]).sum(1)

    def figures(self) -> list[float]:
        """In the order of `FIGURES`."""
        _, probabilities, k3, weight, square, factor, nats = self._sums / self._sums[0]
        return [float(one) for one in (probabilities, k3, weight**2 / square, factor, nats)]
