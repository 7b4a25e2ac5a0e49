"""What two models that should be one can be compared in: their weights, their settings and their layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from driftmatrix.models.edits import stored_as
from driftmatrix.models.model import Model, OwnCache
from driftmatrix.models.sites import first_input, outputs_of
from driftmatrix.models.traits import epsilons_of, rope_of

_SETTINGS = (
    "hidden_act",
    "sliding_window",
    "query_pre_attn_scalar",
    "num_experts_per_tok",
    "norm_topk_prob",
    "routed_scaling_factor",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "logits_scaling",
    "embedding_multiplier",
    "residual_multiplier",
    "attention_multiplier",
)
_TOKENS = 64


def _plain(name: str) -> str:
    """The name without a wrapper's prefix, since a converter may keep only the text model."""
    return name.replace("language_model.", "").replace("text_model.", "")


def tensors_of(model: Model) -> dict[str, Tensor]:
    return {_plain(name): one for name, one in model.module.state_dict().items() if one.is_floating_point()}


def settings_of(model: Model) -> dict[str, object]:
    """The settings that no weight shows, by their names in a finding.

    The RoPE base comes before the frequencies it gives.
    """
    found: dict[str, Any] = {"norm epsilon": next(iter(epsilons_of(model).values()), None)}
    if rope := rope_of(model):
        found |= {"RoPE base": rope.base, "RoPE attention factor": rope.gain}
    found |= {_plain(name): one.cpu() for name, one in model.module.named_buffers() if name.endswith("inv_freq")}
    return found | {name: value for name, value in vars(model.config).items() if name in _SETTINGS}


def _layers(model: Model) -> Iterator[tuple[str, nn.Module]]:
    for path, part in model.module.named_modules():
        steps = path.split(".")
        if steps[-1].isdigit() and not any(step.isdigit() or step == "parametrizations" for step in steps[:-1]):
            yield path, part


def layer_errors(oracle: Model, weights: Mapping[str, Callable[[], Tensor]], text: Sequence[int]) -> dict[str, float]:
    """For each layer, how far what it adds moves once it has these `weights`: as a share, at the median token.

    Each layer gets the input that it had before, and has the other weights only while it runs.
    """
    seen: dict[str, tuple[Tensor, Tensor]] = {}
    errors: dict[str, float] = {}
    changed = ExitStack()

    def note(path: str, _part: nn.Module, args: Any, named: Any, output: Any) -> None:
        seen[path] = first_input(args, named), next(outputs_of(output))[1]

    def feed(path: str, layer: nn.Module, args: Any, named: Any) -> Any:
        for inner, _ in list(layer.named_parameters()):
            owner, _, name = inner.replace("parametrizations.", "").removesuffix(".original").rpartition(".")
            if make := weights.get(".".join(filter(None, (_plain(path), owner, name)))):
                changed.enter_context(stored_as(layer.get_submodule(owner), name, make().to(oracle.device)))
        return ((seen[path][0], *args[1:]), named) if args else (args, {**named, "hidden_states": seen[path][0]})

    def measure(path: str, _part: nn.Module, _args: Any, output: Any) -> None:
        changed.close()
        given, truth = seen[path]
        error = (next(outputs_of(output))[1] - truth).norm(dim=-1) / (truth - given).norm(dim=-1)
        errors[_plain(path)] = float(error.nan_to_num(torch.inf).median())

    ids = torch.tensor([text[:_TOKENS]])
    with ExitStack() as undo:
        for path, part in _layers(oracle):
            undo.enter_context(part.register_forward_hook(partial(note, path), with_kwargs=True))
        oracle.forward(ids, OwnCache(oracle))
    with ExitStack() as undo, changed:
        for path, part in _layers(oracle):
            undo.enter_context(part.register_forward_pre_hook(partial(feed, path), with_kwargs=True))
            undo.enter_context(part.register_forward_hook(partial(measure, path)))
        oracle.forward(ids, OwnCache(oracle))
    return errors
