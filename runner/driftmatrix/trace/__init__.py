"""A request, and what a route did with it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from driftmatrix.chat import Chat
from driftmatrix.kv.cache import KV, span
from driftmatrix.picture import Picture
from driftmatrix.records.types import Readback, Served
from driftmatrix.sampler import Sampler
from driftmatrix.statement import Statement

KNOWN_BY = 8
"""Output tokens by which a resumed run knows a server again."""
SEEN_BEFORE = 3
"""A request remembers the pictures of so many before it."""


@dataclass(frozen=True)
class Request:
    name: str
    ids: tuple[int, ...]
    output: int
    stop: frozenset[int] = frozenset()
    """Tokens that end the output early; none for `eos=continue`."""
    expect: str | None = None
    declared: Sampler | None = None
    """The sampling settings. With `top_k=1` they choose greedily, and may still shape the logprobs."""
    chat: Chat | None = None
    """The chat that `ids` are the template's rendering of, if they are."""
    in_workload: bool = False
    """It is a part of traffic that is meant to hit live's prefix cache."""
    shares: int = 0
    """In a workload, how many of its first tokens live has already seen in this order, and so may have cached."""
    given: bool = False
    """The output was given to live to score, in whole or in part. So only its logprobs are judged, where it has any."""
    packed_after: tuple[tuple[int, ...], ...] = field(default=(), compare=False)
    """The sequences that may have stood before it in one row of a trainer's batch, the nearest last."""
    pictures: tuple[Picture, ...] = ()
    """In the order of their placeholders in `ids`."""
    pictures_before: tuple[tuple[Picture, ...], ...] = field(default=(), compare=False)
    """Those of the last few requests that had any, which a faulty cache may serve in their place."""

    @property
    def sampler(self) -> Sampler | None:
        """How tokens are sampled; None for greedy decoding."""
        return None if self.declared is None or self.declared.is_greedy else self.declared

    def finished(self, tokens: list[int]) -> bool:
        return len(tokens) >= self.output or tokens[-1] in self.stop


@dataclass(frozen=True)
class Prefilled:
    """What a producer hands over, on the host."""

    kv: KV
    logits: Tensor | None
    """`[vocab]` at the last prompt position. A KV file need not hold them."""
    seconds: float = 0.0
    unread: tuple[str, ...] = ()
    """Names of the tensors in a file that were not read."""


@dataclass(frozen=True)
class Trace:
    """What a route did with one request. Each field is None where the route does not show it."""

    tokens: tuple[int, ...] | None
    logits: Tensor | None = None
    """`[steps, vocab]`; row `i` chose `tokens[i]`, unless the route was forced."""
    top: tuple[dict[int, float], ...] | None = None
    """Logprobs by token id, for each step."""
    text: str | None = None
    kv: KV | None = None
    """The prompt's positions, as the decoder held them when it finished."""
    decoded_kv: KV | None = None
    """The positions that the decoder wrote: one for each step after the first."""
    activations: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors from inside the model, under transformers' names or live's own, and in live's own layout."""
    cut: int = 0
    """Steps that were cut from the end of the output, and that `activations` still has."""
    produced: Prefilled | None = None
    readback: Readback | None = None
    prompt_ids: tuple[int, ...] | None = None
    """The prompt as the route says it saw it."""
    served: Served | None = None
    unread: tuple[str, ...] = ()
    """Names of what the route offered as evidence, and was not read."""
    cold: bool = False
    """The server was told not to answer from its prefix cache."""
    lessened: Statement | None = None
    """Why a server's reply gives less evidence than it seemed to offer."""
    assumed: int | None = None
    """The first step whose token a server did not name for certain. No drift may rest on it, or on later steps."""
    unscored: int | None = None
    """The first step whose chosen token came with the logprob `null`."""
    aborted: Statement | None = None
    """Why a server gave up on the request because of what its model computed. The trace ends before that."""
    misplaced: Statement | None = None
    """Why the prompt's placeholders cannot be those of its pictures."""
    misparsed: Statement | None = None
    """How a reply's tool calls differ from those in the text of its own tokens."""
    returned: int | None = None
    """A server's own count, where it gives no ids."""
    seconds: float = 0.0

    def head(self, steps: int) -> "Trace":
        """The first `steps` steps. Text alone cannot be cut."""
        if self.tokens is None or steps >= len(self.tokens):
            return self
        prefill = self.produced.seconds if self.produced else 0.0
        return replace(
            self,
            tokens=self.tokens[:steps],
            logits=None if self.logits is None else self.logits[:steps],
            top=self.top and self.top[:steps],
            assumed=self.assumed if self.assumed is not None and self.assumed < steps else None,
            unscored=self.unscored if self.unscored is not None and self.unscored < steps else None,
            cut=self.cut + len(self.tokens) - steps,
            decoded_kv=span(self.decoded_kv, 0, steps - 1) if self.decoded_kv and steps > 1 else None,
            seconds=prefill + (self.seconds - prefill) * (steps - 1) / (len(self.tokens) - 1),
        )


Exchange = tuple[Request, Trace]
Exchanges = Iterator[Exchange]
