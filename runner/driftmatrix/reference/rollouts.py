"""The oracle's and the floor's logits at the scored tokens of many rollouts."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from driftmatrix.models.model import Model
from driftmatrix.reference.forcing import ForcedPass, Prefixes, forced_together, in_batches
from driftmatrix.reference.reference import ModelReference
from driftmatrix.trace import Request
from driftmatrix.trace.rollout import Rollout


def scored_logits(
    reference: ModelReference, models: Sequence[Model], rollouts: Iterable[Rollout]
) -> Iterator[tuple[Rollout, list[Tensor]]]:
    """Each rollout with each model's logits `[scored tokens, vocab]`. Only one batch of them is held at a time."""
    prefixes = Prefixes()
    for batch in in_batches(rollouts, _request, reference.shape.vocab * max(2, len(models)) // 2):
        passes = [ForcedPass(model, one.prompt, one.output, reference.scratch) for one in batch for model in models]
        outcomes = forced_together(passes, prefixes)
        for one in batch:
            logits = []
            for outcome in (outcomes.pop(0) for _ in models):
                if isinstance(outcome, Exception):
                    raise outcome
                assert outcome.logits is not None
                logits.append(outcome.logits[one.steps])
            yield one, logits


def _request(rollout: Rollout) -> Request:
    return Request(rollout.name, rollout.prompt, len(rollout.output))
