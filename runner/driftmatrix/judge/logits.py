"""The error of what a route says at each output position: all logits, the top logprobs, or just its choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from driftmatrix.judge.ratio import Ratio, extreme, pooled, rms, rounding
from driftmatrix.judge.tokens import first_difference
from driftmatrix.trace import Trace

_CONTENDERS = 20


@dataclass(frozen=True)
class Steps:
    """RMS at each position that has evidence, in nats."""

    index: list[int]
    error: Tensor
    floor: Tensor

    def ratios(self, robust: bool = False) -> list[Ratio]:
        count, worst = len(self.index), int(self.error.argmax())
        return [
            pooled("logits", self.error, self.floor, f"over {count} output positions", robust),
            extreme("position", float(self.error[worst] / self.floor.max()), count, f"at output {self.index[worst]}"),
        ]


def centred(logits: Tensor) -> Tensor:
    """A constant added to all logits changes nothing, so it is no error."""
    wide = logits.double()
    return wide - wide.mean(-1, keepdim=True)


def logit_errors(live: Tensor, oracle: Tensor, reference: Tensor, dtype: torch.dtype) -> Steps:
    """Each is `[steps, vocab]`."""
    rows = []
    for ours, truth, theirs in zip(live, oracle, reference, strict=True):
        floor = torch.maximum(rms(centred(theirs.double() - truth)), rounding(rms(truth.double()), dtype))
        rows.append(torch.stack([rms(centred(ours.double() - truth)), floor]))
    return Steps(list(range(len(live))), *torch.stack(rows, dim=1))


def logprob_errors(
    top: Sequence[Mapping[int, float]], oracle: Tensor, reference: Tensor, dtype: torch.dtype
) -> Steps | None:
    """The floor is taken on the very ids that the server listed."""
    index, rows = [step for step, listed in enumerate(top) if listed], []
    for step in index:
        ids, ours = list(top[step]), torch.tensor(list(top[step].values()), dtype=torch.float64)
        truth, theirs = (logits[step].double().log_softmax(-1)[ids] for logits in (oracle, reference))
        floor = torch.maximum(rms(theirs - truth), rounding(rms(oracle[step, ids].double()), dtype))
        rows.append(torch.stack([rms(ours - truth), floor]))
    return Steps(index, *torch.stack(rows, dim=1)) if rows else None


def choice_ratio(tokens: Sequence[int], oracle: Tensor, reference: Tensor, dtype: torch.dtype) -> Ratio:
    """How far the oracle puts a chosen token behind its best, over the worst floor among the leading tokens."""
    best, ids = oracle.topk(min(_CONTENDERS, oracle.shape[-1]))
    floor = torch.maximum(rms(centred(reference.gather(1, ids).double() - best)), rounding(rms(best.double()), dtype))
    behind = best[:, 0] - oracle[range(len(tokens)), list(tokens)]
    step = int(behind.argmax())
    where = f"at output {step}, with live's token {float(behind[step]):.3g} nats behind"
    return extreme("choice", float(behind[step] / floor.max()), len(tokens), where)


def first_not_greedy(
    tokens: Sequence[int], logits: Tensor | None, top: Sequence[Mapping[int, float]] | None
) -> int | None:
    """The first step at which the route's own figures show a better token than the one it took."""
    for step, token in enumerate(tokens):
        if logits is not None and logits[step, token] < logits[step].max():
            return step
        if top and top[step] and top[step].get(token, min(top[step].values())) < max(top[step].values()):
            return step
    return None


def steps_apart(a: Trace, b: Trace) -> float:
    """The largest RMS difference of two runs' logits or logprobs at one position, as far as their prefixes agree."""
    split = first_difference(a.tokens or (), b.tokens or ())
    common = slice(None if split is None else split + 1)
    if a.logits is not None and b.logits is not None:
        gaps = [centred(x.double() - y.double()) for x, y in zip(a.logits[common], b.logits[common], strict=False)]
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
