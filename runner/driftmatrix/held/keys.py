"""The keys of a call to `driftmatrix.check`: the caller's keywords, and those that follow from the object."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from driftmatrix.checkpoint.locate import locate
from driftmatrix.checkpoint.scheme import scheme_of
from driftmatrix.errors import InputError
from driftmatrix.held.model_object import bare, is_model, without_compiler
from driftmatrix.held.quantized import activations_of, quantization_of, save_dequantized
from driftmatrix.paths import HELD, without_home
from driftmatrix.plan.keys import KEYS, known_key, spec_of
from driftmatrix.plan.names import PRESETS
from driftmatrix.plan.shell import literal
from driftmatrix.routes.recorder import models_in

_BY_KEYWORD = {name.replace(".", "_"): name for name in KEYS}


def from_keywords(given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`quant_kv=`, `quant={"kv": ...}` and `**{"quant.kv": ...}` are the same key."""
    for name, value in given.items():
        if isinstance(value, Mapping):
            yield from from_keywords(value, f"{prefix}{name}.")
        else:
            yield known_key(_BY_KEYWORD.get(name, name) if not prefix else prefix + name), _plain(value)


def as_words(keys: Mapping[str, Any]) -> list[str]:
    """A list makes an axis, unless the key takes a list."""

    def spelt(key: str, value: Any) -> str:
        is_axis = isinstance(value, list) and not spec_of(key).kind.is_list
        return f"choice({literal(value)[1:-1]})" if is_axis else literal(value)

    return [f"{key}={spelt(key, value)}" for key, value in keys.items()]


def with_own_keys(live: Any, given: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`given`, with what the object knows. Its adapter and its quantized weights are saved in `folder`."""
    if "engine" in given or "server" in given:
        raise InputError("the object is what is tested, so the keys engine and server do not go with it.")
    inner = bare(live)
    keys = {"engine": HELD + type(inner).__name__} | ({} if "model" in given else _checkpoint_of(live)) | given
    if not is_model(live):
        return keys
    if getattr(adapted := without_compiler(live), "peft_config", None) and "adapter" not in keys:
        keys["adapter"] = _saved_adapter(adapted, folder)
    if quantization_of(inner) and "reference.server" not in keys:
        keys = ({"quant.activations": kind} if (kind := activations_of(inner)) else {}) | keys
        save_dequantized(inner, folder / "weights")
        with suppress(InputError):  # a checkpoint in a format that is not read cannot vouch for the weights
            scheme_of(locate(PRESETS.get(keys["model"], keys["model"]), keys.get("model.revision")))
            keys.setdefault("quant.source", keys["model"])
    return keys


def _checkpoint_of(live: Any) -> dict[str, Any]:
    for model in map(bare, models_in(live)):
        if name := getattr(config := getattr(model, "config", None), "name_or_path", None):
            commit = getattr(config, "_commit_hash", None)
            return {"model": without_home(name)} | (
                {"model.revision": commit} if commit and not Path(name).exists() else {}
            )
    if isinstance(name := getattr(live, "model", None), str | os.PathLike):
        return {"model": _plain(name)}
    raise InputError(
        f"this {type(live).__name__} does not know its checkpoint. Add model= with a Hugging Face id or a folder."
    )


def _saved_adapter(model: Any, folder: Path) -> str:
    active = model.active_adapters
    (name, *others) = active() if callable(active) else active
    if others:
        raise InputError(
            f"the adapters {', '.join([name, *others])} are active together. Set one, or merge them into one."
        )
    chosen = {"selected_adapters": [name], "save_embedding_layers": False} if hasattr(model, "get_base_model") else {}
    model.save_pretrained(folder / "saved", **chosen)
    next((folder / "saved").rglob("adapter_config.json")).parent.rename(folder / "adapter")
    return f"{HELD}adapter"


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return without_home(os.fspath(value))
    return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value  # a dtype or a device
