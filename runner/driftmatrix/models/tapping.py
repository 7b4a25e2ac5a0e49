"""Runs some of a model's layers, and shows each site's tensor to a function that may overwrite it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from driftmatrix.models.around_attention import around_attention
from driftmatrix.models.change import Change, Changed
from driftmatrix.models.model import Intercepted, Model, OwnCache
from driftmatrix.models.sites import BEFORE, Layout, NoLayoutError, Site, first_input, outputs_of

Tap = Callable[[Site, Tensor], None]
"""Gets the model's own tensor with the token axis first. What it writes there, the model goes on with."""
Choose = Callable[[tuple[int, int], Tensor, int], Tensor | None]
"""Gets a layer and the count of its earlier choices, a router's scores `[tokens, experts]`, and how many to choose.
Returns the experts to take in place of the best."""

_PROMPT, _STEPS = 6, 2
_SAME = 1e-3
"""The oracle's logits are the same within this share. Another order of its FP32 sums moves them by about 1e-6."""


class _DoneError(Exception):
    """Ends a pass after the last layer that was asked for."""


class TappedPass:
    """One pass over all of `ids`, in which each layer's attention reads only this pass's K and V."""

    past = 0

    def __init__(self, model: Model, layout: Layout, tap: Tap, choose: Choose) -> None:
        self._model, self._layout, self._tap, self._choose = model, layout, tap, choose
        self._attention: dict[tuple[int, str], Site] = {}
        self._router: Site | None = None
        self._layer, self._choices, self._tokens = BEFORE, 0, 0
        self.states: dict[str, Tensor] = {}
        self.exits: dict[int, Any] = {}
        """What each layer that ran returned."""

    def run(self, ids: Sequence[int], keep: int, first: int, last: int, entry: Any, change: Change) -> None:
        """Runs the layers `first` to `last`, from `entry`, which is what the layer before them returned.

        What comes before the first layer always runs, since RoPE's table is made there. The head gets `keep` rows.
        """
        layout, model, self._tokens = self._layout, self._model, len(ids)
        entry = tree_map_only(Tensor, Tensor.clone, entry)
        with ExitStack() as undo:
            undo.enter_context(change.edited(model))  # first, so that an edit of attention gets what the tap wrote
            for site in (*layout.between(BEFORE, BEFORE), *layout.between(max(first, 0), last)):
                self._hook(site, undo)
            for index, layer in enumerate(model.module.get_submodule(layout.stack)):
                if index < first:
                    vars(layer)["forward"] = lambda *_args, **_named: entry
                    undo.callback(vars(layer).pop, "forward")
                elif index <= last + 1:
                    undo.enter_context(layer.register_forward_pre_hook(partial(self._begin, index, last)))
                    undo.enter_context(layer.register_forward_hook(partial(self._end, index, last)))
            undo.enter_context(around_attention(self._attend))
            if layout.routers:
                model = Intercepted(model, {torch.topk: self._topk, Tensor.topk: self._topk, F.linear: self._linear})
            with suppress(_DoneError):
                Changed(model, replace(change, paths=())).forward(torch.tensor([ids]), self, keep=keep)

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        for port, tensor in (("key", key), ("value", value)):
            self._show(self._attention.get((layer, port)), tensor)
        return key, value

    def _hook(self, site: Site, undo: ExitStack) -> None:
        part = self._model.module.get_submodule("" if site.port == "logits" else site.path)
        if site.port in ("query", "key", "value"):
            self._attention[site.layer, site.port] = site
        elif site.port == "input":
            hook = part.register_forward_pre_hook(  # before a floor's own hook, which may quantize the input
                lambda _part, args, named: self._show(site, first_input(args, named)), with_kwargs=True, prepend=True
            )
            undo.enter_context(hook)
        elif self._is_router_score(site):
            # The router chooses before it returns, so its scores are shown as soon as they are computed.
            undo.enter_context(part.register_forward_pre_hook(lambda *_: setattr(self, "_router", site)))
        else:
            port = "" if site.port == "logits" else site.port
            undo.enter_context(
                part.register_forward_hook(lambda _part, _args, out: self._show(site, dict(outputs_of(out)).get(port)))
            )

    def _is_router_score(self, site: Site) -> bool:
        made_by = self._layout.operations[self._layout.maker(site)]
        return site.path in self._layout.routers and (made_by.scope, made_by.name) == (site.path, "linear")

    def _show(self, site: Site | None, tensor: Tensor | None) -> None:
        if site and tensor is not None:
            self._tap(site, tensor.movedim(site.axis, 0))

    def _begin(self, index: int, last: int, *_: Any) -> None:
        if index > last:
            raise _DoneError
        self._layer, self._choices = index, 0

    def _end(self, index: int, last: int, _layer: nn.Module, _args: Any, output: Any) -> None:
        self.exits[index] = tree_map_only(Tensor, Tensor.clone, output)
        if index == last:
            raise _DoneError

    def _attend(self, attend: Callable[..., Any], part: nn.Module, query: Tensor, *args: Any, **named: Any) -> Any:
        self._show(self._attention.get((self._layer, "query")), query)
        return attend(part, query, *args, **named)

    def _linear(self, *args: Any, **named: Any) -> Tensor:
        result, site, self._router = F.linear(*args, **named), self._router, None
        self._show(site, result)
        return result

    def _topk(self, scores: Tensor, k: int, dim: int = -1, *more: Any, **named: Any) -> Any:
        chosen = None
        if dim in (-1, scores.ndim - 1) and scores.shape[:-1].numel() == self._tokens:
            chosen = self._choose((self._layer, self._choices), scores.reshape(self._tokens, -1), k)
            self._choices += 1
        if chosen is None:
            return torch.topk(scores, k, dim, *more, **named)
        chosen = chosen.to(scores.device, copy=True).reshape(*scores.shape[:-1], k)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


def checked_layout(model: Model, layout: Layout) -> Layout:
    """`layout`, if the model's layers can be run one at a time over a whole sequence. Raises NoLayoutError.

    Otherwise each module would be held against other values than the model's, and a healthy one would seem wrong.
    """
    count, ids = model.shape.layers, tuple(range(1, _PROMPT + _STEPS + 1))
    if count < getattr(model.config, "num_hidden_layers", count) or (
        not model.shape.states and len(model.shape.attending) < count
    ):
        raise NoLayoutError("the model's layers share K and V")
    cache, logits = OwnCache(model), []
    pieces = torch.tensor([ids]).split([_PROMPT, *[1] * _STEPS], dim=1)
    decoded = torch.cat([model.forward(piece, cache)[0] for piece in pieces])

    def tap(site: Site, tensor: Tensor) -> None:
        logits.extend([tensor.flatten(1).cpu()] * (site.port == "logits"))

    entry = None
    for layer in range(layout.layers + 1):
        (tapped := TappedPass(model, layout, tap, lambda *_: None)).run(ids, _STEPS + 1, layer, layer, entry, Change())
        entry = tapped.exits.get(layer)
    alike = len(logits) == 1 and logits[0][-len(decoded) :].shape == decoded.shape
    counted = decoded.isfinite()
    if not alike or (logits[0][-len(decoded) :] - decoded)[counted].norm() > _SAME * decoded[counted].norm():
        raise NoLayoutError("the model computes otherwise when its layers are run one at a time over a whole sequence")
    return layout
