"""The choice of a GPU, with nvidia-smi and torch.cuda stood in for. tests/test_gpu.py makes it on a real one."""

from types import SimpleNamespace

import pytest
import torch

from driftmatrix.checking import placing
from driftmatrix.routes import make_route
from tests.cells import make_cell, session

SERVER = {"server": "vllm", "server_url": "http://127.0.0.1:9"}


@pytest.mark.parametrize(
    ("used_mib", "free_gib", "keys", "device"),
    [
        ((70_000, 4), 79, SERVER, "cuda:1"),
        ((20_000, 9_000), 60, SERVER, "cpu"),
        ((4, 4), 2, SERVER, "cpu"),
        ((4, "[N/A]"), 79, SERVER, "cpu"),
        ((4, 4), 79, SERVER | {"reference_device": "cpu"}, "cpu"),
        ((4, 4), 79, SERVER | {"gate": "exact"}, "cpu"),
        ((4, 4), 79, {}, "cpu"),
    ],
)
def test_only_a_gpu_that_nothing_uses_and_that_has_room_is_taken(
    tiny, tmp_path, monkeypatch, used_mib, free_gib, keys, device
):
    listing = "".join(f"echo 'GPU-id{at}, {used}'\n" for at, used in reversed(list(enumerate(used_mib))))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listing}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    route, asked = make_route(make_cell(tiny(), **keys), session(tiny())), []
    _ = route.session.weights.size
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(placing, "_ours", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda at: SimpleNamespace(uuid=f"id{at}"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda name: asked.append(name) or (free_gib * 2**30, 0))
    assert placing.placed(route, lambda: 100).cell.reference_device == device
    assert all(used_mib[int(name[-1])] == 4 for name in asked)  # asking takes memory there
