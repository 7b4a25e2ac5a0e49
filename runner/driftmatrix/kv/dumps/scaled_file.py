"""A KV file or a trace file whose K and V come with scales, read as if they had none."""

import copy
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from driftmatrix.kv.dumps.containers import of_safetensors
from driftmatrix.kv.dumps.scales import dequantized, is_factor
from driftmatrix.kv.dumps.stored import StoredArray
from driftmatrix.kv.file import LAYER_NAME
from driftmatrix.kv.safetensors_file import SafetensorsFile, check_checksums


class _Scaled(SafetensorsFile):
    def __init__(self, file: SafetensorsFile, arrays: dict[str, StoredArray], gone: set[str]) -> None:
        vars(self).update(copy.deepcopy(vars(file)))
        self._arrays = arrays
        self.shapes = {name: shape for name, shape in file.shapes.items() if name not in gone}
        self.dtypes |= {name: "F32" for name, one in arrays.items() if not one.is_integer}
        self.metadata = {key: text for key, text in file.metadata.items() if not key.startswith("sha256.")}

    def mapped(self, name: str) -> Tensor:
        return self._arrays[name].load(None) if name in self._arrays else super().mapped(name)


def open_scaled(path: Path) -> SafetensorsFile:
    file = SafetensorsFile(path)
    factors = {name for name in file.shapes if is_factor(name) and not name.startswith("activations.")}
    if not factors:
        return file
    check_checksums(file)
    contents = of_safetensors(file)
    own = tuple(one for one in contents.arrays if one.name in factors or LAYER_NAME.fullmatch(one.name))
    arrays = {one.name: one for one in dequantized(replace(contents, arrays=own)).arrays}
    return _Scaled(file, arrays, factors - set(arrays))
