"""The ways to make one module compute otherwise, from which a `Change` to the model is built."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from driftmatrix.models.around_attention import around_attention
from driftmatrix.models.change import Edit
from driftmatrix.models.grids import Grid
from driftmatrix.models.linear import unwidened
from driftmatrix.models.long_attention import LazyMask, in_blocks
from driftmatrix.models.lora import LORA, Lora
from driftmatrix.models.model import Model
from driftmatrix.models.quantized.emulation import WeightGrid
from driftmatrix.models.sites import first_input
from driftmatrix.models.streaming import changed
from driftmatrix.models.traits import Kind, weight_of
from driftmatrix.models.upcast import Upcast

Angles = Callable[[Tensor], Tensor]
"""Maps positions `[...]` to RoPE angles `[..., rotary_dim / 2]`."""


@contextmanager
def stored_as(part: Any, name: str, value: Tensor) -> Iterator[None]:
    """The module has this value for a parameter. Models that share the old value keep it."""
    widened = name in getattr(part, "parametrizations", ())
    holder, key = (part.parametrizations[name], "original") if widened else (part, name)
    held = holder._parameters if key in holder._parameters else holder._buffers
    # `staying_wide` keeps the widened value there. The model's own is set aside, so that it is not widened again.
    wide = parametrize._cache.pop((id(part), name), None)
    try:
        with holding(held, key, value):
            yield
    finally:
        parametrize._cache.pop((id(part), name), None)
        parametrize._cache.update({} if wide is None else {(id(part), name): wide})


def with_parameter(make: Callable[[Model, str], Tensor], name: str = "weight") -> Edit:
    """`make` gives the new value, laid out as by `weight_of`.

    The value exists only while its module runs, so that an edit to every layer holds one at a time.
    """

    def edit(model: Model, path: str) -> AbstractContextManager[Any]:
        part = model.module.get_submodule(path)

        def replaced() -> AbstractContextManager[None]:
            with model.aside():
                value = make(model, path)
                value = value.T if isinstance(part, Conv1D) and name == "weight" else value
                return stored_as(part, name, value.to(getattr(part, name)))

        return during_calls(part, replaced)

    return edit


def with_weight(make: Callable[[Tensor], Tensor]) -> Edit:
    """`make` gives the new weight from the module's own, in FP32."""
    return with_parameter(lambda model, path: make(weight_of(model, path).float()))


def with_grid(grid: WeightGrid, plain: Model) -> Edit:
    """For the model as a whole. `plain` is the same model as it is stored, which tells the weights to round."""
    paths = {part: path for path, part in plain.module.named_modules()}

    def of_weight(part: nn.Module, name: str, transposed: bool) -> Edit:
        def rounded(model: Model, path: str) -> Tensor:
            stored = grid.of_stored(transposed, getattr(model.module.get_submodule(path), name))
            return stored.T if isinstance(part, Conv1D) else stored

        if isinstance(part, nn.Embedding):  # only the rows that are looked up
            return with_output(lambda _model, _path, _given, rows: grid.rounded(rows))
        return with_parameter(rounded, name)

    edits = [(paths[found[0]], of_weight(*found)) for found in grid.weights_in(plain.module)]

    @contextmanager
    def edit(model: Model, _path: str) -> Iterator[None]:
        with ExitStack() as undo:
            for path, one in edits:
                undo.enter_context(one(model, path))
            yield

    return edit


def with_small_weight(name: str, make: Callable[[Tensor], Tensor]) -> Edit:
    """For a parameter or buffer under the module, which the module may use without calling the one that owns it."""

    def edit(model: Model, path: str) -> AbstractContextManager[Any]:
        owner, _, leaf = name.rpartition(".")
        part = model.module.get_submodule(path).get_submodule(owner)
        dtype = model.dtype if parametrize.is_parametrized(part, leaf) else getattr(part, leaf).dtype
        return stored_as(part, leaf, changed(unwidened(part, leaf), lambda own: make(own.float()), dtype))

    return edit


@contextmanager
def holding(held: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    """The dict has this value meanwhile."""
    before = {name: held[name]} if name in held else {}
    held[name] = value
    try:
        yield
    finally:
        if not before:
            del held[name]
        held.update(before)


@contextmanager
def during_calls(part: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Meanwhile each call of the module runs inside `context()`."""

    def begin(*_: Any) -> None:
        running.enter_context(context())

    with (
        ExitStack() as running,
        part.register_forward_pre_hook(begin),
        part.register_forward_hook(lambda *_: running.close(), prepend=True),
    ):
        yield


def with_attribute(name: str, value: Any) -> Edit:
    return lambda model, path: holding(vars(model.module.get_submodule(path)), name, value)


def with_output(compute: Callable[[Model, str, Tensor, Tensor], Tensor]) -> Edit:
    """`compute` gets the module's first input and its own first output."""

    def edit(model: Model, path: str) -> AbstractContextManager[Any]:
        def replaced(_part: nn.Module, args: Any, named: Any, own: Any) -> Any:
            first, *rest = own if isinstance(own, tuple) and own else (own,)
            if not isinstance(first, Tensor):
                return own
            made = compute(model, path, first_input(args, named), first).to(first.dtype)
            return (made, *rest) if isinstance(own, tuple) else made

        hook: AbstractContextManager[Any] = model.module.get_submodule(path).register_forward_hook(
            replaced, prepend=True, with_kwargs=True
        )
        return hook

    return edit


def narrowed(dtype: torch.dtype, kind: Kind) -> Edit:
    """The module's input and output are rounded to `dtype`; for attention, those of its kernel.

    FP8 has a scale for each token, and is only what the module is given.
    """

    def rounded(values: Any) -> Any:
        if not (isinstance(values, Tensor) and values.is_floating_point()):
            return values
        return (Grid.named("FP8 e4m3", "row").rounded(values) if dtype.itemsize == 1 else values.to(dtype)).to(values)

    @contextmanager
    def edit(model: Model, path: str) -> Iterator[None]:
        edited = model.module.get_submodule(path)

        def attend(own: Any, part: nn.Module, *given: Any, **named: Any) -> Any:
            if part is not edited:
                return own(part, *given, **named)
            mixed, *rest = own(part, *map(rounded, given[:3]), *given[3:], **named)
            return rounded(mixed), *rest

        with ExitStack() as undo:
            if kind == "attention":
                undo.enter_context(around_attention(attend))
            else:
                undo.enter_context(edited.register_forward_pre_hook(lambda _part, args: tuple(map(rounded, args))))
            if kind != "attention" and dtype.itemsize > 1:
                undo.enter_context(with_output(lambda *given: rounded(given[-1]))(model, path))
            yield

    return edit


def with_angles(angles: Angles, gain: float | None = None) -> Edit:
    """For the module that makes RoPE's table. `gain` is the factor on cosine and sine, where it is not the model's."""

    def edit(model: Model, path: str) -> AbstractContextManager[Any]:
        turn = partial(_table_for, angles, gain, torch.promote_types(model.dtype, torch.float32))
        hook: AbstractContextManager[Any] = model.module.get_submodule(path).register_forward_hook(
            turn, with_kwargs=True
        )
        return hook

    return edit


def _table_for(
    angles: Angles, gain: float | None, dtype: torch.dtype, table: Any, inputs: Any, named: Any, own: Any
) -> Any:
    """The module's cosines and sines, or its complex numbers, for other angles and in its own layout."""
    given = inspect.signature(table.forward).bind(*inputs, **named).arguments
    axes = given["position_ids"].shape[:-2]  # on text, M-RoPE's three axes are equal
    # At position 1 a column's angle is its frequency, which tells the pair of dimensions that it serves.
    wide = {next(iter(given)): next(iter(given.values())).float()}
    first = table.forward(**given | wide | {"position_ids": given["position_ids"].new_ones(*axes, 1, 1)})
    shown = (first if isinstance(first, Tensor) else torch.complex(*first)).angle().flatten().cpu()
    pairs = (shown[:, None] - table.inv_freq.cpu()).abs().argmin(1)
    turns = angles(given["position_ids"][(0,) * len(axes)].cpu())[..., pairs].to(dtype)
    gain = gain or getattr(table, "attention_scaling", 1.0)
    cosine, sine = turns.cos() * gain, turns.sin() * gain
    if isinstance(own, Tensor):
        return torch.complex(cosine, sine).to(own).expand_as(own)
    return cosine.to(own[0]).expand_as(own[0]), sine.to(own[0]).expand_as(own[0])


def with_attention(
    factor: float = 1.0, cap: float | None = None, kv_head: Callable[[Tensor, int], Tensor] | None = None
) -> Edit:
    """`factor` multiplies the scale. `cap` replaces the soft cap, and 0 removes it. `kv_head` maps the query heads,
    given the number of KV heads. The empty path stands for every attention."""

    def edit(model: Model, path: str) -> AbstractContextManager[Any]:
        edited = model.module.get_submodule(path)

        def attend(
            own: Any, part: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **named: Any
        ) -> Any:
            if path and part is not edited:
                return own(part, query, key, value, *args, **named)
            named["scaling"] = factor * (named.get("scaling") or query.shape[-1] ** -0.5)
            if cap is None and kv_head is None:
                return own(part, query, key, value, *args, **named)
            heads, count = torch.arange(query.shape[1]), key.shape[1]
            read = kv_head(heads, count) if kv_head else heads * count // len(heads)
            mask, limit = args[0] if args else named.get("attention_mask"), named.get("softcap") if cap is None else cap
            plain = partial(_plain_attention, scale=named["scaling"], cap=limit)
            if mask is None:
                mask = LazyMask.of(partial(_causal, query.shape[2], key.shape[2], query.device), query.shape[2])
            return in_blocks(plain, part, query, key[:, read], value[:, read], mask)

        return around_attention(attend)

    return edit


def _causal(queries: int, keys: int, device: torch.device, start: int, stop: int) -> Tensor:
    columns = torch.arange(keys, device=device)
    return (columns <= columns[keys - queries :][start:stop, None])[None, None]


def _plain_attention(
    _part: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, cap: float | None
) -> tuple[Tensor, None]:
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * scale
    scores = (scores / cap).tanh() * cap if cap else scores
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return (scores.softmax(-1) @ value.to(wide)).to(query.dtype).transpose(1, 2).contiguous(), None


def with_model(other: Callable[[bool], Model]) -> Edit:
    """For the model as a whole: another one computes in its place. `other` is told whether the oracle is meant."""
    return lambda model, _path: holding(vars(model.module), "forward", other(isinstance(model, Upcast)).module.forward)


def with_lora(make: Callable[[Lora], Lora | None]) -> Edit:
    """`make` gives the module's update from its own, and is called once for each."""
    made = cache(make)

    def edit(model: Model, path: str) -> AbstractContextManager[Any]:
        held = vars(model.module.get_submodule(path))
        return holding(held, LORA, made(held[LORA]))

    return edit


def with_lora_merged(dtype: torch.dtype) -> Edit:
    """The module's update is added to its weight, which is then stored in `dtype`."""

    @contextmanager
    def edit(model: Model, path: str) -> Iterator[None]:
        lora: Lora = vars(part := model.module.get_submodule(path))[LORA]

        def merged(*_: Any) -> Tensor:
            return lora.merged().to(dtype).T if isinstance(part, nn.Embedding) else lora.merged().to(dtype)

        with with_parameter(merged)(model, path), holding(vars(part), LORA, None):
            yield

    return edit
