"""Finding, walking through and leaving cells on audit.html, in a real browser."""

import shlex

import pytest
from playwright.sync_api import expect

from driftmatrix import load_audit
from tests.audit.browser import find_chromium, shown_cells
from tests.audit.builder import audit_of, cell, mixed, ratio, record, request
from tests.cells import cli, live_rows

pytestmark = pytest.mark.skipif(find_chromium() is None, reason="no chromium on PATH")


def drifting(values, size):
    return record(values, "drift", 3, requests=[request("river", "drift", 3, ratios=[ratio("layer", size)])])


@pytest.mark.parametrize(
    ("typed", "cells"),
    [
        ("cause=layout", [1]),
        ("stage=prefill_shape", [6]),
        ("verdict=error", [2, 3]),
        ("input=64, width=256", [4]),
        ("input=64,width=256", [4]),
        ("exact", [5]),
        ("padding=right verdict=drift", [1]),
        ("padding=left", []),
    ],
)
def test_find_takes_any_column_and_a_verdict_stands_for_itself(show, tmp_path, typed, cells):
    page = show(mixed(tmp_path))
    page.fill("#find", typed)
    assert shown_cells(page) == cells


def test_the_count_says_how_many_match(show, tmp_path):
    page = show(audit_of(tmp_path, missing=[record(cell(input=n + 1, batch=1 + (n < 24))) for n in range(200)]))
    page.fill("#find", "batch=1")
    expect(page.locator("#shown")).to_contain_text("176 of 200 cells match; showing the first 100")


def test_a_tile_that_fails_the_gate_is_red_and_counts_the_cells_that_fail(show, tmp_path):
    cells = [record(cell(input=n, batch=b), differs=5 if n == b == 1 else None) for n in (1, 2, 3) for b in (1, 2)]
    page = show(audit_of(tmp_path, *cells, gate="tokens"))
    page.select_option("#across", label="nothing")
    expect(page.locator(".tile.drift")).to_contain_text(["fails the gate1.4×, 1 of 2 cells"])


def test_the_worst_cells_lead_the_summary_and_a_tall_grid(show, tmp_path):
    failing = [drifting(cell(input=n), size) for n, size in ((100, 9), (110, 9), (120, 9), (127, 90))]
    page = show(audit_of(tmp_path, *(record(cell(input=n)) for n in range(1, 100)), *failing))
    expect(page.locator("#summary li a").first).to_contain_text("input=127")
    expect(page.locator(".tile").first).to_contain_text("127✕ drift90.0×")


def test_after_back_the_controls_and_the_table_agree(show, tmp_path):
    page = show(mixed(tmp_path))
    page.select_option("#verdict", "error")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_timeout(200)
    assert shown_cells(page) == ([2, 3] if page.input_value("#verdict") else [1, 2, 3, 4, 5, 6])


def test_closing_a_cell_leaves_no_entry_in_the_history(show, tmp_path):
    page = show(mixed(tmp_path))
    for _ in range(3):
        page.locator("#cells a").first.click()
        page.click("#next")
        page.click("#close")
        page.wait_for_function("location.hash === ''")
    page.go_back()
    assert tmp_path.as_uri() not in page.url


def test_next_follows_the_sort_and_the_filter_and_keeps_the_focus(show, tmp_path):
    page = show(mixed(tmp_path))
    page.locator("#cells th", has_text="width").click()
    page.fill("#find", "input=128")
    order = shown_cells(page)
    page.locator("#cells tbody:not([hidden]) a").first.click()
    page.focus("#next")
    for number in [*order[1:], order[-1]]:
        page.keyboard.press("Enter")
        expect(page.locator("#detail-title")).to_contain_text(f"Cell {number} ")
    assert order == [6, 2, 3]


def test_the_kv_picture_marks_its_worst_square_and_the_prompts_end_at_any_size(show, tmp_path):
    deep = request("deep", "drift", 3, layers=80, columns=8)
    deep["kv_map"]["by_position"][61][4] = 5000.0
    page = show(audit_of(tmp_path, record(None, "drift", 3, requests=[deep])), "#cell-1", width=800)
    picture = page.locator("svg:has(.worst)").first
    expect(page.locator(".readout")).to_contain_text(
        "The worst square is layer 61, position 16 to 19: about 4,700 times"
    )
    expect(picture).to_contain_text("the prompt ends")
    shades = picture.locator(".heat").evaluate_all("all => all.map(one => Number(one.getAttribute('fill-opacity')))")
    assert sorted(set(shades))[-2] < 0.5 < 0.9 < max(shades)
    assert picture.locator("text[text-anchor=end]", has_text="").count() >= 20
    picture.locator(".heat").nth(2).click()
    expect(page.locator(".readout")).to_contain_text("layer 0, position 8 to 11")
    page.set_viewport_size({"width": 375, "height": 800})
    page.wait_for_function("document.querySelector('svg:has(.worst)').clientWidth < 375")


def test_a_linked_cell_explains_its_words_and_names_both_rivals(show, tmp_path):
    detail = show(mixed(tmp_path), "#cell-1").locator("#detail")
    for words in (
        "live: what is being tested",
        "floor: what rounding alone gives",
        "Live chose ' and', and the reference ','",
    ):
        expect(detail).to_contain_text(words)


def command_on(page, which="rerun"):
    page.locator(f"h3:has(+ #{which})").get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    return shlex.split(page.inner_text(f"#{which}"))[1:]


@pytest.mark.slow(inline=True)
def test_the_command_of_a_cell_that_never_ran_runs_that_cell(show, tiny, tmp_path):
    keys = ["width=8", "input=20", "output=2", "requests=1", "prefill.attention=eager", "reference.width=4"]
    assert cli("-m", f"model={tiny()}", *keys, f"out={tmp_path / 'first'}").returncode == 0
    next(tmp_path.glob("first/records/*.json")).unlink()
    missing = load_audit(tmp_path / "first")
    assert cli(*command_on(show(missing, "#cell-1")), f"out={tmp_path / 'again'}").returncode == 0
    assert [row["id"] for row in live_rows(tmp_path / "again")] == [missing.rows[0].id]


def test_a_self_test_is_headed_as_one_and_a_cells_command_runs_that_cell_alone(show, tiny, tmp_path):
    keys = ["faults=2", "healthy=0", "kinds=[scale,head_order]", "input=24", "output=4"]
    assert cli("selftest", f"model={tiny()}", *keys, f"out={tmp_path / 'first'}").returncode == 0
    page = show(first := load_audit(tmp_path / "first"), "#cell-2")
    expect(page.locator("#summary")).to_contain_text("SELF-TEST The audit found 2 of 2 planted faults on ")
    expect(page.locator("#summary")).not_to_contain_text("Exit code")
    assert cli(*command_on(page), f"out={tmp_path / 'again'}").returncode == 0
    assert [row["id"] for row in live_rows(tmp_path / "again")] == [first.rows[1].id]
