"""Reads one checkpoint's weights into a model."""

import gc
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.checkpoint.scheme import scheme_of
from driftmatrix.checkpoint.shards import shard_names
from driftmatrix.errors import RouteError
from driftmatrix.models.architecture import config_of, maker_of, own_model, skeleton_of
from driftmatrix.models.carrier import Carrier
from driftmatrix.models.continuation import check_continuation
from driftmatrix.models.fetching import fetch_weights
from driftmatrix.models.linear import with_own_linear
from driftmatrix.models.model import CARRIER, Model
from driftmatrix.models.outline import learn_carrier
from driftmatrix.models.own_code import filled
from driftmatrix.models.parts import NOT_FOR_TEXT, CheckpointParts, Shards, Stored
from driftmatrix.models.quantized.gguf_tensors import GgufTensors
from driftmatrix.models.quantized.unpacking import dequantized
from driftmatrix.models.rope_switch import with_switch
from driftmatrix.models.size import Size, size_of
from driftmatrix.models.streaming import Shelf, with_streamed_weights
from driftmatrix.models.upcast import Upcast


class Loader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.scheme = checkpoint, scheme_of(checkpoint)
        self._folder, self._checked = checkpoint.dequantized or checkpoint.folder, False
        self.lacks: list[str] = []
        """The weights for pictures or sound that the files turned out not to have."""

    @cached_property
    def carrier(self) -> Carrier:
        return learn_carrier(self.checkpoint)

    @cached_property
    def shards(self) -> list[Path]:
        """The safetensors files, downloaded if need be; none for a checkpoint in the older pickle format."""
        checkpoint = self.checkpoint
        if checkpoint.gguf:
            return []
        if checkpoint.on_hub and not checkpoint.dequantized:
            fetch_weights(checkpoint)
        return self._present()

    def _present(self) -> list[Path]:
        paths = [self._folder / name for name in shard_names(self._folder)]
        return paths if all(path.is_file() for path in paths) else []

    @cached_property
    def stored_dtype(self) -> torch.dtype:
        """A dtype that holds every stored weight exactly. The files decide, since config.json may say otherwise."""
        found: set[str] = set()
        for path in self.shards:
            try:
                with safe_open(path, "pt") as file:
                    found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise RouteError(f"{path} is damaged ({error}). Fetch the checkpoint again.") from None
        floats = found & {"BF16", "F16", "F32", "F64"}
        floats = set() if self.scheme else floats  # a level times a scale has more digits than either
        return torch.bfloat16 if floats == {"BF16"} else torch.float16 if floats == {"F16"} else torch.float32

    def load(self, dtype: torch.dtype, device: str, widest: Model | None = None) -> Model:
        """`widest` has the weights already dequantized, if they need that."""
        name, _ = self.checkpoint.name, self.stored_dtype  # which names a damaged file, as transformers does not
        gc.collect()  # a model that was let go refers to itself
        module, report = self._from_pretrained(dtype, widest)
        # transformers would fill them with random numbers.
        if missing := sorted(key for key in report["missing_keys"] if not NOT_FOR_TEXT.search(key)):
            raise RouteError(f"model={name} lacks {len(missing)} weights, first {missing[0]}. Fetch it again.")
        self.lacks = sorted(report["missing_keys"])
        return self._model(module.requires_grad_(False).to(device), dtype)

    def streamed(self, dtype: torch.dtype, device: str) -> Model:
        """As `load`, with weights that are read when they are used."""
        return self._model(with_streamed_weights(self.skeleton(dtype), self._shelf, dtype, device), dtype)

    @property
    def expected_dtype(self) -> torch.dtype:
        """`stored_dtype` if the files are here, or else what config.json says. It fetches nothing."""
        if self.checkpoint.gguf or self._present():
            return self.stored_dtype
        stated = None if self.scheme else config_of(self.checkpoint).dtype
        return stated if isinstance(stated, torch.dtype) else torch.float32

    @property
    def can_stream(self) -> bool:
        return bool(self.checkpoint.gguf or self.shards)

    @cached_property
    def size(self) -> Size:
        return size_of(self.skeleton(torch.float32))

    @cached_property
    def _shelf(self) -> Shelf:
        checkpoint, skeleton = self.checkpoint, self.skeleton(self.stored_dtype)
        if not self.can_stream:
            raise RouteError(f"model={checkpoint.name} is in a format that cannot be streamed.")
        stored: Stored = GgufTensors(checkpoint) if checkpoint.gguf else Shards(self.shards, self._unpacked)
        return Shelf(CheckpointParts(checkpoint.name, stored, skeleton))

    def _unpacked(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return dequantized(self.checkpoint, self.scheme, tensors) if self.scheme else tensors

    def skeleton(self, dtype: torch.dtype) -> Any:
        return skeleton_of(self.checkpoint, dtype)

    def _model(self, module: Any, dtype: torch.dtype) -> Model:
        setattr(module, CARRIER, carrier := self.carrier)
        model = Model(with_own_linear(with_switch(module.eval(), carrier.shape.switch)), dtype)
        usual = carrier.shape.plain and model.config is module.config  # a wrapper may let a prompt attend both ways
        if not (self._checked or usual or carrier.way == "history"):
            check_continuation(Upcast(model, torch.float32), self.checkpoint.name)
            self._checked = True
        return model

    def _from_pretrained(self, dtype: torch.dtype, widest: Model | None) -> Any:
        checkpoint, config = self.checkpoint, config_of(self.checkpoint)
        if own_model(checkpoint):
            module, missing = filled(self.skeleton(dtype), self._tensors())
            return module, {"missing_keys": missing}
        maker, options = maker_of(config), {"config": config, "dtype": dtype, "output_loading_info": True}
        if self.scheme is None:
            return maker.from_pretrained(self._folder, use_safetensors=bool(self.shards) or None, **options)
        if widest:
            return type(widest.module).from_pretrained(None, state_dict=widest.module.state_dict(), **options)
        kind = maker._model_mapping[type(config)]
        if checkpoint.gguf:
            file = GgufTensors(checkpoint)
            return kind.from_pretrained(None, state_dict=file.read(file.names), **options)
        options["config"] = config if kind.config_class is type(config) else config.get_text_config()
        return kind.from_pretrained(None, state_dict=self._tensors(), **options)

    def _tensors(self) -> dict[str, torch.Tensor]:
        if not self.shards:
            raise RouteError(f"model={self.checkpoint.name} has no .safetensors files. Save it in that format.")
        return self._unpacked({name: tensor for shard in self.shards for name, tensor in load_file(shard).items()})
