"""`driftmatrix repro`, from a failing engine to the proven fix."""

import json
import re
import runpy
import shlex
import subprocess
import sys

import pytest
import torch

from driftmatrix.cli.main import main
from driftmatrix.records import store
from tests.cells import ROOT, audit, cli, live_rows
from tests.explain.operators.hooked import judged, noisy, only, reweigh, run

BUGGY = f"""import sys
sys.path.append({str(ROOT)!r})
from tests.engines import Faulty

def Engine(model, width, block_size):
    return Faulty(model, width, block_size, 'relu', needs=11)
"""


@pytest.fixture(scope="module")
def failing(tiny, tmp_path_factory):
    """A run whose engine is wrong from 11 prompt tokens on, and its reproducer."""
    folder = tmp_path_factory.mktemp("repro")
    (folder / "mine.py").write_text(BUGGY)
    keys = [f"model={tiny()}", "engine=mine.py:Engine", "precision=fp32", "output=6", "concurrency=2", "probes=[]"]
    assert cli("-m", *keys, "input=8,30", "out=run", cwd=folder).returncode == 1
    done = cli("repro", "run", "engine=mine.py:Engine", "out=small", cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder, done


def test_the_worst_cell_is_shrunk_to_where_its_fault_begins(failing):
    folder, done = failing
    found, cell = (data := json.loads((folder / "small" / "repro.json").read_text())), data["cell"]
    assert (len(found["prompt_ids"]), cell["output"], cell["requests"], cell["concurrency"]) == (11, 1, 1, 1)
    assert (found["operator"], found["cause"]) == ("model.layers.1.mlp.act_fn", "activation")
    assert len(re.findall(r"Rerun \d+ of at most 24", done.stderr)) == found["reruns"]
    assert len((folder / "small" / "README.md").read_text().splitlines()) < 40


def test_the_modules_test_needs_only_torch_and_fails_until_the_kernel_is_right(failing):
    test = failing[0] / "small" / "test_module.py"
    script = "import runpy, sys; sys.modules.update(transformers=None, driftmatrix=None); "
    script += "runpy.run_path(sys.argv[1], run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", script, test], capture_output=True, text=True)
    assert (done.returncode, "times the tolerance" in done.stderr) == (1, True)
    runpy.run_path(str(test))["check"](lambda inputs, _weights: torch.nn.functional.silu(inputs["x"].float()))


@pytest.mark.slow
def test_the_readmes_command_shows_the_fault_and_then_proves_the_fix(failing):
    folder = failing[0]
    words = shlex.split(re.search("```sh\n(.*)\n", (folder / "small" / "README.md").read_text())[1])[1:]
    assert cli(*words, "out=before", cwd=folder).returncode == 1
    (folder / "fixed.py").write_text((folder / "mine.py").read_text().replace("'relu'", "None"))
    assert cli(*words, "engine=fixed.py:Engine", "out=after", cwd=folder).returncode == 0
    assert live_rows(folder / "before")[0]["operator"] == "model.layers.1.mlp.act_fn"
    changes = cli("audit", "after", "--baseline", "before", cwd=folder).stdout
    assert "1 better" in changes and "it was mine.py:Engine, and is now fixed.py:Engine" in changes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give it again: add engine=mine.py:Engine"),
        (["2"], "cell 2 passes gate=noise"),
        (["9"], "there is no cell 9"),
        (["1", "width=4,8"], "width has several values"),
    ],
)
def test_bad_input_writes_nothing(failing, tmp_path, capsys, words, message):
    assert main(["repro", str(failing[0] / "run"), *words, f"out={tmp_path / 'new'}"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "new").exists()


def reproduced(record, folder, *words):
    store.write_record(folder / "run", record)
    assert main(["repro", str(folder / "run"), f"out={folder / 'out'}", *words]) == 0
    return json.loads((folder / "out" / "repro.json").read_text()), (folder / "out" / "README.md").read_text()


def test_another_readme_is_never_written_over(failing, tmp_path, capsys):
    (tmp_path / "README.md").write_text("mine")
    assert main(["repro", str(failing[0] / "run"), "engine=mine.py:Engine", f"out={tmp_path}"]) == 2
    assert ((tmp_path / "README.md").read_text(), "README.md" in capsys.readouterr().err) == ("mine", True)


@pytest.mark.parametrize(
    ("family", "path", "pattern", "operator"),
    [
        ("llama", "model.layers.1.mlp.up_proj", ".", "model.layers.1.mlp.up_proj"),
        ("llama", "model.layers.1.mlp.up_proj", r"layers\.\d+$", "model.layers.1"),
        ("gpt2", "transformer.h.1.attn.c_proj", ".", "transformer.h.1.attn"),
        ("mixtral", "model.layers.1.mlp.gate", ".", "model.layers.1.mlp.gate"),
        ("llama", "lm_head", ".", "lm_head"),
    ],
)
@pytest.mark.slow
def test_a_recording_gives_its_ids_and_its_module(tiny, tmp_path, family, path, pattern, operator):
    tensors, shown = run(tiny(family), reweigh(path, noisy))
    found, readme = reproduced(judged(tiny(family), tmp_path, tensors, only(shown, pattern)), tmp_path)
    assert (found["prompt_ids"], found["operator"]) == (tensors["input_ids"].tolist(), operator)
    assert "cannot be run again" in readme and "driftmatrix traces" in readme
    test = runpy.run_path(str(tmp_path / "out" / "test_module.py"))
    test["test_the_reference_passes"]()
    with pytest.raises(AssertionError, match="times the tolerance"):
        test["test_the_kernel_is_within_rounding"]()


@pytest.mark.slow
def test_a_module_that_was_named_from_the_cache_alone_gets_a_test_too(tiny, tmp_path):
    keys = {"engine": f"{ROOT}/tests/engines.py:CacheOnly", "input": 12, "output": 1, "requests": 1}
    record = audit(tiny(), **keys, options={"fault": "plus_one"})
    found, readme = reproduced(record, tmp_path, f"engine={keys['engine']}", "reruns=1")
    assert found["operator"] == "model.layers.1.post_attention_layernorm"
    assert "computed by the reference" in readme and "More reruns" in readme
    with pytest.raises(AssertionError, match="times the tolerance"):
        runpy.run_path(str(tmp_path / "out" / "test_module.py"))["test_the_kernel_is_within_rounding"]()


@pytest.mark.slow(inline=True)
def test_a_fault_that_does_not_come_back_is_written_as_recorded(tiny, tmp_path):
    keys = {"engine": f"{ROOT}/tests/engines.py:Faulty", "input": 12, "output": 2, "requests": 1, "precision": "fp32"}
    record = audit(tiny(), **keys, options={"fault": "relu"}, activations=False)
    found, readme = reproduced(record, tmp_path, f"engine={keys['engine']}", "engine.options.fault=null")
    assert (len(found["prompt_ids"]), found["reruns"], "did not fail the same way" in readme) == (12, 1, True)
