"""Engines that share no code with driftmatrix: the NumPy template, with and without faults, and stock transformers."""

import json
import shlex
import subprocess
import textwrap
import venv
from pathlib import Path

import numpy as np
import pytest

from driftmatrix.checking.preflight import preflight
from driftmatrix.cli.main import main
from driftmatrix.errors import InputError
from driftmatrix.sweep.fingerprint import fingerprints
from tests.cells import ROOT, SMOLLM2, audit, live_rows, make_cell, spawn
from tests.plan.test_matrix import plan

TEMPLATE = f"{ROOT}/examples/engine.py:Engine"


@pytest.fixture
def engine(tmp_path):
    """`engine(body)` is the template with these methods in place of its own."""

    def write(body):
        head = f"import os, sys, time\nimport numpy as np\nsys.path.insert(0, {str(ROOT / 'examples')!r})\n"
        head += "from engine import Engine as Template\nclass Engine(Template):\n"
        (tmp_path / "mine.py").write_text(head + textwrap.indent(textwrap.dedent(body), "    "))
        return f"{tmp_path}/mine.py:Engine"

    return write


def editing(statement):
    return f"""
        def generate(self, prompts, steps):
            answers = super().generate(prompts, steps)
            for ids, a in zip(prompts, answers):
                {statement}
            return answers
        """


@pytest.mark.parametrize("kernel", ["flash", "naive"])
def test_the_template_passes_in_fp32_with_all_its_evidence(tiny, kernel):
    keys = {"precision": "fp32", "width": 16, "block_size": 8, "concurrency": 2, "options": {"kernel": kernel}}
    record = audit(tiny(), engine=TEMPLATE, probes=("kv_repeat", "kv_replay", "solo", "importers"), **keys)
    assert (record["verdict"], record["evidence"]) == ("noise", ["kv", "logits"]), record["finding"]
    assert [probe["verdict"] for probe in record["probes"]] == ["exact", "noise", "noise", "skipped"]
    assert "cache, live's decoder" in record["probes"][1]["answer"]
    assert record["probes"][3]["answer"] == "An engine does not show its blocks."
    assert {"padding", "batch", "context", "prefill"} <= set(record["not_applied"]) - {"width", "block_size"}
    assert record["requests"][0]["kv_map"]["positions"] == 40 + 15


@pytest.mark.slow
def test_the_template_passes_on_smollm2():
    record = audit(SMOLLM2, engine=TEMPLATE, precision="fp32", input=20, output=4, requests=1, width=16)
    assert record["verdict"] == "noise", record["finding"]


DECODE_OFF_BY_ONE = """
        def _rope(self, x, positions):
            return super()._rope(x, positions + (len(positions) == 1))
        """
RESTARTING = """
        def _rope(self, x, positions):
            return super()._rope(x, positions % self.width if len(positions) > 1 else positions)
        """


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    ("body", "stage", "cause"),
    [
        (DECODE_OFF_BY_ONE, "decode", "positions"),
        (
            DECODE_OFF_BY_ONE + editing('a["kv"] = [(k[:, :len(ids)], v[:, :len(ids)]) for k, v in a["kv"]]'),
            "decode",
            "positions",
        ),
        (DECODE_OFF_BY_ONE + editing('del a["kv"]'), "decode", "positions"),
        (
            editing('del a["kv"]; x = a["logits"]; x[x < x.max(-1, keepdims=True) - 0.3] -= 0.5'),
            "producer",
            "unexplained",
        ),
        (RESTARTING, "producer", "positions"),
        (editing('a["logits"] = a["logits"] * 1.5'), "head", "sampling"),
    ],
)
def test_a_fault_gets_the_stage_that_the_evidence_allows(tiny, engine, body, stage, cause):
    record = audit(tiny(), engine=engine(body), width=16, probes="auto", requests=1)
    assert (record["verdict"], record["stage"], record["cause"]) == ("drift", stage, cause), record["finding"]
    assert not any(word in json.dumps(record["probes"]) + record["finding"] for word in ("server", "file"))


@pytest.mark.parametrize(
    ("statement", "evidence"),
    [
        ('del a["kv"], a["logits"]', ["ids"]),
        ('a.update(logits=a["logits"].tolist(), kv=np.array(a["kv"]).tolist())', ["kv", "logits"]),
        ('a.update(logits=list(a["logits"].astype("float16")), kv=None, output_ids=list(a["output_ids"]))', ["logits"]),
        (
            'z = a.pop("logits"); z = z - np.log(np.exp(z).sum(-1, keepdims=True)); '
            "a.update(kv=None, top_logprobs=[{i: row[i] for i in row.argsort()[-5:]} for row in z])",
            ["top_logprobs"],
        ),
    ],
)
def test_any_evidence_in_any_form_is_read(tiny, engine, statement, evidence):
    record = audit(tiny(), engine=engine(editing(statement)), requests=1)
    assert (record["verdict"], record["evidence"]) == ("noise", evidence), record["finding"]


@pytest.mark.slow(inline=True)
def test_stock_transformers_with_its_own_cache_object_is_exact(tiny, tmp_path):
    (tmp_path / "stock.py").write_text("""
import torch, transformers
class Engine:
    def __init__(self, model):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    def generate(self, prompts, steps):
        for ids in prompts:
            cache, logits, fed = transformers.DynamicCache(), [], torch.tensor([ids])
            for _ in range(steps):
                logits.append(self.model(fed, None, None, cache, logits_to_keep=1).logits[0, -1])
                fed = logits[-1].argmax()[None, None]
            kv = [(layer.keys[0], layer.values[0]) for layer in cache.layers]
            yield {"output_ids": [row.argmax() for row in logits], "logits": logits, "kv": kv, "logit": 1}
""")
    record = audit(tiny(), engine=f"{tmp_path}/stock.py:Engine")
    assert (record["verdict"], "not checked: logit." in record["finding"]) == ("exact", True), record["finding"]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (
            'a["logits"] = a["logits"].T',
            "logits must be floats of shape [steps, vocab] = [16, 260], but is float32 of shape [260, 16]",
        ),
        (
            'a["kv"] = [(k.swapaxes(0, 1), v) for k, v in a["kv"]]',
            "[3, 40, 16] or [3, 55, 16], but is float32 of shape [55, 3, 16]",
        ),
        ('a["kv"] = a["kv"][:1]', "kv must be a list of 3 pairs"),
        ('a["kv"] = [(k, v[:, :40]) for k, v in a["kv"]]', "the value in kv[0] must be"),
        ('a["output_ids"] = [*ids, *a["output_ids"]]', "a list of 16, but is a list of 56. Leave the prompt out"),
        (
            'a["output_ids"] = a["output_ids"][None]',
            "output_ids must be a flat list of whole numbers, but is int64 of shape [1, 16]",
        ),
        ('a["ids"] = a.pop("output_ids")', "output_ids must be a flat list of whole numbers, but is missing"),
        ('a["top_logprobs"] = [{"the": -1.0}] * steps', "top_logprobs[0] must be a mapping from token id to logprob"),
        ("return a", "What generate returns must be a list of 1"),
    ],
)
def test_a_wrong_adapter_is_told_the_field_what_is_wanted_and_what_it_gave(tiny, engine, statement, message):
    record = audit(tiny(), engine=engine(editing(statement)), requests=1)
    assert (record["verdict"], message in record["finding"]) == ("error", True), record["finding"]


def test_eos_stop_cuts_an_engine_that_goes_on(tiny):
    tokens = audit(tiny(), precision="fp32", requests=1)["requests"][0]["live"]["ids"]
    end = next(index for index in range(1, 16) if tokens[index] not in tokens[:index])
    record = audit(tiny(eos_token_id=tokens[end]), engine=TEMPLATE, precision="fp32", requests=1, eos="stop")
    assert (record["verdict"], record["requests"][0]["live"]["ids"]) == ("noise", tokens[: end + 1])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"engine": "nowhere.py:Engine"}, "there is no file nowhere.py"),
        ({"engine": "no_such.module:Engine"}, "has no module no_such.module"),
        ({"engine": TEMPLATE.removesuffix(":Engine")}, "give the class too"),
        ({"engine": TEMPLATE + "s"}, "has no class Engines, but has Engine"),
        ({"engine_python": "/no/python"}, "engine.python=/no/python: no such program"),
        ({"options": {"kernal": "naive"}}, "Did you mean kernel?"),
        ({"options": {"width": 3}}, "Give it as width="),
        ({"temperature": 0.8}, "temperature: the engine's __init__ does not name it"),
    ],
)
def test_an_engine_that_cannot_be_called_is_bad_input(tiny, keys, message):
    with pytest.raises(InputError, match=message):
        preflight([make_cell(tiny(), **{"engine": TEMPLATE, **keys})], here=True)


def test_a_matrix_has_options_as_axes_and_never_names_a_program(tmp_path, capfd):
    matrix = tmp_path / "m.yaml"
    matrix.write_text("axes:\n  engine: {options: {BLOCK_M: [64, 1.5, true, '7', fast]}}")
    cells = plan(matrix, f"engine={TEMPLATE}", "engine.options.file=내 파일.bin", "engine.options.n=3")
    assert [cell.values()["engine.options.BLOCK_M"] for cell in cells] == [64, 1.5, True, "7", "fast"]
    assert cells[0].engine.options[1:] == (("file", "내 파일.bin"), ("n", 3))
    for key in ("engine", "engine.python"):
        matrix.write_text(f"set: {{{key}: x.py}}")
        assert (main(["plan", str(matrix)]), "never taken from a matrix" in capfd.readouterr().err) == (2, True)
    assert (main(["plan", "engine.options.n=1"]), "it is for an engine" in capfd.readouterr().err) == (2, True)


def test_a_hydra_config_may_name_an_engine(tmp_path):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine" / "mine.yaml").write_text("name: sdk.adapter:Engine\noptions: {kernel: naive}\n")
    (cell,) = plan("-m", "--config-dir", tmp_path, "engine=mine")
    assert (cell.engine.name, cell.engine.options) == ("sdk.adapter:Engine", (("kernel", "naive"),))


def test_the_plan_shows_an_option_that_all_cells_share(capfd):
    assert main(["plan", "-m", f"engine={TEMPLATE}", "engine.options.kernel=naive"]) == 0
    assert "engine.options.kernel=naive" in capfd.readouterr().out


def test_a_change_beside_the_engine_is_seen_on_resuming(tiny, engine, tmp_path):
    cell = make_cell(tiny(), engine=engine("pass"))
    before = fingerprints([cell])
    (tmp_path / "kernels.py").write_text("changed = True")
    assert fingerprints([cell]) != before


@pytest.mark.slow
def test_in_a_sweep_it_loads_once_for_its_arguments_and_a_failure_costs_one_cell(tiny, engine, tmp_path):
    """It runs in an interpreter that has NumPy and nothing else."""
    venv.create(tmp_path / "sdk")
    (site,) = (tmp_path / "sdk").glob("lib/*/site-packages")
    for name in ("numpy", "numpy.libs"):
        (site / name).symlink_to(Path(np.__file__).parents[1] / name)
    python = tmp_path / "sdk" / "bin" / "python"
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode
    mine = engine(f"""
        def __init__(self, model, kernel):
            super().__init__(model, 16, 8, kernel)
            print(kernel, file=open({str(tmp_path / "loads")!r}, "a"))
            self.kernel = kernel
        def generate(self, prompts, steps):
            print("chatter"), os.write(1, b"\\xff raw\\n")
            fate = len(prompts[0]) if self.kernel == "naive" else None
            if fate == 11:
                raise ValueError("no such tile")
            if fate == 12:
                os.abort()
            if fate == 13:
                time.sleep(60)
            return super().generate(prompts, steps)
        """)
    words = [
        f"model={tiny()}",
        f"engine={mine}",
        f"engine.python={python}",
        "engine.timeout=8",
        "output=4",
        "probes=[]",
    ]
    done = spawn("-m", *words, "input=10,11,12,13,14", "engine.options.kernel=flash,naive", f"out={tmp_path / 'out'}")
    rows = {(row["cell"]["engine.options.kernel"], row["cell"]["input"]): row for row in live_rows(tmp_path / "out")}
    failed = {key: row["finding"] for key, row in rows.items() if row["verdict"] != "noise"}
    assert (done.returncode, len(rows), sorted(failed)) == (3, 10, [("naive", 11), ("naive", 12), ("naive", 13)])
    assert all(word in failed["naive", 11] for word in ("ValueError: no such tile", "Traceback", "mine.py"))
    assert ("SIGABRT" in failed["naive", 12], "engine.timeout=8" in failed["naive", 13]) == (True, True)
    assert (tmp_path / "loads").read_text().split() == ["flash", *["naive"] * 4]
    assert ("chatter" in done.stderr, done.stdout.startswith("NOT CHECKED")) == (True, True)
    (cell,) = plan(*shlex.split(rows["flash", 10]["rerun"])[1:])
    assert cell.values() == rows["flash", 10]["cell"]
