"""`model.remote_code=true`: a checkpoint's own modelling code as the reference."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers.models.llama import configuration_llama, modeling_llama

from tests.cells import cli, load, plain_pass
from tests.rl import write_log

PLAIN = """
import torch
from transformers import LlamaModel, PreTrainedModel
from .configuration_acme import AcmeConfig

class AcmeForCausalLM(PreTrainedModel):
    config_class = AcmeConfig
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.model = LlamaModel(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, tokens):
        return self.lm_head(self.model(tokens, use_cache=False)[0])
"""


def renamed(module):
    """One of transformers' own files, as it would lie in the repository of a new model."""
    source = re.sub(r"from \.\.\.(?= )", "from transformers", Path(module.__file__).read_text()).replace(
        "from ...", "from transformers."
    )
    return re.sub(r"(?m)^ *@auto_docstring(\(.*\))?\n", "", source).replace("Llama", "Acme").replace("llama", "acme")


@pytest.fixture(params=["copied", "plain"])
def acme(request, tiny, tmp_path, tmp_path_factory, monkeypatch):
    modules = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    shutil.copytree(tiny(), folder := tmp_path / f"acme_{request.param}")
    ran = f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
    (folder / "configuration_acme.py").write_text(renamed(configuration_llama) + ran)
    (folder / "modeling_acme.py").write_text(renamed(modeling_llama) if request.param == "copied" else PLAIN)
    classes = {"AutoConfig": "configuration_acme.AcmeConfig", "AutoModelForCausalLM": "modeling_acme.AcmeForCausalLM"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "acme", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["AcmeForCausalLM"]}))
    return folder


def log_of(module, path):
    ids, tops = list(range(30, 60)), []
    for _ in range(16):
        best = plain_pass(module, ids)[0][-1].float().log_softmax(-1).topk(20)
        tops.append(dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
        ids.append(int(best.indices[0]))
    return write_log(path, [{"prompt_ids": ids[:30], "output_ids": ids[30:], "top_logprobs": tops}])


@pytest.mark.slow(inline=True)
def test_it_is_the_reference_and_its_revision_is_recorded(acme, tiny, tmp_path):
    def run(module):
        out = tmp_path / "out"
        cli("traces", log_of(module, tmp_path / "log.jsonl"), f"model={acme}", "model.remote_code=true", f"out={out}")
        return json.loads(next((out / "records").glob("*.json")).read_text())

    record = run(load(tiny()))
    assert (record["verdict"], record["judged"]["precision"]) == ("noise", "fp32"), record["finding"]
    assert record["provenance"]["packages"]["own code"] == f"AcmeForCausalLM at {record['provenance']['revision']}"
    record = run(load(tiny(), torch.bfloat16, rope_parameters={"rope_type": "default", "rope_theta": 10000.0}))
    assert (record["verdict"], record["cause"]) == ("drift", "rope_theta"), record["finding"]


@pytest.mark.parametrize("acme", ["copied"], indirect=True)
def test_neither_a_matrix_nor_a_record_can_make_it_run(acme, tiny, tmp_path):
    (tmp_path / "sent.yaml").write_text(f"set: {{model: {acme}, model.remote_code: true}}")
    assert cli(tmp_path / "sent.yaml", cwd=tmp_path).returncode == 2
    refused = cli("-m", f"model={acme}", cwd=tmp_path)
    assert refused.returncode == 2 and "model.remote_code=true" in refused.stderr
    wrong = load(tiny(), torch.bfloat16, hidden_act="relu")
    cli("traces", log_of(wrong, tmp_path / "log.jsonl"), f"model={tiny()}", "out=run", cwd=tmp_path)
    for path in (tmp_path / "run" / "records").glob("*.json"):
        record = json.loads(path.read_text())
        path.write_text(json.dumps(record | {"cell": record["cell"] | {"model": str(acme), "model.remote_code": True}}))
    refused = cli("repro", "run", cwd=tmp_path)
    assert refused.returncode == 2 and "model.remote_code is never taken from a record" in refused.stderr
    assert not (tmp_path / "ran").exists()
