"""The package in docs/plugins.md, built as a wheel and installed beside driftmatrix."""

import json
import os
import re
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
import torch

from tests.cells import ROOT, live_rows, load, plain_pass, spawn
from tests.fakes import listening

pytestmark = pytest.mark.slow

FAULTY = """
from acme_audit.runtime import Engine as Healthy
class Engine(Healthy):
    def __init__(self, model, fault):
        super().__init__(model, None, 16)
        self.fault = fault
    def generate(self, prompts, steps):
        answers = super().generate(prompts, steps)
        for answer in answers:
            edit = {"none": lambda v: v, "sign": lambda v: -v, "bias": lambda v: v + 1}[self.fault]
            answer["kv"] = [(key, edit(value)) for key, value in answer["kv"]]
        return answers
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a shell in which the package is installed."""
    folder, page = tmp_path_factory.mktemp("plugin"), (ROOT / "docs" / "plugins.md").read_text()
    (folder / "acme_audit").mkdir()
    (folder / "pyproject.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    (folder / "acme_audit" / "__init__.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    (folder / "acme_audit" / "engine.py").write_text(FAULTY)
    shutil.copy(ROOT / "examples" / "engine.py", folder / "acme_audit" / "runtime.py")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=folder, check=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--target", folder / "site"]
    subprocess.run([*install, *folder.glob("dist/*.whl")], check=True)
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])),
    }


def test_a_plugins_route_probe_and_cause_are_used_and_its_cause_must_be_confirmed(tiny, installed, tmp_path):
    words = [f"model={tiny()}", "engine=acme", "engine.options.fault=none,sign,bias", "probes=[fp16_range]", "input=20"]
    done = spawn("-m", *words, "output=4", "requests=1", f"out={tmp_path}", env=installed)
    rows = {row["cell"]["engine.options.fault"]: row for row in live_rows(tmp_path)}
    found = {fault: (row["verdict"], row["cause"]) for fault, row in rows.items()}
    assert found == {"none": ("noise", None), "sign": ("drift", "negated_v"), "bias": ("drift", "unexplained")}, (
        done.stdout
    )
    assert 0 < rows["none"]["requests"][0]["extensions"]["fp16_range"]["largest"] < 100
    assert "fp16_range" in done.stdout


def test_a_plugins_dialect_reaches_its_server(tiny, installed, tmp_path):
    module = load(tiny(), torch.bfloat16)

    class Acme(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            ids, scores = asked["tokens"], []
            for _ in range(asked["limit"]):
                best = plain_pass(module, ids)[0][-1].float().log_softmax(-1).max(-1)
                ids, scores = [*ids, int(best.indices)], [*scores, float(best.values)]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"tokens": ids[-asked["limit"] :], "scores": scores}).encode())

        def log_message(self, *arguments):
            pass

    with listening(Acme) as url:
        words = ["-m", f"model={tiny()}", "server=acme", f"server.url={url}", "input=20", "output=16", "requests=1"]
        done = spawn(*words, f"out={tmp_path}", env=installed)
        assert spawn(*words, f"out={tmp_path / 'without'}").returncode == 2
    assert (done.returncode, live_rows(tmp_path)[0]["evidence"]) == (0, ["top_logprobs"]), done.stdout + done.stderr
