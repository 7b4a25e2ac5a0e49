"""The tensors inside a model that live can be compared at, and which operations lie between them.

All of it is learnt from two short forward passes, so nothing here knows an architecture.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from driftmatrix.models.around_attention import around_attention
from driftmatrix.models.model import Model, logits_in

BEFORE = -1
"""The `layer` of all that comes before the first layer. What comes after the last has the number of layers."""
_LENGTHS = (5, 11)
"""The lengths of the two trial passes, in tokens. The axis that follows these lengths is a tensor's token axis."""


@dataclass(frozen=True, eq=False)
class Site:
    """A tensor with one row for each token."""

    path: str
    """The path of the module, as transformers names it."""
    port: str
    """Empty for the module's output. Otherwise `input`; `1` or `2` for its further outputs; `query`, `key` or `value`
    as attention reads them, after RoPE; or `logits`."""
    layer: int
    axis: int
    width: int
    node: int
    """The operation that makes it."""
    repeats: bool
    """The tensor is the same as an earlier site's, as an MLP's output is that of its last projection."""
    whole: bool
    """The tensor holds whole numbers: the experts that a router chose."""

    @property
    def name(self) -> str:
        return f"{self.path}:{self.port}" if self.port else self.path


@dataclass(frozen=True)
class Operation:
    scope: str | None
    """The module that it runs in. None where a tensor is only passed on, or depends on positions alone."""
    inputs: tuple[int, ...]
    name: str = ""

    @property
    def is_linear(self) -> bool:
        return self.name in ("linear", "addmm")


@dataclass(frozen=True)
class Layout:
    sites: tuple[Site, ...]
    """All sites, in the order in which they are computed."""
    operations: tuple[Operation, ...]
    stack: str
    """The path of the list of layers, such as `model.layers`."""
    layers: int
    embedding: str
    head: str
    kv_heads: int
    head_dim: int

    @cached_property
    def by_name(self) -> dict[str, Site]:
        return {site.name: site for site in self.sites}

    @cached_property
    def routers(self) -> frozenset[str]:
        """The modules that choose experts."""
        return frozenset(one.scope for one in self.operations if one.name == "topk" and one.scope)

    def between(self, first: int, last: int) -> list[Site]:
        return [site for site in self.sites if first <= site.layer <= last]

    def maker(self, site: Site) -> int:
        """The operation that computed the site's tensor, before any modules passed it on."""
        node = site.node
        while self.operations[node].scope is None and self.operations[node].inputs:
            node = self.operations[node].inputs[0]
        return node

    def layer_of(self, path: str) -> int:
        if path.startswith(f"{self.stack}."):
            return int(path.removeprefix(f"{self.stack}.").replace(":", ".").partition(".")[0])
        return self.by_name[path].layer if path in self.by_name else BEFORE

    def role(self, name: str) -> str:
        """A path or a site's name, with `{n}` for the number of its layer."""
        layer = self.layer_of(name)
        return name.replace(f"{self.stack}.{layer}", f"{self.stack}.{{n}}", 1) if 0 <= layer < self.layers else name

    def in_layer(self, path: str, layer: int | str) -> str:
        """The path of the module with the same role in another layer."""
        return self.role(path).replace("{n}", str(layer))

    def behind(self, site: Site, known: Collection[int]) -> tuple[set[int], set[int]]:
        """The operations that compute `site` from the `known` ones, and which of those it is computed from."""
        region, sources, waiting = {site.node}, set(), list(self.operations[site.node].inputs)
        while waiting:
            if (node := waiting.pop()) in known:
                sources.add(node)
            elif node not in region:
                region.add(node)
                waiting += self.operations[node].inputs
        return region, sources


def own_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The model's modules by name, without the helpers that widen the oracle's weights."""
    return ((path, part) for path, part in root.named_modules() if path and "parametrizations" not in path)


def first_input(args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return args[0] if args else named.get("hidden_states")


def outputs_of(output: Any) -> Iterator[tuple[str, Tensor]]:
    """Each tensor that a module returns, with its port."""
    items = output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else [output]
    return ((str(index or ""), item) for index, item in enumerate(items) if isinstance(item, Tensor))


class NoLayoutError(Exception):
    """The model's modules cannot be judged one by one. The message says why."""


def layout_of(model: Model) -> Layout:
    paths = {id(part): path for path, part in own_modules(model.module)}
    counts = (model.shape.layers, getattr(model.config, "num_hidden_layers", None))  # layers may share K and V
    lists = [
        path for path, part in own_modules(model.module) if isinstance(part, nn.ModuleList) and len(part) in counts
    ]
    embedding, head = (paths.get(id(part)) for part in _ends(model.module))
    beside = (embedding or "").rpartition(".")[0]
    lists.sort(key=lambda path: not path.startswith(beside))  # a wrapper has its vision tower's layers too
    if not (embedding and head):
        raise NoLayoutError("the model has no plain embedding and head")
    tries = ((stack, _Tracer(model, stack, head).run(_LENGTHS[0])) for stack in lists)
    stack, short = next((pair for pair in tries if any(seen.layer != BEFORE for seen in pair[1].seen)), (None, None))
    if not (stack and short):
        raise NoLayoutError("the model has no plain list of layers")
    long = _Tracer(model, stack, head).run(_LENGTHS[1])
    # A router chooses among as many experts at any length, where sparse attention chooses among the tokens.
    routed = {(layer, count) for layer, count, _ in short.choices & long.choices}
    calls = Counter((seen.path, seen.port) for seen in long.seen)
    shapes = {(seen.path, seen.port): seen.shape for seen in short.seen}
    sites = []
    for seen in long.seen:
        other = shapes.get((seen.path, seen.port), ())
        axes = [axis for axis, pair in enumerate(zip(other, seen.shape, strict=False)) if pair[0] != pair[1]]
        by_token = len(axes) == 1 and (other[axes[0]], seen.shape[axes[0]]) == _LENGTHS
        width = seen.shape.numel() // _LENGTHS[1]
        # Inside the experts, rows are sorted by expert and not by token.
        is_plain = by_token and calls[seen.path, seen.port] == 1 and ".experts." not in seen.path
        if is_plain and (not seen.whole or (seen.layer, width) in routed):
            sites.append(Site(seen.path, seen.port, seen.layer, axes[0], width, seen.node, seen.repeats, seen.whole))
    return Layout(
        tuple(sites),
        tuple(long.operations),
        stack,
        len(model.module.get_submodule(stack)),
        embedding,
        head,
        model.shape.kv_heads,
        model.shape.head_dim,
    )


def _ends(module: Any) -> tuple[nn.Module, nn.Module]:
    return module.get_input_embeddings(), module.get_output_embeddings()


@dataclass(frozen=True)
class _Seen:
    path: str
    port: str
    layer: int
    shape: torch.Size
    node: int
    repeats: bool
    whole: bool


@dataclass
class _Traced:
    seen: list[_Seen] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    choices: set[tuple[int, int, int]] = field(default_factory=set)
    """For each `topk`: its layer, how many it takes, and out of how many."""


class _Tracer(TorchFunctionMode):
    """Notes every operation on a tensor that came from a module. It also serves as the pass's cache."""

    past = 0

    def __init__(self, model: Model, stack: str, head: str) -> None:
        super().__init__()
        self._model, self._stack, self._layer = model, stack, BEFORE
        self._scopes = [head]  # what the model does to the head's output counts as part of the head
        self._nodes: dict[int, tuple[Tensor, int]] = {}  # the tensor is held so that its id is not used again
        self._at_site: set[int] = set()
        self._traced = _Traced()
        self.states: dict[str, Tensor] = {}

    def run(self, tokens: int) -> _Traced:
        with ExitStack() as undo:
            for path, part in own_modules(self._model.module):
                undo.enter_context(part.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                undo.enter_context(part.register_forward_hook(partial(self._leave, path), with_kwargs=True))
            undo.enter_context(self._model.module.register_forward_hook(self._finish))
            undo.enter_context(around_attention(self._attend))
            with self:
                self._model.forward(torch.arange(1, tokens + 1)[None], self, keep=tokens)
        return self._traced

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        for port, tensor in (("key", key), ("value", value)):
            self._note(self._scopes[-1], port, tensor, scope=self._scopes[-1])
        return key, value

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name == "topk" and args:
            self._traced.choices.add((self._layer, result[1].shape[-1], args[0].shape[-1]))
        if given := [item for item in tree_leaves((args, kwargs)) if id(item) in self._nodes]:
            in_place = name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))
            for tensor in tree_leaves(args[0] if name == "__setitem__" else result):
                if isinstance(tensor, Tensor):
                    same = tensor.data_ptr() == given[0].data_ptr() and tensor.numel() == given[0].numel()
                    if same and not in_place:
                        self._nodes[id(tensor)] = tensor, self._nodes[id(given[0])][1]
                    else:
                        self._made(tensor, self._scopes[-1], given, name)
        return result

    def _made(self, tensor: Tensor, scope: str | None, given: list[Any], name: str = "") -> int:
        inputs = tuple(self._nodes[id(item)][1] for item in given if id(item) in self._nodes)
        self._traced.operations.append(Operation(scope, inputs, name))
        self._nodes[id(tensor)] = tensor, len(self._traced.operations) - 1
        return len(self._traced.operations) - 1

    def _note(self, path: str, port: str, tensor: Tensor, scope: str | None = None) -> None:
        if id(tensor) in self._nodes:
            node = self._nodes[id(tensor)][1]
            repeats, whole = node in self._at_site, not tensor.is_floating_point()
            if port != "input":
                node = self._made(tensor, scope, [tensor])
            if not (repeats and port == "input"):
                self._traced.seen.append(_Seen(path, port, self._layer, tensor.shape, node, repeats, whole))
            self._at_site.add(node)

    def _enter(self, path: str, _part: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        self._scopes.append(path)
        if path.rpartition(".")[0] == self._stack:
            self._layer = int(path.rpartition(".")[2])
        if isinstance(given := first_input(args, named), Tensor):
            self._note(path, "input", given)

    def _leave(self, path: str, part: nn.Module, args: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
        for port, tensor in outputs_of(output):
            if id(tensor) not in self._nodes and tensor.is_floating_point():  # an embedding, or RoPE's table
                learnt = next(part.parameters(), None) is not None
                self._made(tensor, path if learnt else None, tree_leaves((args, named)) if learnt else [])
            self._note(path, port, tensor)
        if self._scopes.pop().rpartition(".")[0] == self._stack:
            self._layer += 1

    def _attend(self, attend: Callable[..., Any], part: nn.Module, query: Tensor, *args: Any, **named: Any) -> Any:
        self._note(self._scopes[-1], "query", query)
        return attend(part, query, *args, **named)

    def _finish(self, _root: nn.Module, _args: Any, output: Any) -> None:
        self._note(self._scopes[0], "logits", logits_in(output))
