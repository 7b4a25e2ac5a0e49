"""Reads a PEFT adapter's tensors, and puts each in its place in a model. One without a place is an error."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from driftmatrix.checkpoint.adapter import Adapter
from driftmatrix.errors import InputError
from driftmatrix.models.lora import Lora, attach, can_adapt, is_transposed, loras_of
from driftmatrix.models.model import Model
from driftmatrix.models.parts import NOT_FOR_TEXT

_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|B\.bias|magnitude_vector)(?:\.default)?(?:\.weight)?")
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save(\.default)?)\.")


@dataclass(frozen=True)
class Placed:
    """An adapter's tensors, by the paths that a model has for them."""

    factors: dict[str, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    """For each adapted module: `A`, `B`, and any `B.bias` or `magnitude_vector`."""
    alphas: dict[str, float] = field(default_factory=dict)
    saved: dict[str, Tensor] = field(default_factory=dict)
    """The weights that are replaced whole."""


def placed_in(module: Any, adapter: Adapter) -> Placed:
    """`module` need have no weights. Raises InputError unless the adapter fits it."""

    def misfit(what: str) -> InputError:
        base = f" It was trained on {adapter.base}." if adapter.base else ""
        return InputError(f"adapter={adapter.name} does not fit the model: {what}.{base} Check model=.")

    parts, weights, placed = dict(module.named_modules()), module.state_dict(keep_vars=True), Placed()
    for key, tensor in _tensors(adapter).items():
        factor = _FACTOR.fullmatch(name := _WRAPPERS.sub("", key))
        if not (path := _path(factor[1], parts) if factor else _path(name, weights)):
            raise misfit(f"the model has no place for {name}")
        if factor:
            placed.factors[path][factor[2]], placed.alphas[path] = tensor, adapter.alpha(factor[1])
        elif tensor.shape != weights[path].shape:
            raise misfit(f"{name} has the shape {list(tensor.shape)}, and the model's {list(weights[path].shape)}")
        else:
            # peft unties a module that it saves. The weight under an update stays tied.
            tied = (other for other, weight in weights.items() if ".base_layer." in key and weight is weights[path])
            placed.saved.update(dict.fromkeys([path, *(one for one in tied if one not in placed.saved)], tensor))
    wanted = {"A", "B", *["magnitude_vector"] * bool(adapter.config.get("use_dora"))}
    for path, factors in placed.factors.items():
        if not can_adapt(part := parts[path]):
            raise misfit(f"{path} is a {type(part).__name__}, and only linear layers and embeddings are adapted")
        if odd := wanted ^ (factors.keys() - {"B.bias"}):
            raise misfit(f"lora_{min(odd)} of {path} is {'missing' if min(odd) in wanted else 'not in its config'}")
        own, up, down = part.weight.shape[:: -1 if is_transposed(part) else 1], factors["B"].shape, factors["A"].shape
        if (up, down) != ((own[0], *down[:1]), (*up[1:], own[1])):
            raise misfit(f"the update of {path} is {list(up)} times {list(down)}, and its weight {list(own)}")
    if not placed.factors:
        raise InputError(f"adapter={adapter.name}: {adapter.weights.name} holds no LoRA weights. Save it again.")
    return placed


def with_adapter(model: Model, adapter: Adapter, exact: bool = False) -> Model:
    """A twin of `model` with the adapter. With `exact`, the weights that it replaces keep the dtype that they have."""
    module = model.twin()
    placed = placed_in(module, adapter)
    for path, tensor in placed.saved.items() if adapter.with_saved else ():
        owner, _, leaf = path.rpartition(".")
        part = module.get_submodule(owner)
        value = tensor.to(model.device, tensor.dtype if exact else getattr(part, leaf).dtype)
        setattr(part, leaf, nn.Parameter(value, requires_grad=False) if leaf in part._parameters else value)
    for path, stored in placed.factors.items():
        part, alpha = module.get_submodule(path), placed.alphas[path]
        own = {name: tensor.to(model.device, torch.float32) for name, tensor in stored.items()}
        scale = alpha / len(own["A"]) ** (0.5 if adapter.config.get("use_rslora") else 1)
        more = own.get("B.bias"), own.get("magnitude_vector")
        attach(part, Lora(own["A"], own["B"], alpha, scale, part.weight, is_transposed(part), *more))
    return Model(module, model.dtype)


def merged_weights(model: Model, adapter: Adapter) -> dict[str, Tensor]:
    """Each weight that the adapter changes, by its name, with the update added in FP32. `model` has the adapter."""
    weights, saved = dict(model.module.state_dict()), placed_in(model.module, adapter).saved
    merged = dict(saved)
    for path, lora in loras_of(model.module).items():
        merged[f"{path}.weight"] = lora.merged().T if lora.transposed else lora.merged()
        if lora.bias is not None:
            merged[f"{path}.bias"] = weights.get(f"{path}.bias", 0) + lora.scale * lora.bias
    return merged


@torch.inference_mode(False)
def _tensors(adapter: Adapter) -> dict[str, Tensor]:
    path = adapter.weights
    try:
        read = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        return {str(name): tensor.detach() for name, tensor in read.items()}
    except Exception as error:  # safetensors and pickle have errors of their own
        raise InputError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). Save the adapter again."
        ) from None


def _path(name: str, known: Iterable[str]) -> str | None:
    """The model's own spelling of a path. A wrapper around the language model adds or moves steps at its start."""
    if name in known:
        return name
    alike = [one for one in known if bool(NOT_FOR_TEXT.search(one)) == bool(NOT_FOR_TEXT.search(name))]
    steps = name.split(".")
    last = next(
        (at - 1 for at, step in enumerate(steps) if step.isdecimal()),
        len(steps) - 1 - (steps[-1] in ("weight", "bias")),
    )
    for start in range(max(last, 0) + 1):
        if len(found := [one for one in alike if f".{one}".endswith(".".join(["", *steps[start:]]))]) == 1:
            return found[0]
    return None
