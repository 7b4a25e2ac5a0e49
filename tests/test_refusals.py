"""What cannot be audited is refused for its real reason, by `plan` as by a run."""

import json
import shutil

import pytest

from driftmatrix.extras import install_hint
from tests.any_model import save_any
from tests.cells import cli

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def with_config(tiny, folder, **changes):
    shutil.copytree(tiny(), folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return [f"model={folder}"]


def adapter(_tiny, folder):
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    return [f"model={folder}"]


def picture(tiny, folder):
    content = [{"type": "text", "text": "What is this?"}, PICTURE]
    folder.with_suffix(".jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": content}]}))
    return [f"model={tiny()}", f"prompts={folder}.jsonl"]


CASES = {
    "is of the kind IA3": adapter,
    "the picture number 1 is broken": picture,
    "needs its own modelling code": lambda tiny, folder: with_config(
        tiny, folder, model_type="acme", auto_map={"AutoConfig": "configuration_acme.Config"}
    ),
    "bert is an encoder": lambda tiny, folder: with_config(tiny, folder, model_type="bert"),
    "write model.remote_code=true": lambda tiny, _folder: [f"model={tiny()}", "trust_remote_code=true"],
    "torch cannot use this device": lambda tiny, _folder: [f"model={tiny()}", "device=cuda:99"],
}


@pytest.mark.parametrize("reason", CASES)
def test_plan_and_run_refuse_alike_and_name_the_reason(tiny, tmp_path, reason):
    words = CASES[reason](tiny, tmp_path / "given")
    for run in (cli("plan", "-m", *words), cli("-m", *words, cwd=tmp_path)):
        assert (run.returncode, reason in run.stderr) == (2, True), run.stderr


def test_a_prompt_with_image_placeholders_is_refused_in_a_log_and_in_a_prompt_file(tmp_path):
    model, ids = save_any(tmp_path / "model", "idefics3", image_token_id=250), [5, 250, 250, 6]
    (tmp_path / "log.jsonl").write_text(json.dumps({"prompt_ids": ids, "output_ids": [7]}))
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"input_ids": ids}))
    for words in (("traces", "log.jsonl"), ("-m", "prompts=prompts.jsonl")):
        run = cli(*words, f"model={model}", cwd=tmp_path)
        assert (run.returncode, "holds image placeholders (token id 250)" in run.stderr) == (2, True), run.stderr


def test_an_install_hint_names_packages_and_not_this_one():
    assert install_hint("joblib", "parquet") == "Run: pip install 'hydra-joblib-launcher>=1.2' 'pyarrow>=15'"
