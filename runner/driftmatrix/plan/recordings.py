"""Tells files of RL rollouts from other recordings, and which sides' logprobs they hold. Nothing here imports torch."""

import pickletools
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from driftmatrix.errors import InputError
from driftmatrix.paths import local
from driftmatrix.plan.matrix import Point
from driftmatrix.plan.names import SIDES, Side
from driftmatrix.textfile import read_lines

LOGPROBS: dict[Side, tuple[str, ...]] = {
    "rollout": ("logprobs", "inference_logprobs", "generation_logprobs", "rollout_log_probs", "top_logprobs"),
    "trainer": ("trainer_logprobs", "prev_logprobs"),
}
"""The names of each side's logprobs: in a plain log, and then as prime-rl, NeMo-RL and slime have them."""
MASKS = ("loss_mask", "token_loss_mask")
_OF_ANY_LOG = {"logprobs", "top_logprobs"}
_FIELD = re.compile(rf'(?<!\\)"({"|".join([*MASKS, *LOGPROBS["rollout"], *LOGPROBS["trainer"]])})"\s*:\s*\[')
_OPCODES = 2**22
"""How far into a pickle its first sample is looked for."""


def recordings(files: Sequence[str]) -> dict[str, list[Point]]:
    """For each file that `driftmatrix traces` was given, what each of its cells adds.

    A folder stands for the rollouts under it. slime's trainer file goes with its rollout file, and has no cell.
    """
    sides = {file: sides_in(local(file)) for given in files for file in _files_in(given)}
    found: dict[str, list[Point]] = {
        file: [{"side": side} for side in own] if "trainer" in own else [{}] for file, own in sides.items()
    }
    pickled = [file for file in sorted(sides, key=_naturally) if sides[file] and zipfile.is_zipfile(local(file))]
    rollouts, trainers = ([file for file in pickled if sides[file] == (side,)] for side in SIDES)
    if rollouts and trainers and len(rollouts) != len(trainers):
        raise InputError(
            f"there are {len(rollouts)} of slime's rollout files and {len(trainers)} of its trainer files. "
            "Give one of each for every step."
        )
    for rollout, trainer in zip(rollouts, trainers, strict=False):
        found[rollout] = [{"side": side, "trainer_file": trainer} for side in SIDES]
        del found[trainer]
    return found


def sides_in(path: Path) -> tuple[Side, ...]:
    """The sides whose logprobs a file of rollouts holds. None for any other file, or one that cannot be read."""
    with suppress(InputError, OSError, ValueError, zipfile.BadZipFile):
        if zipfile.is_zipfile(path):
            return _sides_in_pickle(path)
        names: set[str] = set()
        for line in read_lines(path) if path.suffix != ".safetensors" else ():
            names.update(_FIELD.findall(line))
            if all(names.intersection(LOGPROBS[side]) for side in SIDES):
                break
        if names - _OF_ANY_LOG:
            return tuple(side for side in SIDES if names.intersection(LOGPROBS[side])) or ("rollout",)
    return ()


def _sides_in_pickle(path: Path) -> tuple[Side, ...]:
    """The pickle's opcodes are only listed, so nothing in it runs."""
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.endswith("/data.pkl")):
            with archive.open(name) as pickle:
                for _, (_, word, _) in zip(range(_OPCODES), pickletools.genops(pickle), strict=False):
                    if word in ("sample_index", "index"):
                        return ("trainer",) if word == "sample_index" else ("rollout",)
    return ()


def _files_in(given: str) -> list[str]:
    inside = [path for path in local(given).rglob("*.jsonl") if sides_in(path)] if local(given).is_dir() else []
    return sorted((str(Path(given, path.relative_to(local(given)))) for path in inside), key=_naturally) or [given]


def _naturally(name: str) -> list[str]:
    """Sorts `step_9` before `step_10`."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
