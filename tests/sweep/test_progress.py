import re

import pytest

from driftmatrix import progress
from tests.cells import cli, spawn
from tests.routes.tiny_server import tiny_server


def test_the_share_of_a_cell_only_grows_and_its_words_name_the_phase(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_PAUSE", -1)
    seen = []
    with progress.reporting_to(file := tmp_path / "cell.progress"):
        for phase in ("judging", "searching", "judging"):
            progress.begin(phase)
            for _ in progress.counted(range(2), "request"):
                progress.within("layer 7")
                seen += progress.read([file])
    shares, words = zip(*seen, strict=True)
    assert list(shares) == sorted(shares) and shares[0] < shares[1] < shares[2] < 1
    assert words[1] == "judging, request 2 of 2, layer 7" and not file.exists()


@pytest.mark.slow
def test_a_run_shows_its_phases_and_nothing_of_transformers(tiny, tmp_path):
    with tiny_server(tiny(), "vllm", theta=50.0) as server:
        keys = [f"model={tiny()}", "server=vllm", f"server.url={server.url}", f"out={tmp_path}"]
        lines = spawn("-m", *keys).stderr.splitlines()
    assert all(line.startswith(("multirun:", "The evidence")) for line in lines), lines
    assert any("running live" in line for line in lines) and any("searching" in line for line in lines)
    assert len({re.search(r"\d+%", line)[0] for line in lines[:-1]}) > 3


def test_a_resumed_run_says_why_it_runs_a_cell_again(tiny, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("one two")
    words = ["-m", f"model={tiny()}", f"prompts={prompts}", "output=2", f"out={tmp_path / 'out'}"]
    assert "again" not in cli(*words).stderr
    prompts.write_text("three")
    assert "Running 1 finished cell again: the weights, prompts, files or programs have changed." in cli(*words).stderr
