"""Pictures, on engines and in logs: healthy runs pass, and each fault gets its cause and its stage."""

import base64
import io
import json
import struct
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import vision
from tests.cells import audit, cli, live_rows, requests_of, session
from tests.rl import write_log

pytestmark = pytest.mark.usefixtures("engines_inline")
SLOW = pytest.mark.slow(inline=True)
ENGINE = f"{vision.__file__}:Engine"


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return cache(lambda family: vision.save_vision(tmp_path_factory.mktemp(family), family))


def audited(model, requests=3, activations=False, keys=None, **options):
    sizes = {"prompts": "images", "input": None, "requests": requests, "output": 16, "activations": activations}
    record = audit(model, engine=ENGINE, options=options, **sizes, **keys or {})
    assert "failed" not in record["finding"], record["finding"]
    return record


@pytest.mark.parametrize(
    "family", ["llava", *(pytest.param(one, marks=SLOW) for one in ("gemma3", "qwen2_vl", "qwen3_vl", "mistral3"))]
)
def test_a_healthy_engine_passes_on_all_of_the_bundled_pictures(seeing, family):
    record = audited(seeing(family), requests=14, activations="auto")
    assert record["verdict"] == "noise" and record["saw_pictures"], record["finding"]


@SLOW
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
@pytest.mark.parametrize("keys", [{"precision": "fp32"}, {"precision": "fp32", "reference_stream": True}])
def test_the_oracle_holds_an_fp32_engine_to_fp32(seeing, family, keys):
    record = audited(seeing(family), keys=keys, dtype="float32")
    assert record["verdict"] == "noise" and not any(one["rounding"] == "pixels" for one in record["requests"])


FAULTS = [
    ("llava", "bgr", "image_processing", "image_input", "red and blue"),
    ("llava", "bilinear", "image_processing", "image_input", "bilinear filter, where the processor has bicubic"),
    ("mistral3", "bgr", "image_processing", "image_input", "red and blue"),
    ("gemma3", "nearest", "image_processing", "image_input", "nearest"),
    ("gemma3", "imagenet", "image_processing", "image_input", "ImageNet"),
    ("gemma3", "padded", "image_processing", "image_input", "padded to a square with black"),
    ("gemma3", "causal", "mask", "image_placement", "attend only to earlier"),
    ("llava", "cached", "foreign_image", "image_input", "same-text-first"),
    ("qwen2_vl", "swapped axes", "positions", "image_placement", "height and width are swapped"),
    ("qwen3_vl", "flat positions", "positions", "image_placement", "M-RoPE is left out"),
    ("qwen3_vl", "deepstack", "module", "image_placement", "deepstack"),
    ("gemma3", "tower activation", "activation", "vision_tower", "SiLU"),
]


@pytest.mark.parametrize(
    ("family", "fault", "cause", "stage", "said"),
    [FAULTS[0], *(pytest.param(*one, marks=SLOW) for one in FAULTS[1:])],
)
def test_a_fault_is_named_from_logprobs(seeing, family, fault, cause, stage, said):
    record = audited(seeing(family), fault=fault)
    assert (record["verdict"], record["cause"], record["stage"]) == ("drift", cause, stage), record["finding"]
    assert said in record["finding"]


@SLOW
@pytest.mark.parametrize(("fault", "cause"), [(None, None), ("bgr", "image_processing"), ("cached", "foreign_image")])
def test_a_cache_names_the_same_causes(seeing, fault, cause):
    record = audited(seeing("llava"), keys={"probes": "auto"}, fault=fault, shows="cache")
    assert record["cause"] == cause and record["verdict"] in (["drift"] if cause else ["noise", "exact"]), record[
        "finding"
    ]


@SLOW
def test_activations_convict_a_module_of_the_vision_tower(seeing):
    record = audited(seeing("gemma3"), requests=1, activations="auto", fault="tower weight")
    assert (record["operator"], record["stage"]) == ("model.vision_tower.encoder.layers.1.mlp.fc2", "vision_tower"), (
        record["finding"]
    )


@SLOW
@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_another_library_with_the_same_filter_is_not_drift(seeing, precision):
    record = audited(seeing("gemma3"), 14, "auto", {"precision": precision}, fault="another library", dtype="float32")
    assert record["verdict"] == "noise", record["finding"]


def logged(model, folder, **options):
    """Two requests as lines of a log, with their pictures as files beside it."""
    engine, lines = vision.Engine(model, **options), []
    for request in requests_of(model, engine=ENGINE, prompts="images", input=None, requests=3)[1:]:
        (folder / (name := f"{request.name}.png")).write_bytes(request.pictures[0].data)
        (answer,) = engine.generate([list(request.ids)], 16, [[np.asarray(Image.open(folder / name))]])
        lines.append({"prompt_ids": request.ids, "images": [name], **answer})
    return lines


def traces(model, tmp_path, lines):
    return cli("traces", write_log(tmp_path / "log.jsonl", lines), f"model={model}", f"out={tmp_path / 'out'}")


@pytest.mark.slow(inline=True)
def test_a_log_has_its_pictures_as_files_or_data_urls_and_is_judged_again_when_one_changes(seeing, tmp_path):
    lines = logged(model := seeing("llava"), tmp_path)
    first = tmp_path / lines[0]["images"][0]
    lines[0]["images"] = [f"data:image/png;base64,{base64.b64encode(first.read_bytes()).decode()}"]
    done = traces(model, tmp_path, lines)
    assert done.returncode == 0 and "untested on pictures" not in done.stdout
    lines[1]["prompt_ids"] = lines[1]["prompt_ids"][:4] + lines[1]["prompt_ids"][5:]
    assert traces(model, tmp_path, lines).returncode == 1
    (row,) = live_rows(tmp_path / "out")
    assert (
        row["stage"] == "image_placement"
        and "15 image placeholders, where the model's processor gives 16" in row["finding"]
    )
    assert live_rows(traces(model, tmp_path, lines) and tmp_path / "out")[0]["reused"]
    (tmp_path / lines[1]["images"][0]).write_bytes(first.read_bytes())
    assert not live_rows(traces(model, tmp_path, lines) and tmp_path / "out")[0]["reused"]


def png_claiming(width, height):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + file.getvalue()[24:29]
    return file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]


@pytest.mark.parametrize(
    ("images", "said"),
    [
        (["cut.png"], "the picture cut.png is broken"),
        (["large.png"], "the picture large.png has over 50,000,000 pixels"),
        (["huge.png"], "the picture huge.png has over 50,000,000 pixels"),
        (["none.png"], "the picture none.png is no file"),
        (["../outside.png"], "lies outside"),
        (["link.png"], "lies outside"),
        (["http://localhost:9/cat.png"], "none is fetched"),
        (["data:image/png;base64,AAAA"], "is broken"),
        ([], "Add them as images"),
    ],
)
def test_a_bad_picture_is_refused_by_name(seeing, tmp_path, images, said):
    (folder := tmp_path / "logs").mkdir()
    Image.effect_noise((64, 64), 50).save(tmp_path / "outside.png")
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    (folder / "cut.png").write_bytes((tmp_path / "outside.png").read_bytes()[:900])
    for name, side in (("large.png", 8000), ("huge.png", 100_000)):
        (folder / name).write_bytes(png_claiming(side, side))
    mark = session(seeing("llava")).tokenizer.processor.placeholder
    done = traces(seeing("llava"), folder, [{"prompt_ids": [1, *[mark] * 16], "output_ids": [5], "images": images}])
    assert done.returncode == 2 and "line 1" in done.stderr and said in done.stderr


def test_a_vision_model_that_passes_on_text_is_said_to_be_untested_on_pictures(seeing, tmp_path):
    small = (f"model={seeing('llava')}", "input=16", "output=4", "requests=1", f"out={tmp_path}")
    done = cli("-m", *small)
    assert done.returncode == 0 and "untested on pictures" in " ".join(done.stdout.split())
    assert "takes none. Add engine=" in cli("images", small[0], f"out={tmp_path / 'built-in'}").stderr


@SLOW
def test_a_reproducer_and_a_kept_trace_carry_their_pictures(seeing, tmp_path):
    model, out = seeing("llava"), tmp_path / "run"
    done = cli(
        "images",
        f"model={model}",
        f"engine={ENGINE}",
        "engine.options.fault=cached",
        "requests=4",
        "keep_traces=true",
        f"out={out}",
    )
    assert done.returncode == 1
    later = cli("traces", *sorted(out.glob("traces/*-[12].safetensors")), f"model={model}", f"out={tmp_path / 'later'}")
    assert sorted(row["verdict"] for row in live_rows(tmp_path / "later")) == ["drift", "noise"], later.stderr
    assert cli("repro", out, f"engine={ENGINE}", "reruns=5", f"out={tmp_path / 'repro'}").returncode in (0, 1)
    found = json.loads(Path(tmp_path, "repro", "repro.json").read_text())
    assert found["cause"] == "foreign_image" and len(found["prompts"]) < 4
    assert "data:image/png;base64," in Path(tmp_path, "repro", "prompts.jsonl").read_text()
