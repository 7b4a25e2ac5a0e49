"""No command replaces, moves or deletes a file that driftmatrix did not write."""

import shutil

import pytest

from driftmatrix.audit.formats import write_audit
from driftmatrix.audit.merge import load_audit
from driftmatrix.errors import InputError
from driftmatrix.records.ownership import LIST
from driftmatrix.records.store import StoreError
from driftmatrix.sweep.folder import holding
from tests.cells import ROOT, cli

SMALL = ("input=8", "output=4", "requests=1")
RELEASED = ROOT / "tests" / "records" / "version_2"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(path, text="# Audit\n\nMy own notes.\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    "name", ["audit.md", "audit.json", "audit.html", "plan.json", ".lock", "records/mine.json", ".jobs/mine", "records"]
)
@pytest.mark.parametrize("beside_a_run", [False, True])
def test_a_folder_with_a_file_of_the_users_in_the_way_is_refused_untouched(tmp_path, name, beside_a_run):
    if beside_a_run:
        shutil.copy(RELEASED / "plan.json", tmp_path)
    put(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"it holds {name}, which driftmatrix did not write"), holding(tmp_path):
        pass
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "name"), [("-m", "audit.md"), ("selftest", "audit.md"), ("selftest", "selftest.txt")]
)
def test_a_command_refuses_before_anything_runs(tiny, tmp_path, command, name):
    put(tmp_path / name)
    run = cli(command, f"model={tiny()}", *SMALL, f"out={tmp_path}")
    assert (run.returncode, name in run.stderr, "My own" in (tmp_path / name).read_text()) == (2, True, True)
    assert not (tmp_path / "plan.json").exists()


@pytest.mark.slow(inline=True)
def test_our_own_audit_is_replaced_until_the_user_edits_it(tiny, tmp_path):
    put(tmp_path / "notes.md")
    words = ("-m", f"model={tiny()}", *SMALL, f"out={tmp_path}")
    assert cli(*words).returncode == 0
    (tmp_path / LIST).unlink()  # as in the folder of an earlier release
    assert [cli(*words).returncode, cli(*words, "output=5").returncode] == [0, 0]
    with (tmp_path / "audit.md").open("a") as file:
        file.write("Seen by the team.")
    before = contents(tmp_path)
    assert (cli(*words).returncode, contents(tmp_path)) == (2, before)


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_a_released_folder_can_be_run_into(tmp_path, version):
    with holding(out := shutil.copytree(RELEASED.with_name(version), tmp_path / "old")):
        assert (out / "audit.json").is_file()


def test_a_file_that_appears_during_a_run_is_kept(tmp_path):
    with pytest.raises(InputError, match="bad"), holding(tmp_path / "new"):
        put(tmp_path / "new" / "audit.md")
        raise InputError("bad")
    with pytest.raises(StoreError, match="appeared during the run"):
        write_audit(load_audit([RELEASED]), tmp_path / "new")
    assert "My own" in (tmp_path / "new" / "audit.md").read_text()


@pytest.mark.slow
def test_a_reproducer_that_the_user_has_edited_is_not_replaced(tiny, tmp_path):
    engine = f"engine={ROOT}/tests/engines.py:Faulty"
    cli(
        "-m",
        f"model={tiny()}",
        engine,
        "engine.options.fault=relu",
        "precision=fp32",
        *SMALL,
        f"out={tmp_path / 'run'}",
    )
    words = ("repro", tmp_path / "run", engine, "reruns=1", f"out={tmp_path / 'bug'}")
    assert [cli(*words).returncode, cli(*words).returncode] == [0, 0]
    with (tmp_path / "bug" / "test_module.py").open("a") as file:
        file.write("# my kernel\n")
    before, run = contents(tmp_path / "bug"), cli(*words)
    assert (run.returncode, "test_module.py" in run.stderr, "Rerun" in run.stderr) == (2, True, False)
    assert contents(tmp_path / "bug") == before
