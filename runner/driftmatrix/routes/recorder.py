"""Records what each module of a torch or MLX model returns while it serves one request.

An engine's own interpreter runs this too, so it needs only Python 3.9 and NumPy.
"""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from string import ascii_uppercase
from typing import Any

import numpy as np

_TOWER = re.compile(r"(^|\.)(vision\w*|visual|\w*projector|connector)\.")

_ADAPTED = re.compile(r"\.(base_layer|lora_\w+|original_module|modules_to_save)(\.|$)")
"""The parts of a module that peft has wrapped. Only the wrapper's output is the module's."""


def as_numpy(array: Any) -> Any:
    """A copy on the host. NumPy has no BF16 or FP8, so such floats are widened, which loses nothing."""
    if hasattr(array, "detach"):  # torch
        array = array.detach().cpu()
        array = (array.float() if array.is_floating_point() and array.element_size() < 4 else array).numpy()
    elif type(array).__module__.startswith("mlx") and "bfloat" in str(array.dtype):
        array = array.astype(sys.modules["mlx.core"].float32)
    array = np.array(array)
    if array.dtype.kind not in "biuf" or array.dtype.name.startswith("float8") or array.dtype.itemsize > 8:
        array = array.astype(np.float64 if array.dtype.itemsize > 4 else np.float32)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def models_in(owner: Any) -> list[Any]:
    """`owner` if it is a torch or MLX module, or else those of its attributes that are."""
    found = [owner] if _is_module(owner) else filter(_is_module, getattr(owner, "__dict__", {}).values())
    models = list({id(model): model for model in found}.values())
    inner = {id(part) for model in models for path, part in model.named_modules() if path}
    return [model for model in models if id(model) not in inner]


def _is_module(item: Any) -> bool:
    return any(isinstance(item, sys.modules[name].Module) for name in ("torch.nn", "mlx.nn") if name in sys.modules)


@contextmanager
def recording(models: Iterable[Any]) -> Iterator[Callable[[Sequence[int], Sequence[int]], dict[str, Any]]]:
    """Yields a function from the prompt and the output to the activations, each `[tokens, channels]`.

    Models that each ran other tokens, as a prefill's and a decoder's do, share their names. If several ran the same
    tokens, as a draft model does, each gets a prefix, and their values must tell which is the checkpoint's.
    """

    def activations(prompt: Sequence[int], outputs: Sequence[int]) -> dict[str, Any]:
        ids, size = [*prompt, *outputs[:-1]], len(prompt)
        each = [recorder.rows(ids, size) for recorder in recorders]
        ran = Counter(at for rows in each for at in {at for known in rows.values() for at in known})
        rivals, merged = max(ran.values(), default=0) > 1, defaultdict[str, dict[int, Any]](dict)
        for letter, rows in zip(ascii_uppercase, each):  # noqa: B905
            for name, known in rows.items():
                if not _TOWER.search(f"{name.partition(':')[0]}."):
                    merged[f"{letter}/{name}" if rivals else name].update(known)
        spans = [range(len(ids)), range(size), range(size - 1, len(ids)), range(size, len(ids))]
        found = {}
        for name, known in merged.items():
            span = next((span for span in spans if span and all(at in known for at in span)), ())
            if len({known[at].shape for at in span}) == 1:
                found[name] = np.stack([known[at] for at in span])
        return found | {name: array for recorder in recorders for name, array in recorder.of_pictures().items()}

    with ExitStack() as undo:
        recorders = [_Recorder(model, undo) for model in {id(model): model for model in models}.values()]
        yield activations


class _Recorder:
    """The ids that reach the embedding say which token each row is, so pads, pieces and recomputation do no harm."""

    def __init__(self, model: Any, undo: ExitStack) -> None:
        self._calls: list[tuple[Any, list[tuple[str, Any]]]] = [(None, [])]
        """For each forward pass, its ids and its tensors."""
        self._seen: dict[object, Any] = {}
        embedding = _embedding(model)
        for path, part in model.named_modules():
            if path and not _ADAPTED.search(path):
                name = path.replace("_orig_mod.", "")  # which torch.compile adds
                _hook(part, partial(self._enter, name, part is embedding), partial(self._leave, name), undo)

    def _enter(self, name: str, is_embedding: bool, args: Sequence[Any], named: Mapping[str, Any]) -> None:
        given: Any = args[0] if args else named.get("hidden_states")
        if is_embedding and _is_array(given):
            self._calls.append((np.atleast_2d(as_numpy(given)), []))
            self._seen.clear()
        elif _is_array(given) and "float" in str(given.dtype) and _identity(given) not in self._seen:
            self._keep(f"{name}:input", given)

    def _leave(self, name: str, output: Any) -> None:
        items = (
            output.values() if isinstance(output, dict) else output if isinstance(output, (tuple, list)) else [output]
        )
        for index, item in enumerate(items):
            if _is_array(item) and (index == 0 or item.ndim < 4):  # attention's weights are not kept
                self._keep(f"{name}:{index}" if index else name, item)

    def _keep(self, name: str, array: Any) -> None:
        self._seen[_identity(array)] = array  # held, so that no other array takes its place in memory
        self._calls[-1][1].append((name, as_numpy(array)))

    def of_pictures(self) -> dict[str, Any]:
        """The first output of each module in a vision tower. Its rows are patches, and are kept as they are."""
        arrays = (pair for _, own in self._calls[::-1] for pair in own[::-1] if _TOWER.search(f"{pair[0]}."))
        return {name: array for name, array in arrays if ":" not in name}

    def rows(self, ids: list[int], size: int) -> dict[str, dict[int, Any]]:
        """For each name, its row at each position. The prompt is the first `size` of `ids`."""
        rows: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        if len(self._calls) == 1:  # no embedding was seen, so the passes are taken to follow one another
            for name, array in self._calls[0][1]:
                rows[name].update(enumerate(array.reshape(-1, array.shape[-1]), len(rows[name])))
        placings = (list(_placed(self._calls[1:], ids, size, start)) for start in (0, size - 1, size))
        for (fed, arrays), row, column, positions in max(placings, key=lambda found: sum(len(one[3]) for one in found)):
            counts = Counter(name for name, _ in arrays)
            for name, array in arrays:
                if counts[name] == 1 and (tokens := _by_token(array, *fed.shape)) is not None:
                    rows[name].update(zip(positions, tokens[min(row, len(tokens) - 1), column:]))  # noqa: B905
        return rows


def _placed(calls: list[Any], ids: list[int], prompt: int, position: int) -> Iterator[tuple[Any, int, int, range]]:
    """Each pass that goes on with `ids`: its row, its first column that does, and the positions from there."""
    for call in calls:
        wanted, best = ids[position : max(prompt, position + 1)], (0, 0, 0, 0)
        for row, fed in enumerate(call[0].tolist() if wanted else ()):
            for column in (column for column, token in enumerate(fed) if token == wanted[0]):
                ahead = _shared(fed[column:], wanted)
                fit = ahead + _shared(fed[:column][::-1], ids[:position][::-1])
                best = (fit, row, column, ahead) if fit > best[0] else best
        if best[0]:
            yield call, best[1], best[2], range(position, position + best[3])
            position += best[3]


def _shared(a: list[int], b: list[int]) -> int:
    return next((index for index, pair in enumerate(zip(a, b)) if pair[0] != pair[1]), min(len(a), len(b)))  # noqa: B905


def _by_token(array: Any, batch: int, tokens: int) -> Any:
    """`[batch, tokens, channels]`, or None for an array that has no row for each token."""
    if array.shape[:2] in ((batch, tokens), (1, tokens)) and array.ndim > 2:
        return array.reshape(len(array), tokens, -1)
    if array.ndim == 4 and (array.shape[0], array.shape[2]) == (batch, tokens):
        return array.swapaxes(1, 2).reshape(batch, tokens, -1)
    return array.reshape(batch, tokens, -1) if array.ndim > 1 and len(array) == batch * tokens else None


def _is_array(item: Any) -> bool:
    return hasattr(item, "dtype") and getattr(item, "ndim", 0) > 0 and 0 not in item.shape


def _identity(array: Any) -> object:
    return (array.data_ptr(), array.numel()) if hasattr(array, "data_ptr") else id(array)


def _embedding(model: Any) -> Any:
    if hasattr(model, "get_input_embeddings"):
        return model.get_input_embeddings()
    tables = [
        part for _, part in model.named_modules() if "Embedding" in type(part).__name__ and hasattr(part, "weight")
    ]
    return max(tables, key=lambda part: part.weight.shape[0], default=None)


def _hook(part: Any, enter: Callable[..., None], leave: Callable[[Any], None], undo: ExitStack) -> None:
    if hasattr(part, "register_forward_hook"):
        before = part.register_forward_pre_hook(lambda _part, args, named: enter(args, named), with_kwargs=True)
        undo.callback(before.remove)
        undo.callback(part.register_forward_hook(lambda _part, _args, output: leave(output)).remove)
        return
    own = type(part)  # MLX has no hooks, so the module gets a subclass for a while

    def call(self: Any, *args: Any, **named: Any) -> Any:
        enter(args, named)
        leave(output := own.__call__(self, *args, **named))
        return output

    object.__setattr__(part, "__class__", type(own.__name__, (own,), {"__call__": call}))
    undo.callback(object.__setattr__, part, "__class__", own)
