"""What a user reads first, from real runs on a tiny model."""

import re
import shlex

import pytest

from driftmatrix import load_audit
from driftmatrix.audit.formats import render
from driftmatrix.notation import digits, ratio_text
from tests import stock_engine
from tests.audit.builder import audit_of, cell, record
from tests.cells import cli, live_rows, spawn

pytestmark = pytest.mark.usefixtures("engines_inline")
SMALL = ["input=24", "output=12", "requests=1"]


def test_a_failing_run_leads_with_the_verdict_and_says_each_fault_once_on_one_screen(tiny, tmp_path):
    engine = ["engine=tests.stock_engine:Hookable", "engine.options.layer=1", "engine.options.nudge=0.0,1.0"]
    done = cli("-m", f"model={tiny()}", *engine, "input=24,25", *SMALL[1:], f"out={tmp_path / 'a run'}")
    lines, row = done.stdout.splitlines(), live_rows(tmp_path / "a run")[0]
    assert lines[0].startswith("FAILED: in 2 of 4 cells") and len(lines) <= 24
    assert done.stdout.count("The fault is in model.layers.1.mlp.down_proj") == done.stdout.count("The fault is") == 1
    assert f"Cell 1 (likewise 2): drift, {ratio_text(row['error'])} times" in done.stdout
    assert f"{ratio_text(row['error'])} times what rounding gives there" in row["finding"]
    assert not re.search(r"n/a|oracle:|block_size", done.stdout)
    assert re.search(r"(?s)block_size.*oracle:", cli("audit", tmp_path / "a run", "--verbose").stdout)

    command = shlex.split(next(line for line in lines if "To get a test of it" in line).partition(": ")[2])
    assert cli(*command[1:], "reruns=1", f"out={tmp_path / 'repro'}").returncode == 0
    assert "model.layers.1.mlp.down_proj" in (tmp_path / "repro" / "README.md").read_text()


@pytest.mark.parametrize(("top", "name"), [(0, "chosen_logprob"), (5, "top_logprobs")])
@pytest.mark.slow(inline=True)
def test_a_logs_figure_is_its_findings_and_its_evidence_has_its_own_name(tiny, tmp_path, top, name):
    log = stock_engine.logged(tiny(), tmp_path / "log.jsonl", "bfloat16", top=top, nudge=1.0)
    done = cli("traces", log, f"model={tiny()}", "probes=[]", f"out={tmp_path / 'out'}", "--verbose")
    (row,) = live_rows(tmp_path / "out")
    figure = re.search(r"The error is ([\d.,]+) times", row["finding"])[1]
    assert re.search(rf"drift +{name} +\S+ +{figure} ", done.stdout)
    page, markdown = (render(load_audit(tmp_path / "out"), format) for format in ("html", "md"))
    assert f'data-worst="{figure}"' in page and f"| {figure} |" in markdown


@pytest.mark.slow
def test_a_traceback_keeps_its_lines(tiny, tmp_path):
    (tmp_path / "broken.py").write_text(
        "class Engine:\n    def __init__(self, model): ...\n"
        "    def generate(self, prompts, steps):\n        return {}['kernel']\n"
    )
    done = spawn("-m", f"model={tiny()}", f"engine={tmp_path / 'broken.py'}:Engine", *SMALL, f"out={tmp_path / 'out'}")
    for text in (done.stdout, (tmp_path / "out" / "audit.md").read_text()):
        assert re.search(r"line 4, in generate\n +return \{\}\['kernel'\]\n", text)
        assert text.count("Traceback") == 1


def test_a_large_run_still_fits_and_counts_what_it_leaves_out(tmp_path):
    cells = [record(cell(input=n), "drift", cause=f"cause_{'abcdefgh'[n % 8]}") for n in range(1, 41)]
    audit = audit_of(tmp_path, *cells, *(record(cell(input=n)) for n in range(41, 200)))
    text = render(audit, "table")
    assert "4 other findings did not fit" in text and "187 more cells: 28 drift, 159 noise" in text
    assert len(text.splitlines()) < 50 < 199 < len(render(audit, "table", verbose=True).splitlines())


def test_a_key_that_was_set_and_not_tested_is_said_without_verbose(tmp_path):
    text = render(audit_of(tmp_path, record(cell(concurrency=3), not_applied=["concurrency", "width"])), "table")
    assert "Not tested (n/a) in every cell: concurrency." in text


def test_figures_have_one_format_and_no_exponent():
    assert [ratio_text(one) for one in (2.84, 99.96, 92730.2, 3e5, 4e12)] == [
        "2.8",
        "100",
        "92,730",
        "300,000",
        "over 1,000,000",
    ]
    assert [digits(one) for one in (4.971e-05, 0.25, 12345.0)] == ["0.0000497", "0.25", "12,300"]


@pytest.mark.slow(inline=True)
def test_one_fault_is_said_once_although_each_prompt_shows_other_ids_of_it(tiny, tmp_path):
    source = "from examples.engine import Engine as Own\n\n\nclass Engine(Own):\n"
    source += "    def generate(self, prompts, steps):\n"
    source += "        return super().generate([ids[::-1] for ids in prompts], steps)\n"
    (tmp_path / "reversing.py").write_text(source)
    keys = [f"model={tiny()}", f"engine={tmp_path / 'reversing.py'}:Engine", "input=1,8,15", "output=18", "requests=2"]
    done = cli("-m", *keys, cwd=tmp_path)
    assert done.stdout.count("Cause prompt_ids") == 1 and "(likewise 2)" in done.stdout, done.stdout
    assert done.stdout.count("FP32") == 1 and "driftmatrix repro outputs/multirun" in done.stdout
