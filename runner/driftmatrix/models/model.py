"""A causal language model behind one call, whichever version of transformers is installed."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import DynamicCache

from driftmatrix.kv.cache import KV, Layer, LazyKV, states_of
from driftmatrix.kv.lanes import Store
from driftmatrix.kv.shape import Shape
from driftmatrix.models import long_attention
from driftmatrix.models.around_attention import around_attention
from driftmatrix.models.carrier import HISTORY, Carrier, Visit
from driftmatrix.models.rope_switch import keeping
from driftmatrix.models.sight import Sight

CARRIER = "driftmatrix_carrier"
"""The attribute under which a module has its `Carrier`, so that its twins have it too."""
STORED = "driftmatrix_stored"
"""The attribute under which a module may have a function that rounds K or V as a quantized cache would."""
_CACHE_NAMES = ("cache", "state")  # what a model's forward calls its cache; only RWKV says `state`


class OwnCache:
    """transformers' own cache. It keeps every position, even behind a sliding window, so that all can be compared."""

    def __init__(self, model: "Model", kv: KV = ()) -> None:
        self.native = DynamicCache()
        self.states = {name: state[None] for name, state in states_of(kv).items()}
        for index, (key, value) in enumerate(kv):
            self.update(index, key[None].to(model.device, model.dtype), value[None].to(model.device, model.dtype))

    @property
    def past(self) -> int:
        return int(self.native.layers[-1].keys.shape[-2]) if self.native.layers else 0

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        held: tuple[Tensor, Tensor] = self.native.update(key, value, layer)
        return held

    def read(self, start: int = 0) -> KV:
        layers = self.native.layers

        def layer(index: int) -> Layer:
            return layers[index].keys[0, :, start:].cpu(), layers[index].values[0, :, start:].cpu()

        return LazyKV(len(layers), layer, {name: state[0].cpu() for name, state in self.states.items()})


class Model:
    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self.module, self.dtype = module, dtype
        self.device: torch.device = module.device
        self.config = module.config.get_text_config()
        self.carrier: Carrier = getattr(module, CARRIER)
        self.shape: Shape = self.carrier.shape
        self.sight: Sight | None = None
        self.viewer: Hashable = None
        self._takes = inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._takes), _CACHE_NAMES[0])

    def seeing(self, sight: Sight | None, viewer: Hashable) -> Self:
        """This model, shown a prompt's pictures. Models with the same `viewer` share the vision tower's output."""
        shown = copy.copy(self)
        shown.sight, shown.viewer = sight, viewer
        return shown

    @property
    def takes_positions(self) -> bool:
        """Whether the model can be given positions. One with ALiBi cannot, since it counts columns."""
        return "position_ids" in self._takes

    @property
    def sees_both_ways(self) -> bool:
        """Whether a picture's tokens may attend to later ones of the same picture, as in Gemma 3."""
        return "token_type_ids" in self._takes or bool(getattr(self.config, "use_bidirectional_attention", None))

    @property
    def pad_id(self) -> int:
        """The token that an engine would pad with. Any token would do, since a pad is masked."""
        for name in ("pad_token_id", "eos_token_id"):
            token = getattr(self.config, name, None)
            token = token[0] if isinstance(token, list) and token else token
            if isinstance(token, int) and 0 <= token < self.config.vocab_size:
                return token
        return 0

    def twin(self) -> Any:
        """The module again, sharing its weights, so that a change to it leaves this one as transformers made it."""
        shared = {id(tensor): tensor for tensor in chain(self.module.parameters(), self.module.buffers())}
        return copy.deepcopy(self.module, shared)

    def copy(self) -> "Model":
        """This model with a twin for its module, so that the two can be edited apart while they run in step."""
        copied = copy.copy(self)
        copied.module = self.twin()
        copied.config = copied.module.config.get_text_config()
        return copied

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.inference_mode():
            yield

    def aside(self) -> AbstractContextManager[None]:
        """A context for code that runs inside a forward pass but is not the model's, such as reading a cache from a
        file.
        """
        return nullcontext()

    def forward(
        self,
        ids: Tensor,
        cache: Store,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        keep: int | Tensor = 1,
    ) -> Tensor:
        """Host logits `[batch, kept, vocab]`, for the last `keep` columns of `ids` or for those that `keep` lists.

        `mask` is `[batch, past + tokens]`, false at pads; or additive, `[batch, 1, tokens, past + tokens]`.
        """
        ids, carrier, stored = ids.to(self.device), self.carrier, getattr(self.module, STORED, None)
        visit = Visit(cache, ids, self.aside, stored)
        arguments = (
            {"use_cache": carrier.way != "history"} if carrier.way != "history" or "use_cache" in self._takes else {}
        )
        read = visit.past + ids.shape[1]
        is_long = read * (read if carrier.way == "history" else ids.shape[1]) > long_attention.LONG
        with (
            self.computing(),
            keeping(keep if isinstance(keep, int) else 1),
            _in_blocks() if is_long else nullcontext(),
        ):
            if carrier.way == "history":
                ids = torch.cat([cache.states[HISTORY].to(ids), ids], dim=1) if visit.past else ids
                cache.states[HISTORY], positions, keep = ids, None, keep if isinstance(keep, int) else keep + visit.past
                native = None
            elif isinstance(cache, OwnCache) and self.shape.plain and self.shape.kv_heads and not stored:
                native, visit.layer = cache.native, self.shape.layers
            else:
                with self.aside():
                    native = carrier.cache(cache, visit, self.dtype, self.device)
            if positions is None and carrier.places and visit.past:  # as `generate` does; Bamba would start from 0
                positions = torch.arange(visit.past, visit.past + ids.shape[1])[None]
            given = self._arguments(positions, mask, keep) | ({} if native is None else {self._cache_name: native})
            if self.sight:
                given |= self.sight.arguments(self.module, self.viewer, self.dtype, ids, visit.past, positions)
            output = (
                self.module(input_ids=ids, **arguments, **given)
                if "input_ids" in self._takes
                else self.module(ids, **arguments, **given)
            )
            visit.reach(self.shape.layers)
            self.keep(output.get(self._cache_name) if carrier.way == "own" else native, cache)
        logits = logits_in(output)
        if "logits_to_keep" not in self._takes:
            logits = logits[:, -keep:].clone() if isinstance(keep, int) else logits[:, keep]
        return logits.cpu()

    def keep(self, native: Any, store: Store) -> None:
        """Hands the states that a pass has left in `native` to the store."""
        store.states.update(self.carrier.states_in(native))

    def _arguments(self, positions: Tensor | None, mask: Tensor | None, keep: int | Tensor) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if positions is not None and self.takes_positions:
            arguments["position_ids"] = positions.to(self.device) + self.carrier.first_position
        if mask is not None:
            is_lazy = isinstance(mask, long_attention.LazyMask)
            arguments["attention_mask"] = (
                mask if is_lazy else mask.to(self.device, torch.long if mask.ndim == 2 else mask.dtype)
            )
        if "logits_to_keep" in self._takes:
            arguments["logits_to_keep"] = keep if isinstance(keep, int) else keep.to(self.device)
        return arguments


@contextmanager
def _in_blocks() -> Iterator[None]:
    with long_attention.lazy_masks(), around_attention(long_attention.in_blocks, innermost=True):
        yield


def logits_in(output: Any) -> Tensor:
    """A checkpoint's own code may return a tensor or a tuple, where transformers' models return a dict."""
    found: Tensor = output if isinstance(output, Tensor) else output["logits" if isinstance(output, Mapping) else 0]
    return found


class _Replacing(TorchFunctionMode):
    def __init__(self, replacements: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._replacements.get(func, func)(*args, **kwargs or {})


class Intercepted(Model):
    """`model` with some of torch's functions replaced, during this object's own forward passes."""

    def __init__(self, model: Model, replacements: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__(model.module, model.dtype)
        self._model, self._replacements, self.sight, self.viewer = model, replacements, model.sight, model.viewer

    @contextmanager
    def computing(self) -> Iterator[None]:
        with self._model.computing(), _Replacing(self._replacements):
            yield

    def aside(self) -> AbstractContextManager[None]:
        return self._model.aside()


class Differentiable(Model):
    """`model`, in passes that a backward pass can follow."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.module, model.dtype)
        self._model, self.sight, self.viewer = model, model.sight, model.viewer

    @contextmanager
    def computing(self) -> Iterator[None]:
        with self._model.computing(), torch.inference_mode(False), torch.enable_grad():
            yield

    def aside(self) -> AbstractContextManager[None]:
        return self._model.aside()
