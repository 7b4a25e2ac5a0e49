"""Which of transformers' classes generates a checkpoint's text."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.models.own_code import own_class
from driftmatrix.models.quantized.gguf_config import gguf_config

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_MAKERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")


def config_of(checkpoint: Checkpoint) -> Any:
    """transformers' config without its quantization settings, since weights are dequantized before it gets them."""
    if checkpoint.gguf:
        return gguf_config(checkpoint)
    kind = own_class(checkpoint, "AutoConfig") or transformers.AutoConfig
    config = kind.from_pretrained(checkpoint.folder, trust_remote_code=False)
    for holder in (config, config.get_text_config()):
        vars(holder).pop("quantization_config", None)
    if hasattr(config, "rescale_every"):  # RWKV would halve weights in place, which its twins share
        config.rescale_every = 0
    return config


def maker_of(config: Any) -> Any:
    """The auto class whose model the checkpoint names, or else the first that has this config, or None.

    A multimodal wrapper is given text alone.
    """
    makers = [maker for name in _MAKERS if type(config) in (maker := getattr(transformers, name))._model_mapping]
    named = [maker for maker in makers if maker._model_mapping[type(config)].__name__ in (config.architectures or ())]
    return next(iter(named or makers), None)


def own_model(checkpoint: Checkpoint) -> Any:
    """The class in the checkpoint's own code, if that is to run."""
    return own_class(checkpoint, *_MAKERS)


def skeleton_of(checkpoint: Checkpoint, dtype: torch.dtype, **options: Any) -> Any:
    """The model without its weights."""
    config, own = copy.deepcopy(config_of(checkpoint)), own_model(checkpoint)
    with without_weights(), torch.random.fork_rng([]):
        return (
            own._from_config(config, dtype=dtype)
            if own
            else maker_of(config).from_config(config, dtype=dtype, **options)
        )


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules that are built meanwhile have real buffers, and weights that take no memory."""

    def weightless(_part: nn.Module, _name: str, weight: nn.Parameter) -> nn.Parameter:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(weightless):  # type: ignore[arg-type]
        yield


def built_without_weights(kind: Any, config: Any) -> Any:
    with without_weights(), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        return kind(copy.deepcopy(config))


def derived_buffers(module: Any) -> dict[str, Tensor]:
    """Constants that come from the config, such as RoPE's frequencies, computed anew in torch's default dtype."""
    fresh = built_without_weights(type(module), module.config)
    stored = fresh.state_dict()
    return {name: buffer for name, buffer in fresh.named_buffers(remove_duplicate=False) if name not in stored}
