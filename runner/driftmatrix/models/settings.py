"""The values in a model's config, and how to give a loaded model another value for one of them.

The model is built again without weights, with the other value. Whatever differs from the usual build is then set in the
loaded model for the length of a pass. So nothing here knows an architecture, and no weight is copied.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, PreTrainedConfig

from driftmatrix.errors import UnrunnableError
from driftmatrix.models.architecture import built_without_weights
from driftmatrix.models.change import Edit
from driftmatrix.models.edits import during_calls, holding, with_small_weight
from driftmatrix.models.model import Model, OwnCache

Key = tuple[str | int, ...]
"""The names and indices that lead from the text model's config to one value."""

_SHORT_LIST = 8
"""Each number in a list of up to so many is a setting of its own."""


@dataclass(frozen=True)
class _Difference:
    path: str
    edit: Edit


class Settings:
    """It holds no weights, so it can outlive the model that it was made from."""

    def __init__(self, model: Model) -> None:
        self._kind, self._config = type(model.module), copy.deepcopy(model.module.config)
        with _reading(model.config) as self._read_when_built:
            self._usual = built_without_weights(self._kind, self._config)
        self._differences: dict[tuple[Key, str], list[_Difference] | None] = {}
        self._read_in_a_pass: set[str] | None = None
        self.config = self._config.get_text_config()

    def values(self) -> dict[Key, Any]:
        """Every value, nested ones too. A dict or a list is listed as well as what is in it."""
        return dict(pair for name, value in vars(self.config).items() for pair in _nested((name,), value))

    def defaults(self, name: str) -> list[Any]:
        """What a key is where a config lacks it: in this architecture, and in a plain Llama."""
        if name == "rope_theta":
            return [getattr(kind, "default_theta", None) for kind in (self.config, LlamaConfig)]
        return [field.default for kind in (self.config, LlamaConfig) for field in fields(kind) if field.name == name]

    def is_read(self, key: Key, model: Model) -> bool:
        return key[0] in self._read_when_built or key[0] in self._in_a_pass(model)

    def has_effect(self, key: Key, value: Any, model: Model) -> bool:
        """False where the model has no use for the value, as for a length that only sizes a table of constants."""
        return bool(self._differing(key, value)) or key[0] in self._in_a_pass(model)

    def edit(self, key: Key, value: Any) -> Edit | None:
        """An edit for the whole model, or for one layer. None if that value would need other weights."""
        if (differences := self._differing(key, value)) is None:
            return None
        top = _with(getattr(self.config, str(key[0]), None), key[1:], value)

        @contextmanager
        def in_configs(model: Model, part: nn.Module) -> Iterator[None]:
            configs = (vars(inner).get("config") for inner in part.modules())
            with ExitStack() as undo:
                for config in {id(one): one for one in (model.config, *configs)}.values():
                    if type(config) is type(model.config):
                        undo.enter_context(holding(vars(config), str(key[0]), top))
                yield

        @contextmanager
        def edit(model: Model, path: str) -> Iterator[None]:
            with ExitStack() as undo:
                part = model.module.get_submodule(path)
                undo.enter_context(during_calls(part, partial(in_configs, model, part)))
                for one in differences:
                    if not path or f"{one.path}.".startswith(f"{path}."):
                        undo.enter_context(one.edit(model, one.path))
                try:
                    yield
                except Exception as error:
                    raise UnrunnableError from error

        return edit

    def _in_a_pass(self, model: Model) -> set[str]:
        if self._read_in_a_pass is None:
            with _reading(model.config) as self._read_in_a_pass:
                model.forward(torch.arange(1, 4)[None], OwnCache(model))
        return self._read_in_a_pass

    def _differing(self, key: Key, value: Any) -> list[_Difference] | None:
        if key[0] not in self._read_when_built:
            return []
        if (key, repr(value)) not in self._differences:
            config = copy.deepcopy(self._config)
            held = vars(config.get_text_config())
            held[key[0]] = _with(held.get(key[0]), key[1:], value)
            try:
                found = _differences(self._usual, built_without_weights(self._kind, config))
            except Exception:  # each family refuses a value in a way of its own
                found = None
            self._differences[key, repr(value)] = found
        return self._differences[key, repr(value)]


def _nested(key: Key, value: Any) -> Iterator[tuple[Key, Any]]:
    yield key, value
    if isinstance(value, dict | PreTrainedConfig):
        for name, inner in (value if isinstance(value, dict) else vars(value)).items():
            yield from _nested((*key, name), inner)
    elif isinstance(value, list | tuple) and len(value) <= _SHORT_LIST:
        yield from (((*key, index), inner) for index, inner in enumerate(value) if isinstance(inner, float))


def _with(holder: Any, key: Key, value: Any) -> Any:
    """A copy of `holder` with `value` at `key`."""
    if not key:
        return value
    if isinstance(holder, list | tuple):
        return [value if index == key[0] else inner for index, inner in enumerate(holder)]
    holder = copy.copy(holder)
    held = holder if isinstance(holder, dict) else vars(holder)
    held[key[0]] = _with(held.get(key[0]), key[1:], value)
    return holder


@contextmanager
def _reading(config: Any) -> Iterator[set[str]]:
    """Notes the names that are read from any config of this class meanwhile."""
    kind: Any = type(config)
    read = set[str]()
    own, get = vars(kind).get("__getattribute__"), kind.__getattribute__

    def noting(self: Any, name: str) -> Any:
        read.add(kind.attribute_map.get(name, name))
        return get(self, name)

    kind.__getattribute__ = noting
    try:
        yield read
    finally:
        if own:
            kind.__getattribute__ = own
        else:
            del kind.__getattribute__


def _differences(usual: nn.Module, other: nn.Module) -> list[_Difference] | None:
    """The edits that make `usual` compute as `other` does; None if `other` has a weight that `usual` lacks."""
    ours, theirs = usual.state_dict(), other.state_dict()
    if any(name not in ours or ours[name].shape != weight.shape for name, weight in theirs.items()):
        return None
    found, parts = [], dict(other.named_modules(remove_duplicate=False))
    for path, part in usual.named_modules():
        if (new := parts.get(path)) is None:
            continue
        if type(new) is not type(part):
            if new.state_dict():
                return None
            found.append(_Difference(path, _setting(vars, "forward", new.forward)))
            continue
        found += [_Difference(path, edit) for edit in _edits(part, new)]
    return found


def _edits(part: nn.Module, new: nn.Module) -> Iterator[Edit]:
    """The edits for one module, apart from those inside it."""
    for name, value in vars(new).items():
        if not name.startswith("_") and _is_plain(value) and not _same(vars(part).get(name, _same), value):
            yield _setting(vars, name, value)  # which also hides a module that has become None
    for name, value in new._buffers.items():
        if name in new._non_persistent_buffers_set and not _same(part._buffers.get(name), value):
            yield _setting(lambda one: one._buffers, name, value)
    for name, child in new._modules.items():
        if part._modules.get(name) is None and child is not None:
            yield _setting(vars, name, child)
    if part._parameters.get("bias") is not None and getattr(new, "bias", None) is None:
        yield with_small_weight("bias", torch.zeros_like)


def _setting(holder: Callable[[Any], dict[str, Any]], name: str, value: Any) -> Edit:
    def edit(model: Model, path: str) -> Any:
        held = holder(model.module.get_submodule(path))
        is_tensor = isinstance(value, Tensor) and isinstance(held.get(name), Tensor)
        return holding(held, name, value.to(held[name]) if is_tensor else value)

    return edit


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    is_function = inspect.isbuiltin(value) or (inspect.isfunction(value) and not value.__closure__)
    return value is None or is_function or isinstance(value, int | float | str | Tensor)


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return ours.shape == theirs.shape and (ours.is_meta or torch.equal(ours, theirs))
    if inspect.isfunction(ours) and inspect.isfunction(theirs):
        return ours.__code__ is theirs.__code__
    return repr(ours) == repr(theirs)
