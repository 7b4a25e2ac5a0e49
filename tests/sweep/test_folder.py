import hashlib
import os
import shutil
import sys
from dataclasses import replace

import pytest

from driftmatrix.checkpoint.locate import locate
from driftmatrix.errors import InputError
from driftmatrix.plan.cell import Cell, digest
from driftmatrix.prompts.sources import prompt_path
from driftmatrix.records import store
from driftmatrix.records.blank import error_record
from driftmatrix.sweep import folder, hardware
from driftmatrix.sweep.groups import group_cells
from driftmatrix.sweep.job import _gpus_named
from tests.cells import make_cell


def finish(out, cell):
    planned = folder.planned_cells([cell])[cell]
    store.write_record(out, {**error_record(planned, ""), "verdict": "noise"})
    return planned


def finished(out, cell):
    return folder.finished_record(out, folder.planned_cells([cell])[cell]) is not None


def test_a_cell_is_run_again_when_its_config_prompts_or_weights_change(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path / "model")
    (tmp_path / "p.txt").write_text("one")
    cell = make_cell(str(tmp_path / "model"), prompts=str(tmp_path / "p.txt"))
    finish(tmp_path, cell)
    assert finished(tmp_path, cell)
    assert not finished(tmp_path, replace(cell, block_size=8))
    (tmp_path / "p.txt").write_text("two")
    assert not finished(tmp_path, cell)
    finish(tmp_path, cell)
    shutil.copyfile(f"{tiny(seed=1)}/model.safetensors", tmp_path / "model" / "model.safetensors")
    assert not finished(tmp_path, cell)


def test_records_of_an_earlier_plan_are_set_aside_and_taken_back(tiny, tmp_path):
    old, new = (finish(tmp_path, make_cell(tiny(), width=width)) for width in (8, 16))
    assert folder.make_room(tmp_path, [new], []) == 1
    assert [path.stem for path in store.record_paths(tmp_path)] == [new["id"]]
    assert folder.finished_record(tmp_path, old)
    folder.make_room(tmp_path, [old, new], [])
    assert len(store.record_paths(tmp_path)) == 2


def test_without_out_only_an_unfinished_run_of_the_same_plan_is_resumed(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cell = make_cell(tiny())
    cells = list(folder.planned_cells([cell]).values())
    first = folder.default_folder("quick", cells)
    store.write_plan(first, {"schema_version": 2, "name": "quick", "gate": "noise", "cells": cells, "reused": []})
    assert folder.default_folder("quick", cells) == first
    finish(first, cell)
    assert folder.default_folder("quick", cells) != first


def test_groups_share_a_model_and_put_long_outputs_first():
    cells = [Cell(model).but(input=n, output=out) for out in (8, 32) for n in (10, 20) for model in "ab"]
    groups = group_cells(cells, workers=1, loads={})
    assert [{cell.model for cell in group} for group in groups] == [{"a"}, {"b"}]
    assert [(cell.input, cell.output) for cell in groups[0]] == [(10, 32), (10, 8), (20, 32), (20, 8)]
    spread = group_cells(cells, workers=4, loads={})
    assert (len(spread), {cell for group in spread for cell in group}) == (4, set(cells))


def test_cores_and_gpus_are_divided_among_workers(monkeypatch):
    monkeypatch.setattr(hardware, "cores", lambda: 16)
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "4,5,6,7")
    shares = [hardware.environment(None, slot, 2) for slot in (0, 1)]
    assert [(s["OMP_NUM_THREADS"], s["CUDA_VISIBLE_DEVICES"]) for s in shares] == [("8", "4,6"), ("8", "5,7")]


def test_workers_see_every_gpu_where_a_cell_needs_more_than_their_share(monkeypatch):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "0,1")
    needed = _gpus_named(Cell("a").but(**{"device": "cuda:1", "prefill.device": "cuda:0"}))
    assert ["CUDA_VISIBLE_DEVICES" in hardware.environment(None, 1, 2, least) for least in (1, needed)] == [True, False]


@pytest.mark.parametrize(
    ("command", "file"),
    [
        (("npu-prefill",), "bin/npu-prefill"),
        (("env", "DEVICE=0", "npu-prefill"), "bin/npu-prefill"),
        (("sh", "-c", 'npu-prefill "$@" >> calls.log', "sh"), "bin/npu-prefill"),
        (("true", "--graph=graph.bin"), "graph.bin"),
        ((sys.executable, "-m", "sdk.prefill"), "sdk/kernels.py"),
    ],
)
def test_a_cell_is_run_again_when_its_program_changes_wherever_that_is_found(
    tiny, tmp_path, monkeypatch, command, file
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("one")
    (tmp_path / file).chmod(0o755)
    cell = make_cell(tiny(), prefill="command", prefill_command=command)
    finish(tmp_path, cell)
    (tmp_path / "calls.log").write_text("a call")
    assert finished(tmp_path, cell)
    (tmp_path / file).write_text("another")
    assert not finished(tmp_path, cell)


def test_the_fingerprint_of_an_ordinary_cell_is_the_first_releases(tiny):
    prompts = hashlib.sha256(prompt_path("plain").read_bytes()).hexdigest()
    cell = make_cell(tiny())
    assert folder.planned_cells([cell])[cell]["fingerprint"] == digest([locate(tiny()).revision, prompts])


def test_a_cell_is_run_again_under_another_torch(tiny, tmp_path, monkeypatch):
    finish(tmp_path, cell := make_cell(tiny()))
    monkeypatch.setattr(folder, "version_of", lambda _name: "99")
    assert not finished(tmp_path, cell)


def test_audit_files_go_when_a_run_starts_and_come_back_if_its_input_is_bad(tmp_path):
    before = {"audit.json": "holds", "audit.md": "holds", "audit.html": "holds", "plan.json": "the old plan"}
    for name, text in before.items():
        (tmp_path / name).write_text(text)
    plan = {"schema_version": 2, "name": "quick", "gate": "noise", "cells": [], "reused": []}
    with pytest.raises(InputError), folder.provisional(tmp_path, plan):
        assert ([path.name for path in tmp_path.iterdir()], store.read_plan(tmp_path)) == (["plan.json"], plan)
        raise InputError("bad")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == before
