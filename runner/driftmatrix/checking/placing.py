"""Puts the reference on a GPU that nothing else uses, where the user named no device."""

import gc
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from driftmatrix.models.size import SPARE
from driftmatrix.routes.route import Route

_IDLE = 768 * 2**20
"""Bytes. A GPU with less in use serves no model: a display or one process's bare context takes about so much."""
_PER_TOKEN = 2**20
"""Bytes for the activations of one token in one layer, which is ample for a hidden size of 16,384 in FP32."""
_LEAST_TOKENS = 8192
"""The oracle and the floor each hold a batch of 4,096 tokens."""
_ours: dict[str, object] = {}
"""Each GPU that this process has used, with the live that it was found beside."""


def make_way(route: Route) -> None:
    """Lets go of a GPU that was found beside another live, since this one may need it."""
    cell = route.cell
    if any(live not in (None, cell.configuration) for live in _ours.values()) and cell.route == "engine":
        route.session.let_go()
        gc.collect()
        torch.cuda.empty_cache()
        _ours.update(dict.fromkeys(_ours))


def placed(route: Route, longest: Callable[[], int]) -> Route:
    """Asked once live has answered, and so holds all the memory that it wants. `longest` counts tokens."""
    cell, weights = route.cell, route.session.weights
    if not (cell.finds_device and torch.cuda.is_available()):
        return route
    needed = weights.bytes_whole(cell) + 4 * weights.size.largest_part + _PER_TOKEN * max(2 * longest(), _LEAST_TOKENS)
    for device, used in sorted(memory_in_use().items(), key=lambda pair: pair[0] not in _ours):
        held = torch.cuda.memory_reserved(device) if device in _ours else 0
        is_free = used - held < _IDLE * (1 + (device in _ours))
        if is_free and needed - held <= SPARE * torch.cuda.mem_get_info(device)[0]:
            _ours[device] = cell.configuration
            return replace(route, cell=replace(cell, reference_device=device))
    return route


def memory_in_use() -> dict[str, int]:
    """Bytes, by torch's name for each GPU. torch itself would take memory there to find out."""
    with suppress(OSError, subprocess.SubprocessError, ValueError):  # then no GPU is known to be free
        command = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
        used = {uuid: int(mib) * 2**20 for uuid, mib in (line.split(",") for line in lines)}
        uuids = {
            f"cuda:{at}": f"GPU-{torch.cuda.get_device_properties(at).uuid}" for at in range(torch.cuda.device_count())
        }
        return {device: used[uuid] for device, uuid in uuids.items() if uuid in used}
    return {}
