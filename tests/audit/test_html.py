"""audit.html in a real browser."""

import pytest
from playwright.sync_api import expect

from driftmatrix.audit.to_html import ROWS_AT_FIRST
from tests.audit.browser import find_chromium, shown_cells
from tests.audit.builder import audit_of, cell, hostile, mixed, output, record, request
from tests.explain.operators.hooked import judged, noisy, only, reweigh, run

pytestmark = pytest.mark.slow

pytestmark = pytest.mark.skipif(find_chromium() is None, reason="no chromium on PATH")


def test_the_table_sorts_by_size_and_filters(show, tmp_path):
    page = show(mixed(tmp_path))
    expect(page.locator("h1")).to_have_text("FAILED")
    page.locator("#cells th", has_text="width").click()
    assert shown_cells(page) == [5, 6, 1, 2, 3, 4]
    page.fill("#find", "width=128 compiler")
    assert shown_cells(page) == [2]
    page.fill("#find", "width=12")
    assert shown_cells(page) == []
    page.fill("#find", "")
    page.select_option("#verdict", "error")
    assert shown_cells(page) == [2, 3]


def test_the_grid_takes_any_axes_and_a_tile_shows_its_worst_cell_in_words(show, tmp_path):
    page = show(mixed(tmp_path))
    expect(page.locator("#grid tbody tr").nth(1)).to_contain_text("128✕ drift")
    page.select_option("#down", label="input")
    page.select_option("#across", label="nothing")
    expect(page.locator(".tile")).to_have_text(["64✕ drift35.0×, 1 of 3 cells", "128! error2 of 3 cells"])
    page.locator(".tile").first.click()
    assert shown_cells(page) == [1, 4, 5]


def test_a_cell_opens_on_its_worst_request_with_all_its_evidence(show, tmp_path):
    bad = request("bad", "drift", 3, reference=output(list(range(8)), eos_at=6))
    page = show(audit_of(tmp_path, record(None, "drift", 3, requests=[request("good"), bad])))
    page.locator("#cells tbody").click()
    detail = page.locator("#detail")
    expect(detail.locator(".token.parts")).to_have_text(["·and", ","])
    expect(detail.locator(".flag")).to_have_text(["differs at 3", "differs at 3", "EOS"])
    for words in (
        "It rained for a week.",
        "The five best tokens at output token 3",
        "live, logits",
        "14.8750",
        "Not comparable",
        "quick width=128",
        "2.13.0",
    ):
        expect(detail).to_contain_text(words)
    expect(detail.locator("circle.dot")).to_have_count(8)
    expect(detail.locator("circle.over")).to_have_count(6)  # one column in two layers of each of three maps
    expect(detail.locator("title", has_text="layer 1, position 8 to 11")).to_contain_text("about 24 times")
    detail.get_by_role("button", name="good").click()
    expect(detail.locator("circle.over, .token.parts")).to_have_count(0)
    expect(detail).not_to_contain_text("Not comparable")
    page.keyboard.press("Escape")
    expect(detail).to_be_hidden()
    page.locator("#cells a").click()
    expect(detail).to_be_visible()


def test_a_servers_top_five_are_not_passed_off_as_logits(show, tmp_path):
    served = request(differs=3, evidence=["top_logprobs", "ids"])
    detail = show(audit_of(tmp_path, record(None, "noise", 3, requests=[served])), "#cell-1").locator("#detail")
    expect(detail).to_contain_text("live, logprobs")


def test_a_server_that_gave_text_alone_is_marked_where_the_text_parts(show, tmp_path):
    said = output([], text=" the river fell", returned=8, asked=8, prefill_seconds=[])
    bare = {"kv_map": None, "ratios": [], "step_error": [], "step_floor": [], "tokens_equal": False}
    one = record(None, "inconclusive", requests=[request(live=said, **bare)], not_applied=["width"], weak=True)
    detail = show(audit_of(tmp_path, one), "#cell-1").locator("#detail")
    expect(detail.locator("mark")).to_have_text(["f", "r"])
    expect(detail).to_contain_text("widthn/a")


def test_hostile_text_stays_text_and_fits_a_phone(show, tmp_path):
    page = show(hostile(tmp_path), "#cell-1", width=375)
    expect(page.locator(".passage")).to_contain_text("</script><script>window.hit=1</script>")
    expect(page.locator(".passage")).to_contain_text("\\u202eevil")
    assert page.evaluate("[window.hit ?? 0, document.images.length]") == [0, 0]
    assert page.evaluate("[...document.querySelectorAll('html, dialog')].every(e => e.scrollWidth <= e.clientWidth)")


def test_the_page_follows_the_dark_setting(show, tmp_path):
    page, shades = show(mixed(tmp_path)), []
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        shades.append(page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"))
    assert shades[0] < 60 < 200 < shades[1]


def test_cells_past_the_first_page_can_be_found_and_opened(show, tmp_path):
    last = ROWS_AT_FIRST + 1
    page = show(audit_of(tmp_path, missing=[record(cell(input=n + 1)) for n in range(last)]))
    assert len(shown_cells(page)) == ROWS_AT_FIRST
    page.fill("#find", f"input={last}")
    page.locator("#cells tbody:not([hidden]) a").click()
    expect(page.locator("#detail")).to_contain_text("never ran")


def test_the_picture_of_modules_marks_the_wrong_one_and_the_matching_is_listed(show, tiny, tmp_path):
    tensors, shown = run(tiny(), reweigh("model.layers.1.mlp.up_proj", noisy))
    own = {name.replace("model.layers.", "<b>"): tensor for name, tensor in only(shown, "_proj$|layernorm$").items()}
    page = show(audit_of(tmp_path / "run", judged(tiny(), tmp_path, tensors, own)), "#cell-1")
    squares = page.locator("#module-map .heat")
    worst = max(squares.all(), key=lambda square: float(square.get_attribute("fill-opacity")))
    assert (squares.count(), page.locator("#module-map .over").count()) == (3 * 9 + 1, 1)
    assert worst.text_content().startswith("model.layers.1.mlp.up_proj:")
    page.get_by_text("How the activations were matched").click()
    expect(page.locator("dialog tr", has_text="<b>{n}.mlp.up_proj")).to_contain_text("model.layers.{n}.mlp.up_proj")
