import json
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from driftmatrix import InputError, load_audit
from driftmatrix.checking.preflight import preflight
from driftmatrix.cli.main import main
from driftmatrix.models import support
from tests.cells import COMMAND, ROOT, audit, cli, live_rows, make_cell, spawn


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["+widht=1"], "unknown key widht. Did you mean width?"),
        (["width=0"], "width=0: use a whole number"),
        (["width="], "the value is empty"),
        (["width=8,192"], "Write 8192"),
        (["input=8,064"], "Write 8064"),
        (["padding=centre"], "padding=centre"),
        (["prefill=onnx"], "prefill=onnx"),
        (["probes=[solo,nope]"], "probes=[solo,nope]"),
        (["gate=noise,exact"], "Give one value"),
        (["~width"], "cannot be removed"),
        (["context=100"], "over context=100. Raise context to 152"),
        (["input=8190"], "limit of 8192 positions"),
        (["model=./nowhere"], "model=./nowhere: no such folder"),
        (["prompts=nowhere.txt"], "prompts=nowhere.txt: no such file"),
        (["input=range(1,400)", "output=range(1,400)"], "the limit is 100,000"),
        (["input=range(1,1000000000)"], "the limit is 100,000"),
        (["quik"], "Did you mean quick?"),
        (["server=vllm"], "Add server.url"),
        (["server=vllm", "server.url=http://me:hunter2@127.0.0.1:1"], "no credentials"),
        (["server=vllm", "server.url=http://127.0.0.1:1", "width=64"], "width=64 does not apply"),
        (["prefill=command"], "needs a program"),
        (["model=${oc.env:HOME}"], "interpolation"),
        (["hydra/launcher=nope"], "hydra/launcher/nope"),
        (["--frobnicate"], "unrecognized arguments"),
        (["--width", "64"], "Write width=VALUE"),
        (["kv", "dump.pt", "kv.blocks=5,1,6"], "Write 'kv.blocks=[5,1,6]'"),
        (["context=16777216"], "context=16777216: the decoder's KV cache would take 360.0 GiB"),
        (["block_size=16777216"], "Lower block_size"),
        (["width=16777216"], "Lower width"),
        (["context=8192", "concurrency=4096", "requests=3"], "Lower context or concurrency"),
        (["plan", "context=16777216"], "Lower context"),
        (["plan", "-m", "input=boundaries", "block_size=1", "context=16777216"], "input=boundaries: there are over"),
        (["wid\x1b[2Jth=1"], "wid\\u001b[2Jth"),
        (["kv"], "kv needs a file"),
        (["kv", "nowhere.safetensors"], "no such file"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_writes_nothing(words, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n"), message in err, "hunter2" in err) == ("", 1, True, False), err
    assert not list(tmp_path.iterdir())


def test_what_only_the_tokenizer_can_tell_is_refused_before_any_cell_runs(tiny, tmp_path):
    done = cli(f"model={tiny()}", "prompts=chat", "context=32", cwd=tmp_path)
    assert (done.returncode, "over context=32" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("key", ["context", "block_size", "width"])
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_size_that_no_request_can_reach_is_refused_even_where_it_would_fit(tiny, family, key, capfd):
    assert main(["plan", "-m", f"model={tiny(family)}", f"{key}=16777216"]) == 2
    assert f"Lower {key}" in capfd.readouterr().err


def test_this_machines_memory_does_not_limit_cells_that_a_scheduler_places():
    assert main(["plan", "context=8192", "concurrency=4096", "requests=3", "hydra/launcher=submitit_slurm"]) == 0


def test_plan_spells_out_escapes(tiny, tmp_path, capsys):
    (tmp_path / "m.yaml").write_text('axes: {server.model: ["a\\e[2J", b]}')
    assert main(["plan", str(tmp_path / "m.yaml"), "server=vllm", "server.url=http://127.0.0.1:1"]) == 0
    printed = capsys.readouterr().out
    assert ("\x1b" in printed, "a\\u001b[2J" in printed) == (False, True)


@pytest.mark.slow
def test_what_plan_accepts_a_run_accepts_and_a_reader_that_leaves_costs_nothing(tiny, tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo\nthree\nfour\n")
    words = ["-m", f"model={tiny()}", "width=null,64", "input=null", "prompts=p.txt", "reference.attention=null,eager"]
    command = shlex.join([*COMMAND, *words, "output=2", "out=run"])
    subprocess.run(["bash", "-c", f"{command} 2>&1 | head -c 10"], cwd=tmp_path, timeout=120, capture_output=True)
    assert [row["cell"]["width"] for row in live_rows(tmp_path / "run")] == [None, None, 64, 64]
    written = (tmp_path / "run" / "audit.md").read_text()
    assert ("the first 3 of p.txt" in written, "| reference.attention |" in written) == (True, True)
    closed = f"{shlex.join([*COMMAND, 'audit', 'run'])} >&-"
    done = subprocess.run(["bash", "-c", closed], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def preflight_error(model, **keys):
    with pytest.raises(InputError) as caught:
        preflight([make_cell(str(model), **keys)], here=True)
    return str(caught.value)


def test_a_git_lfs_pointer_is_named(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n")
    assert "model.safetensors is a Git LFS pointer" in preflight_error(tmp_path)
    (tmp_path / "model.safetensors").write_text("something else entirely")
    assert "model.safetensors is damaged" in audit(str(tmp_path))["finding"]


def test_an_fp32_cell_is_refused_where_its_oracle_cannot_run(tiny, monkeypatch):
    empty = torch.empty

    def without_fp64(*sizes, dtype=None, **options):
        if dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return empty(*sizes, dtype=dtype, **options)

    monkeypatch.setattr(torch, "empty", without_fp64)
    monkeypatch.setattr(support, "widest", support.widest.__wrapped__)  # the real one remembers each device's answer
    assert "needs an oracle in FP64" in preflight_error(tiny(), precision="fp32")


def test_a_log_given_as_prompts_is_not_passed_off_as_judged(tiny, tmp_path):
    (tmp_path / "log.jsonl").write_text('{"prompt_ids": [5, 6], "output_ids": [7], "top_logprobs": [{"7": -0.1}]}')
    keys = {"prompts": str(tmp_path / "log.jsonl"), "input": None, "requests": 1}
    assert "recorded output (output_ids, top_logprobs)" in preflight_error(tiny(), **keys)
    assert "not its output_ids, top_logprobs" in audit(tiny(), prefill="graph", **keys)["finding"]


def test_a_folder_under_the_home_folder_is_loaded(run, monkeypatch):
    monkeypatch.setenv("HOME", str(run[0]))
    assert len(load_audit("~/결과 폴더").rows) >= 4


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """One run from the shell, with Korean and spaces in its paths."""
    folder = tmp_path_factory.mktemp("run")
    shutil.copytree(tiny(), folder / "작은 모델")
    words = ["-m", "model=작은 모델", "input=20", "output=8", "width=20,64", "concurrency=1,2", "keep_kv=true"]
    return folder, cli(*words, "out=결과 폴더", cwd=folder)


def test_a_multirun_prints_the_audit_and_leaves_its_files(run):
    folder, done = run
    assert done.returncode == 0, done.stderr
    assert "PASSED" in done.stdout
    assert "100% after" in done.stderr and "4 of 4 cells done" in done.stderr and "\r" not in done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert {"audit.json", "audit.md", "audit.html", "plan.json"} <= {
        path.name for path in (folder / "결과 폴더").iterdir()
    }
    verdicts = {
        (row["cell"]["width"], row["cell"]["concurrency"]): row["verdict"] for row in live_rows(folder / "결과 폴더")
    }
    assert (verdicts[20, 1], verdicts[64, 2], len(verdicts)) == ("exact", "noise", 4)


def test_audit_prints_what_the_run_wrote_and_takes_another_gate(run, capsys):
    out = run[0] / "결과 폴더"
    assert main(["audit", str(out), "--format", "json"]) == 0
    assert capsys.readouterr().out == (out / "audit.json").read_text()
    assert main(["audit", str(out), "--gate", "exact"]) == 1
    capsys.readouterr()
    assert main(["audit", str(out), "format=md"]) == 0
    assert capsys.readouterr().out == (out / "audit.md").read_text()


def test_a_kept_cache_is_audited_later_from_the_file_alone(run):
    folder, _ = run
    files = sorted((folder / "결과 폴더" / "kv").iterdir())[:2]
    done = cli("kv", *files, "model=작은 모델", "output=8", "probe.prefix=[5,6]", "out=later", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert [Path(row["cell"]["file"]).name for row in live_rows(folder / "later")] == [file.name for file in files]
    assert "forced_prefix" in done.stdout
    assert "At output token 2" in done.stdout


def test_hydras_own_flags_work(capsys):
    assert main(["--cfg", "job", "width=77", "model=some/hub-id", "prefill=graph"]) == 0
    printed = capsys.readouterr().out
    assert all(line in printed for line in ("width: 77", "id: some/hub-id", "name: graph"))


@pytest.mark.parametrize("command", ["--help", "plan", "check-model", "audit"])
@pytest.mark.slow
def test_the_light_commands_import_no_torch(run, command):
    words = {"check-model": ["smollm2"], "audit": [str(run[0] / "결과 폴더")]}.get(command, [])
    code = (
        "import sys; from driftmatrix.cli.main import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'torch', 'transformers', 'onnxruntime', 'openvino'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, command, *words], check=True, capture_output=True)


@pytest.mark.slow
def test_a_wheel_holds_its_configs_and_runs_from_any_folder(tiny, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "runner.py").write_text("raise SystemExit('a file of the user was imported')")
    environment = {"PYTHONPATH": str(tmp_path / "site"), "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    where = "from driftmatrix.paths import bundled; print(bundled('conf'))"
    assert str(tmp_path) in subprocess.check_output([sys.executable, "-c", where], env=environment, text=True)
    shutil.copytree(tiny(), tmp_path / "model")
    done = spawn("bringup", f"model={tmp_path / 'model'}", cwd=tmp_path, env=environment)
    assert (done.returncode, "36/36" in done.stdout) == (0, True), done.stderr
    (record, *_) = tmp_path.glob("outputs/bringup-*/records/*.json")
    assert json.loads(record.read_text())["cell"]["model"] == "~/model"
    assert not [path for path in record.parents[1].rglob("*.*") if path.is_file() and str(tmp_path) in path.read_text()]


def test_plan_shows_every_key_that_is_not_at_its_default(tiny, capsys):
    assert main(["plan", "quick", f"model={tiny()}", "prefill.attention=eager", "reference.width=16"]) == 0
    shown = capsys.readouterr().out
    assert ("prefill.attention=eager" in shown, "reference.width=16" in shown, "prefill.backend" in shown) == (
        True,
        True,
        False,
    )
