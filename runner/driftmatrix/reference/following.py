"""What the reference would have decoded, found from its forced pass with as few steps of decoding as will do.

Up to the first difference the reference has live's own tokens as its input, and so does the forced pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from driftmatrix.judge.logits import leading_floor
from driftmatrix.judge.tokens import first_difference
from driftmatrix.kv.cache import joined, same_bits, span
from driftmatrix.reference.stepwise import Stepwise
from driftmatrix.trace import Prefilled, Request, Trace

SHOWN = 5
"""In a large cell, the reference's output ends this many tokens after the first difference."""
_CLOSE = 8
"""A lead of fewer floors than this is too close to call. It is the bound on the error at one position."""


@dataclass(frozen=True)
class Following:
    stepwise: Stepwise
    request: Request
    forced: Trace
    """The reference's forced pass along live's tokens."""

    @property
    def _logits(self) -> torch.Tensor:
        assert self.forced.logits is not None
        return self.forced.logits

    @property
    def _live(self) -> tuple[int, ...]:
        return self.forced.tokens or ()

    @property
    def _difference(self) -> int | None:
        return first_difference(self._live, self._logits.argmax(-1).tolist())

    def as_forced(self) -> Trace:
        """The reference's output as the forced pass gives it, up to the first token at which it prefers another than
        live's.
        """
        if (step := self._difference) is None:
            return self.forced
        return replace(self.forced.head(step + 1), tokens=(*self._live[:step], int(self._logits[step].argmax())))

    def equals_decoding(self, live: Trace) -> bool:
        """Decodes the last step from the forced pass's cache, and compares the bits.

        One step can miss a rare difference. So if live has the pass's bits at first and later loses them, the answer
        is no: live may be the one that has the bits of decoding.
        """
        if (step := len(self._live) - 2) < 0:
            return False
        shown = live.logits
        if shown is not None and same_bits(shown[0], self._logits[0]) and not same_bits(shown, self._logits):
            return False
        again = self._from(step, 2, self._live[step:])
        return again.logits is not None and same_bits(again.logits[1], self._logits[-1])

    def continued(self, more: int) -> Trace:
        """`as_forced`, and then up to `more` tokens of the reference's own."""
        start, step = self.as_forced(), self._difference
        if step is None or not more:
            return start
        rest = self._from(step, min(more + 1, self.request.output - step))
        assert start.logits is not None and rest.logits is not None
        decoded = [part for part in (start.decoded_kv, rest.decoded_kv) if part]
        return replace(
            start,
            tokens=(*self._live[:step], *(rest.tokens or ())),
            logits=torch.cat([start.logits[:step], rest.logits]),
            decoded_kv=joined(*decoded) if decoded[1:] else next(iter(decoded), None),
        )

    @property
    def _last(self) -> int:
        """The last step whose input is live's own."""
        return len(self._live) - 1 if self._difference is None else self._difference

    def _close(self, oracle: Trace) -> torch.Tensor:
        """For each step, whether its choice is too close for the forced pass to call."""
        assert oracle.logits is not None
        best = self._logits.float().topk(2).values
        return best[:, 0] - best[:, 1] <= _CLOSE * leading_floor(oracle.logits, self._logits, self._logits.dtype)

    def unsettled(self, oracle: Trace) -> Trace:
        """The forced pass calls every tie. Only past a clear difference are a few tokens decoded, to be shown."""
        is_clear = self._difference is not None and not self._close(oracle)[self._last]
        return self.continued(SHOWN) if is_clear and not self.stepwise.model.shape.states else self.as_forced()

    def settled(self, oracle: Trace, prefill: Callable[[], Prefilled], in_doubt: bool) -> Trace:
        """Decodes from the start, but only up to the last choice that is too close for the forced pass to call.

        With `in_doubt`, every choice counts as too close.
        """
        close, last = self._close(oracle) | in_doubt, self._last
        if not close[: last + 1].any():
            return self.as_forced() if self.stepwise.model.shape.states else self.continued(SHOWN)
        horizon = last if self._difference is not None else int(close.nonzero()[-1])

        def enough(tokens: list[int]) -> bool:
            parted = first_difference(tokens, self._live[: len(tokens)])
            if parted is not None:
                return len(tokens) > parted + SHOWN
            return len(tokens) > horizon and self._difference is None

        decoded = self.stepwise.decode(self.request, prefill(), until=enough)
        agreed = decoded.tokens == self._live[: len(decoded.tokens or ())]
        return self.forced if agreed and len(decoded.tokens or ()) < len(self._live) else decoded

    def _from(self, step: int, count: int, forced: tuple[int, ...] = ()) -> Trace:
        kv, decoded = self.forced.kv, self.forced.decoded_kv
        assert kv is not None
        request = replace(self.request, ids=(*self.request.ids, *self._live[:step]), output=count)
        held = joined(kv, span(decoded, 0, step)) if step and decoded else kv
        return self.stepwise.decode(request, Prefilled(held, self._logits[step]), forced)
