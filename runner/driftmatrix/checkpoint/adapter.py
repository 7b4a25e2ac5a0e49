"""Finds a PEFT adapter, and refuses any kind but LoRA with the options that the reference applies."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from driftmatrix.checkpoint.folders import HUB_ID, cached, downloaded, folder_revision, read_config
from driftmatrix.errors import InputError
from driftmatrix.paths import local

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_VARIANT = re.compile(
    "use_.*|.*_config|alora_invocation_tokens|layer_replication|target_parameters|trainable_token_indices"
)
"""Matches the keys that turn on a variant of LoRA. Any such key that is not in `_COVERED` is refused."""
_COVERED = ("use_rslora", "use_dora", "eva_config", "runtime_config", "loftq_config", "corda_config")
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base's own weights as they are."""


@dataclass(frozen=True)
class Adapter:
    name: str
    """A Hugging Face id or a folder, as the user gave it."""
    folder: Path
    revision: str
    config: dict[str, Any] = field(compare=False)
    with_saved: bool = True
    """Whether the whole weights that it holds, such as those of `modules_to_save`, replace the base's."""

    @property
    def base(self) -> str | None:
        """The model that it was trained on, as its config names it."""
        return str(self.config.get("base_model_name_or_path") or "") or None

    @property
    def weights(self) -> Path:
        """The file of its tensors, which is fetched if need be."""
        for name in _WEIGHTS:
            if (self.folder / name).is_file():
                return self.folder / name
        for name in () if local(self.name).exists() else _WEIGHTS:
            with suppress(Exception):
                return downloaded(self.name, self.revision, name) / name
        raise InputError(f"adapter={self.name}: it has no {_WEIGHTS[0]}, or fetching that failed.")

    def alpha(self, path: str) -> float:
        """`lora_alpha` for the module at a path. The first key of `alpha_pattern` that matches the path's end wins."""
        patterns = (self.config.get("alpha_pattern") or {}).items()
        own = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path))
        return float(next(own, self.config.get("lora_alpha", 8)))


def find_adapter(name: str, fetches: bool = True) -> Adapter | None:
    """The adapter in this folder or hub repository. None if there is none."""
    path = local(name)
    path = path.parent if path.name in (CONFIG, *_WEIGHTS) and path.is_file() else path
    if (path / CONFIG).is_file():
        return _checked(Adapter(name, path, folder_revision(path), read_config(path / CONFIG)))
    if path.exists() or not HUB_ID.fullmatch(name):
        return None
    if not (folder := cached(name, None, CONFIG)) and fetches:
        with suppress(Exception):
            folder = downloaded(name, None, CONFIG)
    return _checked(Adapter(name, folder, folder.name, read_config(folder / CONFIG))) if folder else None


def locate_adapter(name: str) -> Adapter:
    if adapter := find_adapter(name):
        return adapter
    if local(name).is_file():
        raise InputError(f"adapter={name}: it is a file. Give the folder that peft saved, which holds {CONFIG}.")
    raise InputError(
        f"adapter={name}: no folder or Hugging Face repository of that name holds {CONFIG}. Check the spelling."
    )


def _checked(adapter: Adapter) -> Adapter:
    config = adapter.config

    def refusal(what: str, mend: str = "Merge it into its base, and give the result as model=.") -> InputError:
        return InputError(f"the adapter {adapter.name} {what}. {mend}")

    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise refusal(f"is of the kind {kind}, and only LoRA, rsLoRA and DoRA are applied")
    for key, value in config.items():
        if value and _VARIANT.fullmatch(key) and key not in _COVERED:
            raise refusal(f"sets {key}, which is not applied")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise refusal(
            f"has init_lora_weights={start}, which changes the base's weights",
            "Save it as plain LoRA, with path_initial_model_for_weight_conversion in peft's save_pretrained.",
        )
    try:
        for pattern, alpha in {"": adapter.alpha(""), **(config.get("alpha_pattern") or {})}.items():
            re.compile(pattern), float(alpha)
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise refusal(f"has a bad lora_alpha or alpha_pattern ({error})", f"Correct its {CONFIG}.") from None
    return adapter
