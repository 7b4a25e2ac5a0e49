"""Writes the padded tensors of an RL training loop as a log that `driftmatrix traces` reads."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from driftmatrix.errors import InputError


def write_rollouts(
    path: str | os.PathLike[str],
    *,
    prompt_ids: Any,
    prompt_mask: Any,
    output_ids: Any,
    loss_mask: Any,
    logprobs: Any = None,
    trainer_logprobs: Any = None,
    ids: Sequence[Any] | None = None,
    step: int | None = None,
    version: int | str | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> int:
    """Appends one line for each row to the file, and returns how many. docs/rollouts.md describes the arguments.

    Each array is `[batch, length]`: a tensor on any device, a NumPy array, or lists.
    """
    sides = {
        name: one
        for name, one in {"logprobs": logprobs, "trainer_logprobs": trainer_logprobs}.items()
        if one is not None
    }
    if not sides:
        raise InputError("write_rollouts needs logprobs, trainer_logprobs or both.")
    prompts = _alike(prompt_ids=prompt_ids, prompt_mask=prompt_mask)
    outputs = _alike(output_ids=output_ids, loss_mask=loss_mask, **sides)
    names = [None] * len(prompts) if ids is None else _listed(ids)
    if not len(prompts) == len(outputs) == len(names):
        raise InputError(f"prompt_ids has {len(prompts)} rows, output_ids {len(outputs)} and ids {len(names)}.")
    shared = {"step": step, "version": version, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    lines = []
    for name, (prompt, kept), (output, mask, *values) in zip(names, prompts, outputs, strict=True):
        end = max((at + 1 for at, flag in enumerate(mask) if flag), default=0)  # what follows is padding, or unscored
        line = {key: _listed(value) for key, value in {"id": name, **shared}.items() if value is not None}
        line["prompt_ids"] = [token for token, flag in zip(prompt, kept, strict=True) if flag]
        line |= {"output_ids": output[:end], "loss_mask": [int(bool(flag)) for flag in mask[:end]]}
        for side, own in zip(sides, values, strict=True):
            line[side] = [value if value is not None and math.isfinite(value) else None for value in own[:end]]
        lines.append(json.dumps(line, default=str) + "\n")
    (file := Path(path).expanduser()).parent.mkdir(parents=True, exist_ok=True)
    with file.open("a", encoding="utf-8") as log:
        log.write("".join(lines))
    return len(lines)


def _listed(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_listed, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _alike(**arrays: Any) -> list[tuple[list[Any], ...]]:
    """The arrays row by row. All must have the first one's shape."""
    (first, _), rows = next(iter(arrays.items())), {name: _listed(array) for name, array in arrays.items()}
    for name, own in rows.items():
        if not (isinstance(own, list) and all(isinstance(row, list) for row in own)):
            raise InputError(f"{name} must have the shape [batch, length].")
        if list(map(len, own)) != list(map(len, rows[first])):
            shapes = (f"[{len(one)}, {max(map(len, one), default=0)}]" for one in (own, rows[first]))
            raise InputError(f"{name} has the shape {next(shapes)}, and {first} has {next(shapes)}. Give them alike.")
    return list(zip(*rows.values(), strict=True))
