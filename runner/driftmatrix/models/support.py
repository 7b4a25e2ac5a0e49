"""Refuses what the routes cannot serve, before any weights load."""

from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.checkpoint.scheme import scheme_of
from driftmatrix.errors import InputError, describe
from driftmatrix.extras import install_hint
from driftmatrix.models.architecture import config_of, maker_of, own_model
from driftmatrix.models.numerics import widest
from driftmatrix.models.quantized.gguf_tensors import GgufTensors

_EXTRAS = {"gguf": ("gguf",), "compressed-tensors": ("compressed_tensors",)}


def check_supported(checkpoint: Checkpoint) -> None:
    if not checkpoint.runs_with:
        return
    if (scheme := scheme_of(checkpoint)) and not all(map(find_spec, _EXTRAS.get(scheme.format, ()))):
        raise InputError(
            f"model={checkpoint.name}: reading {scheme.format} needs more packages. {install_hint(scheme.format)}"
        )
    if reason := _obstacle(checkpoint):
        raise InputError(f"model={checkpoint.name}: {reason}")
    if checkpoint.gguf:
        GgufTensors(checkpoint)  # which refuses tensors that are not those of the model
        return
    if not checkpoint.on_hub and not any(
        path.suffix in (".safetensors", ".bin") for path in checkpoint.folder.iterdir()
    ):
        raise InputError(f"model={checkpoint.name}: the folder holds no weights. Add its .safetensors files.")
    for path in sorted(checkpoint.folder.iterdir()):
        if path.name.startswith(("model", "pytorch_model", "tokenizer")) and _is_pointer(path):
            raise InputError(
                f"model={checkpoint.name}: {path.name} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in that folder."
            )


def _is_pointer(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs")


def _obstacle(checkpoint: Checkpoint) -> str | None:
    kind, version = checkpoint.config.get("model_type"), f"transformers {transformers.__version__}"
    is_own = bool(own_model(checkpoint))
    if not (checkpoint.gguf or is_own) and (not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING):
        if checkpoint.config.get("auto_map") and checkpoint.runs_with == "transformers":
            return (
                f"it needs its own modelling code, since {version} has no model_type {kind!r}. If you trust that "
                "code, add model.remote_code=true."
            )
        return f"{version} has no model_type {kind!r}. Check config.json, or try a newer transformers."
    try:
        config = config_of(checkpoint)
    except InputError:
        raise
    except Exception as error:  # each config class has errors of its own
        said = " ".join(describe(error).split())
        if checkpoint.gguf:
            return f"driftmatrix could not make a config for {version} from its metadata ({said}). Please report this."
        return f"{version} cannot read its config.json ({said})."
    instead = "Use a model that generates text from text."
    if getattr(config, "is_encoder_decoder", False):
        return f"{kind} is an encoder-decoder. {instead}"
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return f"{kind} is an encoder. {instead}"
    return f"{kind} is not a causal language model. {instead}" if not is_own and maker_of(config) is None else None


def placeholders(checkpoint: Checkpoint) -> dict[int, str]:
    """The token ids that stand for a part of an image, a video or a sound, each with the word for that."""
    config = config_of(checkpoint) if checkpoint.runs_with else SimpleNamespace(**checkpoint.config)
    named = ((f"{medium}_token_{end}", medium) for medium in ("image", "video", "audio") for end in ("id", "index"))
    return {token: medium for name, medium in named if type(token := getattr(config, name, None)) is int}


def check_device(key: str, name: str) -> None:
    try:
        torch.empty(1, device=name).cpu()
    except Exception as error:  # a missing back end raises anything from AssertionError to ImportError
        reason = str(error).splitlines()[0][:120]
        raise InputError(
            f"{key}={name}: torch cannot use this device ({reason}). Use one that it has, such as cpu."
        ) from None


def check_fp64(key: str, name: str) -> None:
    if widest(torch.device(name)) != torch.float64:
        raise InputError(
            f"{key}={name}: precision=fp32 needs an oracle in FP64, which this device lacks. Add {key}=cpu."
        )


def device_memory(name: str) -> int | None:
    """A GPU's memory in bytes; None for a device that does not say."""
    return int(torch.cuda.get_device_properties(name).total_memory) if name.startswith("cuda") else None


def device_name(name: str) -> str:
    return f"{name} ({torch.cuda.get_device_name(name)})" if name.startswith("cuda") else name
