"""What audit.html says of real runs, and whether it can be read and acted on, in a real browser."""

import re

import pytest
import torch
from playwright.sync_api import expect

import driftmatrix
from driftmatrix import load_audit
from tests import stock_engine
from tests.audit.browser import find_chromium, shown_cells
from tests.audit.builder import audit_of, cell, mixed, output, ratio, record, request
from tests.audit.test_page_use import command_on
from tests.cells import cli, load

pytestmark = [pytest.mark.slow(inline=True), pytest.mark.skipif(find_chromium() is None, reason="no chromium on PATH")]


def with_operators(out):
    def one(layer, module, **keys):
        values = cell(file=f"/data/a long folder of dumps/case{layer:02}.safetensors", **keys)
        found = record(values, "drift", layer % 6, stage="prefill_shape", cause="weight_transposed")
        return found | {"operator": f"model.language_model.layers.{layer}.{module}"}

    other = {"width": 64, "batch": 2, "precision": "fp16", "input": 1280}
    return audit_of(out, one(17, "post_attention_layernorm"), one(9, "mlp.down_proj", **other), one(1, "mlp.act_fn"))


def test_each_cells_command_reproduces_that_cell_and_its_tile_has_its_findings_figure(show, tiny, tmp_path):
    engine = ["engine=tests.stock_engine:Hookable", "engine.options.nudge=1.0", "engine.options.layer=0,1"]
    cli("-m", f"model={tiny()}", *engine, "input=24", "output=12", "requests=1", f"out={tmp_path / 'a=b c'}")
    for layer in (0, 1):
        page = show(load_audit(tmp_path / "a=b c"), f"#cell-{layer + 1}")
        figure = re.search(r"is ([\d.,]+) times what rounding gives there", page.inner_text("#detail .finding"))[1]
        expect(page.locator(".tile").nth(layer)).to_contain_text(f"drift{figure}×")
        assert cli(*command_on(page, "repro"), "reruns=1", f"out={tmp_path / str(layer)}").returncode == 0
        assert f"model.layers.{layer}.mlp.down_proj" in (tmp_path / str(layer) / "README.md").read_text()


@pytest.mark.parametrize("live", ["log", "object", "gate"])
def test_the_command_also_runs_for_a_log_a_model_object_and_a_strict_gate(show, tiny, tmp_path, live):
    out, sizes = tmp_path / "out", {"input": 24, "output": 12, "requests": 1}
    if live == "log":
        log = stock_engine.logged(tiny(), tmp_path / "log.jsonl", "bfloat16", scale=1.5)
        cli("traces", log, f"model={tiny()}", f"out={out}")
    elif live == "object":
        model = load(tiny(), torch.bfloat16)
        model.model.layers[1].self_attn.scaling *= 1.5
        driftmatrix.check(model, out=out, **sizes)
    else:
        cli("-m", f"model={tiny()}", "prefill.precision=fp32", "gate=exact", "input=24", "output=4", f"out={out}")
    page = show(load_audit(out), "#cell-1")
    expect(page.locator("#summary .command")).to_have_text(page.inner_text("#repro"))
    done = cli(*command_on(page, "repro"), "reruns=1", f"out={tmp_path / 'repro'}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_pooled_errors_say_why_they_differ_from_the_map(show, tmp_path):
    expect(show(mixed(tmp_path), "#cell-1").locator("#detail")).to_contain_text("K and V are pooled here")


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"differs": 3}, "did not decode the same tokens"),
        ({"reference": output(list(range(8)), total_seconds=[])}, "scored live's tokens in one pass"),
        ({"live": output(list(range(8)), total_seconds=[])}, "live ran elsewhere"),
    ],
)
def test_timings_that_cannot_be_compared_give_the_true_reason(show, tmp_path, keys, reason):
    page = show(audit_of(tmp_path, record(requests=[request(**keys, timings_comparable=False)])), "#cell-1")
    expect(page.get_by_text("Not comparable").locator("..")).to_contain_text(reason)


@pytest.mark.parametrize("width", [1280, 1920])
def test_no_column_is_cut_off(show, tmp_path, width):
    page = show(with_operators(tmp_path), width=width)
    assert page.locator("#results .scroll").evaluate("box => box.scrollWidth - box.clientWidth") == 0
    expect(page.locator("#cells tbody").first).to_contain_text("layers.17.post_attention_layernorm")


@pytest.mark.parametrize(
    ("typed", "cells"),
    [
        ("first difference=5", [1]),
        ("First diff = 3", [2]),
        ("operator=mlp", [2, 3]),
        ("operator=layers.1", [3]),
        ("file=case09.safetensors", [2]),
        ("cause=transposed input=128", [1, 3]),
        ("input=12", []),
        ("error=35", []),
        ("error=35.0", [1, 2, 3]),
    ],
)
def test_find_takes_a_column_as_it_is_written_and_a_part_of_a_path(show, tmp_path, typed, cells):
    page = show(with_operators(tmp_path))
    page.fill("#find", typed)
    assert shown_cells(page) == cells


def test_large_figures_sort_by_size(show, tmp_path):
    cells = [
        record(cell(input=n), "drift", requests=[request(ratios=[ratio("slot", size)])])
        for n, size in enumerate((4e9, 92730, 84.6, 3e5), 1)
    ]
    page = show(audit_of(tmp_path, *cells))
    page.get_by_role("button", name="error", exact=True).click()
    assert shown_cells(page) == [3, 2, 4, 1]


def test_a_stage_is_explained_wherever_it_is_named(show, tmp_path):
    page = show(audit_of(tmp_path, record(None, "drift", stage="producer")), "#cell-1")
    for part in ("#summary", ".legend", "#detail"):
        expect(page.locator(part)).to_contain_text("in the prefill (stage producer)")


def test_the_arrow_keys_read_squares_points_and_tokens(show, tmp_path):
    page = show(mixed(tmp_path), "#cell-1")
    for picture, keys, value in (
        ("svg:has(.worst)", ["Right", "Right", "Right", "Down"], "layer 1, position 8 to 11: about 24 times"),
        ("svg:has(.dot)", ["Right", "Right"], "index 1: live 0.04"),
        (".output", ["Right", "Right", "Right", "Right"], "index 3, id 103"),
    ):
        page.locator(picture).first.focus()
        for key in keys:
            page.keyboard.press(f"Arrow{key}")
        expect(page.get_by_role("status").filter(has_text=value)).to_be_visible()


@pytest.mark.parametrize("how", ["back", "reload"])
def test_the_sort_the_axes_and_the_filters_come_back(show, tmp_path, how):
    page = show(mixed(tmp_path))
    page.select_option("#down", label="input")
    page.select_option("#across", label="nothing")
    page.locator(".tile").first.click()
    page.fill("#find", "padding=right")
    for _ in range(2):
        page.locator("#cells th", has_text="width").click()
    before = shown_cells(page), page.inner_text("#grid")
    assert before[0] == [4, 1, 5]
    if how == "back":
        page.goto("about:blank")
    page.go_back() if how == "back" else page.reload()
    assert (shown_cells(page), page.inner_text("#grid")) == before


def test_a_cell_opens_and_closes_in_a_notebooks_frame(show, tmp_path):
    audit = mixed(tmp_path)
    page = show(audit)
    page.set_content(audit._repr_html_())
    frame = page.frame_locator("iframe")
    for number in (1, 4):
        frame.locator("#cells").get_by_role("link", name=str(number)).click()
        expect(frame.locator("#detail-title")).to_contain_text(f"Cell {number}")
        frame.locator("#close").click()
        expect(frame.locator("#detail")).to_be_hidden()
