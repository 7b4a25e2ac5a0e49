"""No secret that a user gives reaches the terminal or a file, and live still gets it."""

import json
import shlex
import shutil
import sys

import pytest

from driftmatrix.secret import forget, sealed, unsealed
from tests.cells import ROOT, cli, live_rows, spawn

KEY, PASSWORD = "sk-live-0a1b2c3d4e5f", "hunter2/p@ss"
ENGINE = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from engines import Faulty

class Keyed(Faulty):
    def __init__(self, model, width, block_size, api_key, store, max_tokens=0, fails=False):
        print("connecting with", api_key, "to", store)
        if fails or (api_key[::-1], store[::-1]) != ({KEY[::-1]!r}, {f"redis://me:{PASSWORD}@db/0"[::-1]!r}):
            raise ValueError(f"refused {{api_key!r}} at {{store}}")
        super().__init__(model, width, block_size, "swapped")
"""
SECRETS = (f"engine.options.api_key={KEY}", f"engine.options.store=redis://me:{PASSWORD}@db/0")
SMALL = ("input=12", "output=8", "requests=1", "precision=fp32", "probes=[]", "activations=false")


def leaks(folder, *runs):
    texts = {str(path): path.read_bytes().decode(errors="replace") for path in folder.rglob("*") if path.is_file()}
    texts |= {f"run {number}": run.stdout + run.stderr for number, run in enumerate(runs)}
    return [name for name, text in texts.items() if KEY in text or PASSWORD in text]


@pytest.fixture
def keyed(tiny, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "keyed.py").write_text(ENGINE)
    return f"model={tiny()}", f"engine={tmp_path}/code/keyed.py:Keyed"


@pytest.fixture(autouse=True)
def _without_held_secrets():
    yield
    forget()


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("api_key", "abc", "YOUR_SECRET"),
        ("hfToken", "abc", "YOUR_SECRET"),
        ("db_password", 123456, "YOUR_SECRET"),
        ("AWS_SECRET_ACCESS_KEY", "a/b+c", "YOUR_SECRET"),
        ("token_prod", "a1b2c3d4e5f6g7h8", "YOUR_SECRET"),
        ("credentials", ("me", "it"), ("YOUR_SECRET", "YOUR_SECRET_2")),
        ("account", KEY, "YOUR_SECRET"),
        ("url", "https://me:p@ss/word@host:80/v1", "https://me:YOUR_SECRET@host:80/v1"),
        ("url", "https://host/v1?model=a&api_key=abc&n=1", "https://host/v1?model=a&api_key=YOUR_SECRET&n=1"),
        ("dsn", "host=db password='a b' user=me", "host=db password='YOUR_SECRET' user=me"),
        ("headers", '{"Authorization": "Bearer abcd"}', '{"Authorization": "YOUR_SECRET"}'),
        ("flags", "--max-tokens 5 --api-key abc", "--max-tokens 5 --api-key YOUR_SECRET"),
        ("command", ("run", "--token", "abc", "--top-k", "5"), ("run", "--token", "YOUR_SECRET", "--top-k", "5")),
        ("command", ("env", "HF_TOKEN=abc", "run"), ("env", "HF_TOKEN=YOUR_SECRET", "run")),
    ],
)
def test_a_secret_is_told_by_its_name_or_its_form_and_comes_back_whole(key, value, shown):
    assert sealed(f"engine.options.{key}", value) == shown
    assert unsealed(shown) == value


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("max_tokens", 512), ("max_new_tokens", "64"), ("eos_token", "</s>"), ("pad_token_id", 0)),
        *(("tokenizer", "meta-llama/Llama-3.2-1B"), ("key_dtype", "fp8"), ("num_key_value_heads", 8)),
        *(("use_auth_token", True), ("api_key_env", "MY_KEY"), ("token_file", "/run/token"), ("passes", "fuse")),
        *(
            ("url", "http://127.0.0.1:8000/v1"),
            ("kernel", "task-queue-flash"),
            ("weights", "/data/hf_converted_llama_model"),
        ),
    ],
)
def test_an_ordinary_option_stays_readable(key, value):
    assert sealed(f"engine.options.{key}", value) == value


def test_a_variables_secret_is_sealed_wherever_the_shell_put_it(monkeypatch):
    monkeypatch.setenv("VENDOR_TOKEN", "abcdef123456")
    assert sealed("prefill.command", ("run", "-t", "abcdef123456")) == ("run", "-t", "YOUR_SECRET")


@pytest.mark.slow(inline=True)
def test_the_engine_gets_its_secrets_and_no_run_resume_or_reproducer_shows_them(keyed, tmp_path):
    out, bug = tmp_path / "shared" / "run", tmp_path / "shared" / "bug"
    words = ("-m", *keyed, *SECRETS, "engine.options.max_tokens=77", *SMALL, f"out={out}")
    first, again = cli(*words), cli(*words)
    (row,) = live_rows(out)
    assert (first.returncode, row["verdict"], row["reused"]) == (1, "drift", True), first.stderr
    assert "connecting with *** to redis://me:***@db/0" in first.stderr
    rerun = json.loads(next((out / "records").iterdir()).read_text())["rerun"]
    assert "api_key=YOUR_SECRET " in rerun and "max_tokens=77" in rerun
    for unchanged in (cli(*shlex.split(rerun)[1:], cwd=tmp_path), cli("repro", out, keyed[1], f"out={bug}")):
        assert (unchanged.returncode, "api_key: YOUR_SECRET stands for a secret" in unchanged.stderr) == (2, True)
    repro = cli("repro", out, keyed[1], *SECRETS, "reruns=1", f"out={bug}")
    assert "fails the same way" in repro.stderr
    assert leaks(tmp_path / "shared", first, again, repro) == []


@pytest.mark.slow(inline=True)
def test_another_secret_runs_the_cell_again_and_the_engines_error_shows_neither(keyed, tmp_path):
    words = ("-m", *keyed, *SECRETS, *SMALL, f"out={tmp_path / 'run'}")
    cli(*words)
    wrong = cli(*words, "engine.options.api_key=0ther-key")
    assert [row["verdict"] for row in live_rows(tmp_path / "run")] == ["error"]
    assert "refused '***'" in wrong.stdout and "0ther-key" not in wrong.stdout + wrong.stderr
    assert leaks(tmp_path / "run", wrong) == []


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_secret_in_a_hydra_config_reaches_a_launchers_jobs_and_none_of_its_files(keyed, tmp_path, launcher):
    options = f"    api_key: {KEY}\n    store: redis://me:{PASSWORD}@db/0\n"
    (tmp_path / "code" / "mine.yaml").write_text(f"defaults: [config, _self_]\nengine:\n  options:\n{options}")
    words = ("-m", "--config-dir", tmp_path / "code", "--config-name", "mine", *keyed, *SMALL)
    run = spawn(*words, f"hydra/launcher={launcher}", f"out={tmp_path / 'run'}")
    assert [row["verdict"] for row in live_rows(tmp_path / "run")] == ["drift"], run.stderr
    shown = cli(*words[1:], "--cfg", "job")
    assert "api_key: YOUR_SECRET" in shown.stdout
    assert leaks(tmp_path / "run", run, shown) == []


@pytest.mark.parametrize(
    "words",
    [
        (f"--api-key={KEY}",),
        (f"api_key={PASSWORD}",),
        (f"engine.options.password=[{PASSWORD}",),
        (f"model=https://me:{PASSWORD}@host/model",),
        (f"+hydra.job.env_set.HF_TOKEN={PASSWORD}",),
        ("prefill=command", f"prefill.command=[{sys.executable},--password,{PASSWORD}]", "width=0"),
    ],
)
def test_a_refusal_does_not_repeat_a_secret(tiny, tmp_path, words):
    run = cli("-m", f"model={tiny()}", *words, cwd=tmp_path)
    assert (run.returncode, leaks(tmp_path, run)) == (2, [])


def test_a_secret_that_an_earlier_release_stored_is_not_shown_again(tmp_path):
    old = shutil.copytree(ROOT / "tests" / "records" / "version_2", tmp_path / "old")
    for path in (old / "plan.json", *(old / "records").iterdir()):
        data = json.loads(path.read_text())
        for one in data.get("cells", [data]):
            one["cell"]["engine.options.api_key"] = KEY
            one |= {"rerun": f"{one['rerun']} engine.options.api_key={KEY}"} if "rerun" in one else {}
        path.write_text(json.dumps(data))
    runs = [cli("audit", old, "--format", format) for format in ("table", "json", "md", "html")]
    assert [(run.returncode, KEY in run.stdout) for run in runs] == [(1, False)] * 4
