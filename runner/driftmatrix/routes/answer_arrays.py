"""Reads a whole answer in the public form, with its logits and KV cache, as a trace."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from driftmatrix.errors import RouteError, suggest
from driftmatrix.kv.cache import KV, Layer, LazyKV, States, absent, span, token_count, with_states
from driftmatrix.kv.shape import ABSENT, Shape
from driftmatrix.models.numerics import NUMERICS, Numerics
from driftmatrix.plan.cell import Cell
from driftmatrix.records.types import Served
from driftmatrix.routes.answer import logprobs_in, token_ids, without_nulls, wrong
from driftmatrix.session import Session
from driftmatrix.trace import Prefilled, Trace

FIELDS = (
    "output_ids",
    "logits",
    "top_logprobs",
    "logprobs",
    "kv",
    "state",
    "final_state",
    "activations",
    "cached_tokens",
)
_ANY = (torch.bfloat16, torch.float16, torch.float32)
_PADDED_TO = 64
"""An engine may round its vocabulary up to a multiple of this, by a few such steps."""


@dataclass(frozen=True)
class AnswerReader:
    shape: Shape
    numerics: Numerics | None
    """What live claims. None where its precision is to be found."""
    real_tokens: int | None
    """How many of the model's ids its tokenizer has."""

    @classmethod
    def of(cls, cell: Cell, session: Session) -> "AnswerReader":
        return cls(
            session.weights.shape, None if cell.finds_precision else NUMERICS[cell.precision], session.tokenizer.size
        )

    def trace(self, answer: Any, prompt: int, steps: int | None = None) -> Trace:
        """`prompt` is a number of tokens, and `steps` that of the output, if it is known."""
        if not isinstance(answer, Mapping):
            raise wrong("each answer", "a dict with output_ids", answer)
        tokens = token_ids("output_ids", answer.get("output_ids"), self.shape.vocab)
        if steps is not None and len(tokens) != steps:
            mend = (
                "Leave the prompt out." if len(tokens) == prompt + steps else "Go on past an end token, up to `steps`."
            )
            raise RouteError(f"output_ids must be a list of {steps}, but is a list of {len(tokens)}. {mend}")
        logits = None if answer.get("logits") is None else self._logits(answer["logits"], (len(tokens),))
        own, decoded = self._caches(answer, prompt, len(tokens) - 1)
        unread = [str(name) for name in answer if name not in FIELDS]
        unread += ["kv"] * (answer.get("kv") is not None and not self.shape.attending)
        unread += ["final_state"] * bool(len(tokens) == 1 and answer.get("state") and answer.get("final_state"))
        if own and self.shape.recomputes(prompt, len(tokens)):  # it may be the cache from before or after that
            own, decoded, unread = None, None, [*unread, "kv"]
        top, unscored = without_nulls(logprobs_in(answer, tokens, self.shape.vocab))
        return Trace(
            tokens,
            logits,
            top,
            unscored=unscored,
            kv=own,
            decoded_kv=decoded,
            activations=_activations(answer.get("activations")),
            produced=Prefilled(own, None if logits is None else logits[0]) if own and self._is_whole(answer) else None,
            served=_served(answer.get("cached_tokens")),
            unread=tuple(unread),
        )

    def prefilled(self, answer: Any, prompt: int) -> Prefilled:
        if not isinstance(answer, Mapping):
            raise wrong("each answer", "a dict with kv", answer)
        logits = None if answer.get("logits") is None else self._logits(answer["logits"], ())
        states = self._states("state", answer)
        if lacking := [state.name for state in self.shape.states if state.name not in states]:
            raise RouteError(f"state must hold all of the model's states, but lacks {lacking[0]}.")
        kv = self._kv(answer.get("kv"), prompt) if self.shape.attending else self._no_kv(prompt)
        return Prefilled(with_states(kv, states), logits)

    def _caches(self, answer: Mapping[str, Any], prompt: int, fed: int) -> tuple[KV | None, KV | None]:
        """The cache of the prompt, and that of the `fed` output tokens, each as far as the answer shows it."""
        first, last = self._states("state", answer), self._states("final_state", answer)
        if answer.get("kv") is not None and self.shape.attending:
            kv = self._kv(answer["kv"], prompt, prompt + fed)
        elif first or last:
            kv = self._no_kv(prompt)
        else:
            return None, None
        if not fed:
            return with_states(kv, first or last), None
        decoded = span(kv, prompt, None) if token_count(kv) > prompt else self._no_kv(fed) if last else None
        return with_states(span(kv, 0, prompt), first), decoded and with_states(decoded, last)

    @property
    def _compute(self) -> tuple[torch.dtype, ...]:
        return (self.numerics.compute,) if self.numerics else _ANY

    def _no_kv(self, tokens: int) -> KV:
        return [absent(tokens)] * self.shape.layers

    def _is_whole(self, answer: Mapping[str, Any]) -> bool:
        """Whether a decoder could go on from it."""
        has_kv = answer.get("kv") is not None or not self.shape.attending
        return has_kv and len(answer.get("state") or ()) == len(self.shape.states)

    def _states(self, field: str, answer: Mapping[str, Any]) -> States:
        if (given := answer.get(field)) is None:
            return {}
        if not isinstance(given, Mapping):
            raise wrong(field, "a dict from a state's name to its array", _outline(given))
        known, states = {state.name: state for state in self.shape.states}, {}
        for name, array in given.items():
            if (state := known.get(name)) is None:
                mend = suggest(str(name), known) if known else "It keeps only K and V."
                raise RouteError(f"{field} holds {name!r}, and the model has no such state. {mend}")
            place, wanted = f"{name} in {field}", f"floats of shape {state.axes}"
            dtypes = (torch.float32,) if state.wide else self._compute
            states[name] = torch.as_tensor(array).long() if state.whole else _floats(place, wanted, array, dtypes)
            if not state.fits(tuple(states[name].shape)):
                raise wrong(place, wanted, states[name])
        return states

    def _logits(self, given: Any, rows: tuple[int, ...]) -> Tensor:
        vocab, wanted = self.shape.vocab, f"floats of shape {'[steps, vocab]' if rows else '[vocab]'}"
        wanted += f" = {[*rows, vocab]}"
        logits = _floats("logits", wanted, given, (self.numerics.head,) if self.numerics else _ANY)
        width = logits.shape[-1] if logits.ndim else 0
        padded = vocab < width < vocab + 4 * _PADDED_TO and width % _PADDED_TO == 0
        if logits.shape[:-1] != rows or not (padded or width in (vocab, self.real_tokens)):
            raise wrong("logits", wanted, logits)
        return F.pad(logits, (0, vocab - width), value=-torch.inf)

    def _kv(self, given: Any, *lengths: int) -> KV:
        """Every layer is checked now. One that comes from a file is read again when it is needed."""
        layers, attending = self.shape.layers, self.shape.attending
        if (
            not hasattr(given, "__len__")
            or isinstance(given, Mapping | str)
            or len(given) not in (layers, len(attending))
        ):
            which = "" if len(attending) == layers else f" that keeps them ({attending})"
            raise wrong(
                "kv", f"a list of {len(attending)} pairs (key, value), one for each layer{which}", _outline(given)
            )
        counts = list(dict.fromkeys(lengths))

        def read(layer: int) -> Layer:
            if self.shape.sides(layer)[0] == ABSENT:
                return absent(counts[0])
            pair = given[index := layer if len(given) == layers else attending.index(layer)]
            # transformers' own caches add a third item, which is None or the size of a window.
            if not hasattr(pair, "__len__") or len(pair) < 2 or any(getattr(item, "ndim", 0) > 1 for item in pair[2:]):
                raise wrong(f"kv[{index}]", "a pair (key, value)", _outline(pair))
            sides = []
            for name, side, (heads, dim) in zip(("key", "value"), pair[:2], self.shape.sides(layer), strict=True):
                field, shapes = f"the {name} in kv[{index}]", [[heads, tokens, dim] for tokens in counts]
                wanted = f"floats of shape [kv_heads, tokens, head_dim] = {' or '.join(map(str, shapes))}"
                sides.append(_floats(field, wanted, side, self._compute))
                if list(sides[-1].shape) not in shapes:
                    raise wrong(field, wanted, sides[-1])
                counts[:] = [sides[-1].shape[1]]  # all must be as long as the first
            return sides[0], sides[1]

        read(attending[0])
        checked = LazyKV(layers, read)
        if not isinstance(given, LazyKV):
            return list(checked)
        for _layer in checked:
            pass
        return checked


def _served(cached: Any) -> Served | None:
    if cached is not None and (type(cached) is not int or cached < 0):
        raise wrong("cached_tokens", "a whole number", cached)
    return None if cached is None else {"retries": 0, "prompt_tokens": None, "cached_tokens": cached}


def _activations(given: Any) -> Mapping[str, Tensor]:
    """The answer's activations by name. Those of a file stay there until they are needed."""
    if given is not None and not isinstance(given, Mapping):
        raise wrong("activations", "a dict from name to array", _outline(given))
    if given is not None and not isinstance(given, dict):
        return given
    return {str(name): _as_one(array) for name, array in (given or {}).items()}


def _as_one(given: Any) -> Tensor:
    """A list with an array for each forward pass is joined along the axis in which they differ. What is no array at all
    becomes an empty one, which is then listed as not matched."""
    try:
        if isinstance(given, list) and all(isinstance(part, Tensor) for part in given):
            sizes = zip(*(part.shape for part in given), strict=True)
            if axes := [axis for axis, lengths in enumerate(sizes) if len(set(lengths)) > 1]:
                return torch.cat(given, axes[0])
        return _stacked(given) if _holds_floats(given) else torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        return torch.empty(0)


def _holds_floats(given: Any) -> bool:
    return any(map(_holds_floats, given)) if isinstance(given, list) else not isinstance(given, int)


def _outline(given: Any) -> Any:
    """`given` for a message, without the numbers in it."""
    if isinstance(given, list | tuple) and given:
        return [f"shape {list(item.shape)}" if hasattr(item, "shape") else type(item).__name__ for item in given]
    return given


def _floats(field: str, wanted: str, given: Any, dtypes: Sequence[torch.dtype]) -> Tensor:
    """The field as a tensor, in the first of `dtypes` that loses nothing, since NumPy and lists have no BF16."""
    try:
        tensor = _stacked(given)
    except (TypeError, ValueError, RuntimeError):
        raise wrong(field, wanted, _outline(given)) from None
    if not tensor.is_floating_point():
        raise wrong(field, wanted, tensor)
    if tensor.element_size() == 1:
        return tensor.float()
    narrow = (tensor.to(dtype) for dtype in dtypes if dtype.itemsize < tensor.element_size())
    return next((one for one in narrow if one.to(tensor.dtype).equal(tensor)), tensor)


def _stacked(given: Any) -> Tensor:
    if isinstance(given, list | tuple) and given and isinstance(given[0], Tensor | list | tuple):
        return torch.stack([_stacked(item) for item in given])
    return given if isinstance(given, Tensor) else torch.tensor(given, dtype=torch.float64)
