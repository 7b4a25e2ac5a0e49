"""The error of what a route says at each output position: all logits, the top logprobs, or just its choice."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.errors import Errors, Rule, measure
from driftmatrix.judge.ratio import Ratio, extreme, pooled, rms
from driftmatrix.judge.tokens import first_difference
from driftmatrix.statement import state
from driftmatrix.trace import Trace

_CONTENDERS = 20
_FEW_LOGPROBS = 5
_MASKED = 100.0
"""Nats under a step's best logit, past which a column counts as masked. Such a token's probability is under 1e-43, and
the logits of SmolLM2 and distilgpt2 span 45."""


@dataclass(frozen=True)
class Steps(Errors):
    """RMS at each position that has evidence, in nats."""

    rule = Rule("position")
    index: list[int]

    def ratios(self, robust: bool = False) -> list[Ratio]:
        count, worst = len(self.index), int(self.error.argmax())
        return [
            pooled("logits", self.error, self.floor, state("where.steps", count=count), robust),
            extreme("position", float(self.peaks[worst]), count, state("where.step", step=self.index[worst])),
        ]


def centred(logits: Tensor) -> Tensor:
    """A constant added to all logits changes nothing, so it is no error."""
    wide = logits.double()
    return wide - wide.mean(-1, keepdim=True)


def counted_columns(oracle: Tensor, vocab: int | None = None) -> Tensor:
    """Where the oracle's logits `[..., vocab]` carry weight: not masked, nor padding past the `vocab` real tokens."""
    counted = ~(oracle < oracle[..., :vocab].amax(-1, keepdim=True) - _MASKED)
    counted[..., vocab or oracle.shape[-1] :] = False
    return counted


def _floor(truth: Tensor, theirs: Tensor, dtype: torch.dtype) -> Tensor:
    """The reference's error over the last axis, and never less than that of storing the logits in `dtype`."""
    error = centred(theirs.double() - truth)
    return measure(error, error, truth.double(), dtype)[1]


def _counted_rows(oracle: Tensor, *others: Tensor, vocab: int | None) -> Iterator[list[Tensor]]:
    """Each step of the oracle and of the others, in the columns that carry weight."""
    for rows in zip(oracle, *others, strict=True):
        counted = counted_columns(rows[0], vocab)
        yield list(rows) if counted.all() else [row[counted] for row in rows]


def logit_errors(
    live: Tensor, oracle: Tensor, reference: Tensor, dtype: torch.dtype, vocab: int | None = None
) -> Steps:
    """The error and the floor at each step. Each tensor is `[steps, vocab]`."""
    rows = [
        torch.stack(measure(centred(ours.double() - truth), centred(theirs.double() - truth), truth.double(), dtype))
        for truth, ours, theirs in _counted_rows(oracle, live, reference, vocab=vocab)
    ]
    error, floor, size = torch.stack(rows, dim=1)
    return Steps(error, floor, size, list(range(len(live))))


def floor_shares(oracle: Tensor, reference: Tensor, dtype: torch.dtype, vocab: int | None = None) -> Tensor:
    """At each step, the floor as a share of the spread of the logits themselves."""
    rows = _counted_rows(oracle, reference, vocab=vocab)
    return torch.stack([_floor(truth, theirs, dtype) / rms(centred(truth)) for truth, theirs in rows])


def first_not_finite(logits: Tensor, oracle: Tensor, vocab: int | None = None) -> int | None:
    """The first step with NaN or infinity. Minus infinity is allowed in a column that carries no weight."""
    if logits.amax().isfinite() and logits.amin().isfinite():
        return None
    broken = ~logits.isfinite() & (~logits.isneginf() | counted_columns(oracle, vocab))
    return int(broken.any(-1).nonzero()[0]) if broken.any() else None


def logprob_errors(
    top: Sequence[Mapping[int, float]], oracle: Tensor, reference: Tensor, dtype: torch.dtype
) -> Steps | None:
    """The floor is taken on the very ids that the server listed."""
    index, rows = [], []
    for step, listed in enumerate(top):
        counted = (~(oracle[step, list(listed)] < oracle[step].max() - _MASKED)).tolist()
        if kept := {token: listed[token] for token, counts in zip(listed, counted, strict=True) if counts}:
            index.append(step)
            rows.append(torch.stack(_logprob_error(kept, oracle[step], reference[step], dtype)))
    if not rows:
        return None
    error, floor, size = torch.stack(rows, dim=1)
    return Steps(error, floor, size, index)


def _logprob_error(
    listed: Mapping[int, float], oracle: Tensor, reference: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """One step's error, floor and size, in nats."""
    ids, ours = list(listed), torch.tensor(list(listed.values()), dtype=torch.float64)
    (total, squares), (their_total, _) = _totals(oracle), _totals(reference)
    truth, theirs = oracle[ids].double() - total, reference[ids].double() - their_total
    error, normaliser = ours - truth, normaliser_error(reference)
    is_few = len(ids) < _FEW_LOGPROBS
    # The normaliser moves all of a step's logprobs alike. Forgiving that alone keeps their differences sharp.
    allowed = BOUNDS["logits"] * normaliser
    error = error if is_few else error - error.mean().clamp(-allowed, allowed)
    error, floor, size = measure(error, theirs - truth, oracle[ids].double(), dtype)
    if not is_few:
        return error, floor, size
    # So few values are a poor sample of the floor. Errors of the usual size in every logit would move them this far:
    leading = oracle.topk(min(_CONTENDERS, len(oracle))).indices
    leverage = (1 - 2 * truth.exp() + squares).mean().clamp(min=0).sqrt()
    expected = _floor(oracle[leading], reference[leading], dtype) * leverage
    return error, torch.maximum(floor, expected).hypot(normaliser), size


def _totals(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of softmax's denominator, and the sum of the squared probabilities."""
    terms = logits.to(torch.float64, copy=True).sub_(best := logits.max().double()).exp_()
    return (total := terms.sum()).log() + best, terms @ terms / total**2


def normaliser_error(logits: Tensor) -> Tensor:
    """Nats lost when softmax's denominator is one running total in FP32, which drops its smallest terms.

    That is the least exact order in use: MLX's logprobs are off by this much on a CPU, and torch's by a seventh of it.
    """
    terms = (logits.float() - logits.amax(-1, keepdim=True)).float().exp()
    running = torch.as_tensor(terms.numpy().cumsum(-1)[..., -1])  # torch would sum in FP64
    return (running.double() / terms.double().sum(-1)).log().abs()


def leading_floors(oracle: Tensor, reference: Tensor, dtype: torch.dtype) -> Tensor:
    """The floor among each step's leading tokens."""
    best, ids = oracle.topk(min(_CONTENDERS, oracle.shape[-1]))
    rows = _counted_rows(best, reference.gather(1, ids), vocab=None)
    return torch.stack([_floor(row, theirs, dtype) for row, theirs in rows])


def leading_floor(oracle: Tensor, reference: Tensor, dtype: torch.dtype) -> Tensor:
    """The same, at the step where it is worst."""
    return leading_floors(oracle, reference, dtype).max()


def choice_ratio(
    tokens: Sequence[int], oracle: Tensor, reference: Tensor, dtype: torch.dtype, vocab: int | None = None
) -> Ratio:
    """How far the oracle puts a chosen token behind its best, over the worst floor among the leading tokens."""
    floor = leading_floor(oracle[:, :vocab], reference, dtype)
    behind = (oracle[:, :vocab].amax(-1) - oracle[range(len(tokens)), list(tokens)]).clamp(0, _MASKED)
    step = int(behind.argmax())
    where = state("where.choice", step=step, nats=float(behind[step]))
    return extreme("choice", float(behind[step] / floor), len(tokens), where)


def first_not_greedy(live: Trace, start: int = 0) -> int | None:
    """The first step from `start` at which the route's own figures show a better token than the one it took."""
    for step, token in list(enumerate(live.tokens or ()))[start:]:
        if live.logits is not None and live.logits[step, token] < live.logits[step].max():
            return step
        listed = live.top[step] if live.top else {}
        is_null = token not in listed and live.unscored is not None
        if listed and not is_null and listed.get(token, min(listed.values())) < max(listed.values()):
            return step
    return None


def steps_apart(a: Trace, b: Trace) -> float:
    """The largest RMS difference of two runs' logits or logprobs at one position, as far as their prefixes agree."""
    split = first_difference(a.tokens or (), b.tokens or ())
    common = slice(None if split is None else split + 1)
    if a.logits is not None and b.logits is not None:
        rows = zip(a.logits[common], b.logits[common], strict=False)
        gaps = [centred((x.double() - y.double())[counted_columns(x)]) for x, y in rows]
    else:
        pairs = zip((a.top or ())[common], (b.top or ())[common], strict=False)
        gaps = [torch.tensor([x[token] - y[token] for token in x.keys() & y.keys()]) for x, y in pairs]
    return max((float(rms(gap)) for gap in gaps if len(gap)), default=0.0)


def relative_rms(logits: Tensor, oracle: Tensor) -> float:
    return float(centred(logits.double() - oracle).norm() / centred(oracle).norm())


def mean_kl(logits: Tensor, oracle: Tensor) -> float:
    """KL(oracle || logits) in nats, averaged over positions."""
    total = 0.0
    for ours, truth in zip(logits, oracle, strict=True):
        p, q = truth.double().log_softmax(-1), ours.double().log_softmax(-1)
        total += float((p.exp() * (p - q)).sum())
    return total / len(logits)


def margin_in_steps(logits: Tensor, ours: int, theirs: int, dtype: torch.dtype) -> float:
    """How far `ours` leads `theirs`, in spacings of `dtype` at the larger of the two."""
    pair = logits[[ours, theirs]].double()
    step = torch.finfo(dtype).eps * 2.0 ** pair.abs().max().clamp(min=1e-30).log2().floor()
    return float((pair[0] - pair[1]) / step)
