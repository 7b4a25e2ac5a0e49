"""With real kills. A cell is held up by a command that waits until a file appears."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from driftmatrix import load_audit
from driftmatrix.cli.main import main
from driftmatrix.records import store
from tests.cells import COMMAND, live_rows, spawn

pytestmark = pytest.mark.slow

PRODUCER = """
import json, os, pathlib, shutil, signal, sys, time
folder, length = pathlib.Path(sys.argv[1]), len(json.load(open(sys.argv[2]))["input_ids"])
if (folder / f"kill-{length}").exists():
    os.kill(os.getppid(), signal.SIGKILL)
while (folder / f"hold-{length}").exists():
    (folder / "held").touch()
    time.sleep(0.05)
shutil.copy(folder / f"{length}.safetensors", sys.argv[3])
"""


@pytest.fixture
def words(tiny, tmp_path):
    """A run of three cells, with prompts of 10, 11 and 12 tokens."""
    from driftmatrix.kv.file import write_kv_file
    from tests.cells import serve

    for length in (10, 11, 12):
        ((request, trace),) = serve(tiny(), input=length, requests=1, output=1)
        write_kv_file(tmp_path / f"{length}.safetensors", trace.kv, request.ids, trace.logits[0], tiny())
    (tmp_path / "producer.py").write_text(PRODUCER)
    command = f"prefill.command=[{sys.executable},{tmp_path / 'producer.py'},{tmp_path}]"
    return [
        "-m",
        f"model={tiny()}",
        "input=10,11,12",
        "output=2",
        "requests=1",
        "prefill=command",
        command,
        f"out={tmp_path / 'out'}",
    ]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def held(words, folder):
    """The run, stuck in its second cell, and every process under it."""
    (folder / "hold-11").touch()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on "ignore"
    run = subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, before)
    wait_for((folder / "held").exists)
    return run, psutil.Process(run.pid).children(recursive=True)


def is_tracker(process):
    """joblib's own cleaner, which outlives its pool on purpose."""
    try:
        return "resource_tracker" in " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return False


def assert_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_for(lambda: not any(map(alive, processes)), 20)


def verdicts(out):
    return {row.cell["input"]: row.verdict for row in load_audit(out).rows if row.probe == "live"}


def test_a_killed_run_leaves_no_process_or_lock_and_resumes(words, tmp_path, capfd):
    out = tmp_path / "out"
    run, family = held(words, tmp_path)
    assert main(words) == 2
    assert "another run is using this folder" in capfd.readouterr().err
    run.kill()
    run.wait()
    assert_gone(family)
    assert (main(["audit", str(out)]), verdicts(out)) == (3, {10: "exact", 11: "error", 12: "error"})
    (finished,) = store.record_paths(out)
    before = finished.stat().st_mtime_ns
    (tmp_path / "hold-11").unlink()
    assert spawn(*words).returncode == 0
    assert (set(verdicts(out).values()), finished.stat().st_mtime_ns) == ({"exact"}, before)
    assert "not run again: 1 of 3 cells" in load_audit(out).summary
    assert {row["cell"]["input"]: row["reused"] for row in live_rows(out)} == {10: True, 11: False, 12: False}

    with (tmp_path / "producer.py").open("a") as producer:
        producer.write("# changed")
    (tmp_path / "held").unlink()
    run, _ = held(words, tmp_path)
    run.kill()
    run.wait()
    assert (list(out.glob("audit.*")), main(["audit", str(out)])) == ([], 3)


def test_ctrl_c_prints_the_audit_so_far(words, tmp_path):
    run, family = held(words, tmp_path)
    run.send_signal(signal.SIGINT)
    printed, said = run.communicate(timeout=60)
    assert (run.returncode, "exact" in printed, "Traceback" in said) == (3, True, False)
    assert_gone(family)


def test_a_killed_run_takes_a_launchers_processes_with_it(words, tmp_path):
    run, family = held([*words, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], tmp_path)
    run.kill()
    run.wait()
    assert_gone([process for process in family if not is_tracker(process)])


def test_a_killed_worker_costs_one_cell_which_is_run_again_and_kept_as_history(words, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "kill-11").touch()
    assert spawn(*words).returncode == 3
    assert verdicts(out) == {10: "exact", 11: "error", 12: "exact"}
    assert "SIGKILL" in live_rows(out)[0]["finding"]
    (tmp_path / "kill-11").unlink()
    assert spawn(*words).returncode == 0
    assert "SIGKILL" in load_audit(out).earlier_failures[0].finding


def test_a_hang_costs_one_cell(words, tmp_path):
    (tmp_path / "hold-12").touch()
    done = spawn(*words, "input=10,12", "timeout=6")
    assert (done.returncode, verdicts(tmp_path / "out")) == (3, {10: "exact", 12: "error"})
    assert "ran past timeout=6" in done.stdout


def test_a_disk_that_takes_no_record_gives_a_clear_error_and_damages_nothing(tiny, tmp_path):
    import resource

    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    done = spawn("-m", f"model={tiny()}", "input=300", f"out={tmp_path}", preexec_fn=small_files)
    assert (done.returncode, "cannot write" in done.stderr, "Traceback" in done.stderr) == (3, True, False), done.stderr
    assert [path.name for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size >= 4096] == []
    assert isinstance(store.read_plan(tmp_path), dict)


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launcher_gives_the_serial_audit(tiny, tmp_path, launcher):
    words = ["-m", f"model={tiny()}", "input=20,30", "concurrency=1,2", "output=8", "probes=[]"]
    serial = spawn(*words, "threads=1", f"out={tmp_path / 'serial'}")
    spread = spawn(*words, f"hydra/launcher={launcher}", "workers=2", "threads=1", f"out={tmp_path / 'spread'}")
    assert (serial.returncode, spread.returncode) == (0, 0), spread.stderr
    assert serial.stdout == spread.stdout
    assert len([path for path in (tmp_path / "spread" / "hydra").iterdir() if path.name.isdigit()]) == 2
