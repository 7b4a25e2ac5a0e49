"""The trace file: a KV file with more, in which every tensor but `input_ids` is optional."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from driftmatrix.errors import InputError
from driftmatrix.kv.cache import joined, states_of, with_states
from driftmatrix.kv.file import LAYER_NAME, check_layer_names, layers_in, write_file
from driftmatrix.kv.safetensors_file import SafetensorsFile
from driftmatrix.kv.shape import Shape
from driftmatrix.picture import Picture
from driftmatrix.trace import Request, Trace

FORMAT = "driftmatrix-trace"
_ACTIVATIONS = "activations."
PICTURES = "images."
_FINAL = "final."


def write_trace_file(path: Path, request: Request, trace: Trace, model: str, precision: str) -> None:
    assert trace.tokens is not None
    stated = {"format": FORMAT, "precision": precision}
    if sampler := request.declared:
        stated |= {
            "temperature": str(sampler.temperature),
            "top_k": str(sampler.top_k or 0),
            "top_p": str(sampler.top_p),
        }
    stated |= {} if trace.unscored is None else {"null_logprob": str(trace.unscored)}
    more = [("output_ids", torch.tensor(trace.tokens))]
    more += [] if trace.logits is None else [("logits", trace.logits)]
    more += _padded(trace.top) if trace.top else []
    more += [(_ACTIVATIONS + name, tensor) for name, tensor in trace.activations.items()]
    more += [
        (f"{PICTURES}{at}", torch.frombuffer(bytearray(one.data), dtype=torch.uint8))
        for at, one in enumerate(request.pictures)
    ]
    kv = joined(trace.kv, trace.decoded_kv) if trace.kv and trace.decoded_kv else trace.kv
    more += [(_FINAL + name, state) for name, state in states_of(trace.decoded_kv).items()]
    write_file(path, stated, model, request.ids, with_states(kv or [], states_of(trace.kv)), more)


def _padded(top: Sequence[Mapping[int, float]]) -> list[tuple[str, Tensor]]:
    """The top logprobs as two tensors of `[outputs, k]`. A step with fewer entries is filled with the id -1."""
    most = max(1, *map(len, top))
    rows = [[*step.items(), *[(-1, 0.0)] * (most - len(step))] for step in top]
    pairs = torch.tensor(rows, dtype=torch.float64)
    return [("top_ids", pairs[..., 0].long()), ("top_logprobs", pairs[..., 1])]


class Activations(Mapping[str, Tensor]):
    """The activations in a trace file. Each is read when it is asked for."""

    def __init__(self, file: SafetensorsFile) -> None:
        self._file = file
        self._names = [name.removeprefix(_ACTIVATIONS) for name in file.shapes if name.startswith(_ACTIVATIONS)]

    def __getitem__(self, name: str) -> Tensor:
        return self._file.mapped(_ACTIVATIONS + name).clone()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def pictures_in(file: SafetensorsFile) -> tuple[Picture, ...]:
    """Each is held as the bytes of its own file."""
    names = takewhile(file.shapes.__contains__, (f"{PICTURES}{at}" for at in count()))
    return tuple(Picture.of(f"{name} in {file.path}", file.mapped(name).byte().numpy().tobytes()) for name in names)


def answer_in(file: SafetensorsFile, shape: Shape) -> dict[str, Any]:
    """What the file holds besides its prompt, in the fields of an engine's answer."""
    plain = (name for name in file.shapes if not name.startswith(_ACTIVATIONS) and not LAYER_NAME.fullmatch(name))
    answer: dict[str, Any] = {
        name: None for name in plain if name != "input_ids" and not name.startswith(PICTURES)
    }  # a name is enough to report it
    answer |= {name: file.mapped(name).clone() for name in ("output_ids", "logits") if name in answer}
    if any(map(LAYER_NAME.fullmatch, file.shapes)):
        check_layer_names(file, shape)
        answer["kv"] = layers_in(file, shape)
    for field, prefix in (("state", ""), ("final_state", _FINAL)):
        if names := [state.name for state in shape.states if prefix + state.name in answer]:
            answer[field] = {name: file.mapped(prefix + name).clone() for name in names}
            answer = {name: value for name, value in answer.items() if name not in {prefix + one for one in names}}
    if "top_logprobs" in answer:
        if file.shapes.get("top_ids") != file.shapes["top_logprobs"] or len(file.shapes["top_ids"]) != 2:
            raise InputError(f"{file.path}: top_logprobs needs top_ids beside it, and each must be [outputs, k].")
        rows = zip(file.mapped("top_ids").tolist(), file.mapped("top_logprobs").tolist(), strict=True)
        answer["top_logprobs"] = [{i: logprob for i, logprob in zip(*row, strict=True) if i >= 0} for row in rows]
        del answer["top_ids"]
    return answer | {"activations": Activations(file)}
