"""One rollout of an RL run, with the logprobs that each side gave its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from driftmatrix.plan.names import Side
from driftmatrix.sampler import Sampler
from driftmatrix.trace import Exchange, Request, Trace


@dataclass(frozen=True)
class Rollout:
    name: str
    tokens: tuple[int, ...]
    """The prompt, and all that follows it."""
    scored: tuple[int, ...]
    """The places in `tokens` of those that were sampled and are trained on. The others are only context."""
    logprobs: Mapping[Side, tuple[float, ...]]
    """One for each of `scored`."""
    declared: Sampler | None = None
    """The sampler that the file or the keys state, if any."""
    groups: Mapping[str, str] = field(default_factory=dict)
    """Its `step` and its `version` of the weights, as far as the file has them."""
    packed_after: tuple[tuple[int, ...], ...] = ()

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.tokens[: self.scored[0]]

    @property
    def output(self) -> tuple[int, ...]:
        """From the first scored token to the last."""
        return self.tokens[self.scored[0] : self.scored[-1] + 1]

    @cached_property
    def steps(self) -> Tensor:
        """The output index of each scored token."""
        return torch.tensor(self.scored) - self.scored[0]

    @cached_property
    def chosen(self) -> Tensor:
        return torch.tensor([self.tokens[at] for at in self.scored])

    def values(self, side: Side) -> Tensor:
        return torch.tensor(self.logprobs[side], dtype=torch.float64)

    def head(self, count: int) -> "Rollout":
        """As far as its first so many scored tokens."""
        return replace(
            self, scored=self.scored[:count], logprobs={side: own[:count] for side, own in self.logprobs.items()}
        )

    def exchange(self, side: Side, taken_after: Sampler) -> Exchange:
        """`taken_after` has the settings that this side's logprobs come after."""
        values = dict(zip(self.scored, self.logprobs[side], strict=True))
        top = tuple({token: values[at]} if at in values else {} for at, token in enumerate(self.output, self.scored[0]))
        request = Request(self.name, self.prompt, len(top), declared=taken_after, given=True)
        packed = replace(request, packed_after=self.packed_after) if side == "trainer" else request
        return packed, Trace(self.output, top=top)
