"""SmolVLM-256M's real weights, behind real servers that take pictures."""

import pytest
from PIL import Image

from tests.cells import audit
from tests.llama_server import serving
from tests.rl import write_log
from tests.smolvlm import as_gguf, with_tiles
from tests.text_servers import transformers_serve

SIZES = {"input": None, "output": 16}


@pytest.mark.engines
def test_transformers_serve_passes(tmp_path):
    model = with_tiles(1)
    with transformers_serve(tmp_path, model=model) as keys:
        record = audit(str(model), **keys, **SIZES, prompts="images", requests=2)
        assert record["verdict"] == "noise" and record["saw_pictures"], record["finding"]


@pytest.mark.llama
def test_llama_cpp_is_sent_a_picture_and_held_to_the_processors_tokens(tmp_path):
    Image.linear_gradient("L").resize((700, 350)).save(tmp_path / "wide.png")
    content = [{"type": "image_url", "image_url": {"url": "wide.png"}}, {"type": "text", "text": "Describe it."}]
    prompts = write_log(tmp_path / "prompts.jsonl", [{"messages": [{"role": "user", "content": content}]}])
    text, tower = as_gguf()
    with serving(text, context=1024, flags=["--mmproj", tower, "--flash-attn", "off"]) as url:
        record = audit(str(with_tiles(2)), server="llamacpp", server_url=url, prompts=prompts, requests=1, **SIZES)
    (request,) = record["requests"]
    assert request["live"]["ids"] and request["first_logprobs"]
    if request["served"]["prompt_tokens"] != len(request["prompt_ids"]):  # as in build 9222
        assert record["cause"] == "prompt_ids" and "of which 192 are image placeholders" in record["finding"]
    else:
        assert record["verdict"] == "noise" or record["cause"] == "image_processing", record["finding"]
