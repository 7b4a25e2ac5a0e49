"""A request's picture, and a prompt's two renderings, on audit.html in a real browser."""

import pytest

from driftmatrix import load_audit
from tests import vision
from tests.audit.browser import find_chromium
from tests.cells import cli
from tests.rl import write_log
from tests.routes.test_chats import RENDERED, REQUEST, TEMPLATE, reply
from tests.tiny import save_tiny

pytestmark = [pytest.mark.slow(inline=True), pytest.mark.skipif(find_chromium() is None, reason="no chromium on PATH")]


def test_the_picture_stands_beside_the_two_answers(tmp_path, show, engines_inline):
    model, engine = vision.save_vision(tmp_path / "model", "llava"), f"engine={vision.__file__}:Engine"
    assert (
        cli(
            "images", f"model={model}", engine, "engine.options.fault=bgr", "requests=1", f"out={tmp_path / 'out'}"
        ).returncode
        == 1
    )
    page = show(load_audit(tmp_path / "out"), "#cell-1")
    picture, outputs = page.get_by_role("img", name="fine-detail"), page.locator(".outputs").bounding_box()
    assert picture.evaluate("one => one.naturalWidth") == 320
    box = picture.bounding_box()
    assert box["x"] + box["width"] <= outputs["x"] and abs(box["y"] - outputs["y"]) < 20


def test_the_two_renderings_stand_side_by_side_with_their_difference_marked(tmp_path, show):
    model = save_tiny(tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").write_text(TEMPLATE)
    file = write_log(
        tmp_path / "log.jsonl", [{"request": REQUEST, "reply": reply(model, RENDERED.replace("T:add\n", ""))}]
    )
    assert cli("traces", file, f"model={model}", f"out={tmp_path / 'out'}").returncode == 1
    shown = show(load_audit(tmp_path / "out"), "#cell-1").locator(".renderings")
    assert shown.locator("mark").all_text_contents() == ["T:add\n", ""]
    assert shown.locator(".box").first.text_content() == RENDERED
