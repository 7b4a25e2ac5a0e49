from itertools import product

import pytest

from driftmatrix.audit.axes import axes_of
from driftmatrix.audit.coverage import not_covered
from driftmatrix.audit.packed import Packed
from driftmatrix.audit.row import rows_of
from driftmatrix.audit.rules import separating
from tests.audit.builder import audit_of, cell, record, request

BOUNDARIES = (1, 7, 15, 16, 17, 31, 32, 33, 127, 128, 129, 255, 256, 257)


def rules(axes, fails):
    cells = [cell(**dict(zip(axes, values, strict=True))) for values in product(*axes.values())]
    rows = [rows_of(Packed(record(one)))[0] for one in cells]
    return separating([row for row in rows if fails(row.cell)], [row for row in rows if not fails(row.cell)])


@pytest.mark.parametrize(
    ("fails", "rule"),
    [
        (lambda n: n % 128 == 0, "input is a multiple of 128 (width)"),
        (lambda n: n % 16 == 0, "input is a multiple of 16 (block_size)"),
        (lambda n: n % 32 == 0, "input is a multiple of 32"),
        (lambda n: n % 128 == 1, "input is 1, or one over a multiple of 128 (width)"),
        (lambda n: n in (129, 257), "input is one over a multiple of 128 (width)"),
        (lambda n: n % 16 == 15, "input is one under a multiple of 16 (block_size)"),
        (lambda n: n % 16 != 0, "input is not a multiple of 16 (block_size)"),
        (lambda n: n > 128, "input is longer than 128 (width)"),
        (lambda n: n < 16, "input is shorter than 16 (block_size)"),
        (lambda n: n >= 32, "input is at least 32"),
    ],
)
def test_a_length_rule_is_found(fails, rule):
    assert rules({"input": BOUNDARIES}, lambda one: fails(one["input"]))[0] == rule


def test_a_length_rule_follows_a_width_that_varies():
    axes = {"width": (48, 64), "input": (48, 64, 96, 100)}
    assert rules(axes, lambda one: one["input"] % one["width"] == 0) == ["input is a multiple of width"]


def test_an_axis_is_named_and_not_the_keys_that_follow_it():
    axes = {"precision": ("bf16", "fp16"), "input": (64, 128)}
    assert rules(axes, lambda one: one["precision"] == "fp16") == ["precision=fp16"]


def test_two_conditions_together_are_found():
    axes = {"padding": ("left", "right"), "batch": (1, 2, 4), "output": (8, 16)}
    found = rules(axes, lambda one: one["padding"] == "left" and one["batch"] > 1)
    assert found == ["padding=left and batch is at least 2"]


@pytest.mark.parametrize("failing", [{128}, {128, 256, 7}, {16, 128, 256}, set(BOUNDARIES)])
def test_no_rule_is_stated_for_a_lone_failure_or_with_an_exception(failing):
    assert rules({"input": BOUNDARIES}, lambda one: one["input"] in failing) == []


def test_one_failing_length_is_not_called_a_multiple():
    assert rules({"input": (127, 128, 129), "output": (8, 16)}, lambda one: one["input"] == 128) == ["input=128"]


def test_the_summary_states_the_rule_and_a_rival_that_fits_as_well(tmp_path):
    records = [record(cell(input=n), "noise" if n % 128 else "drift") for n in (127, 128, 129, 255, 256)]
    summary = audit_of(tmp_path, *records, missing=[record(cell(input=384))]).summary
    assert summary.startswith("FAILED")
    assert "fails only where input is a multiple of 128" in summary
    assert "another rule as well: input is a multiple of 16" in summary


def test_errors_that_follow_an_axis_are_said_to(tmp_path):
    cells = [cell(prefill=name, input=n) for name in ("graph", "openvino") for n in (8, 9)]
    records = [record(one, "error" if one["prefill"] == "openvino" else "noise") for one in cells]
    summary = audit_of(tmp_path, *records).summary
    assert summary.startswith("NOT CHECKED")
    assert "Errors come only where prefill=openvino." in summary


def test_a_pass_keeps_its_caveats(tmp_path):
    unsteady = request(repeats={"count": 3, "bit_equal": False, "tokens_equal": True})
    summary = audit_of(
        tmp_path,
        record(cell(input=1), differs=6),
        record(cell(input=2), weak=True, evidence=["text"]),
        record(cell(input=3), requests=[unsteady]),
    ).summary
    assert summary.startswith("PASSED")
    assert all(words in summary for words in ("from token 6", "weak in 1 cell", "not bit-equal in 1 cell"))
    assert "every request" not in summary


def test_sampled_tokens_that_differ_are_not_put_down_to_rounding(tmp_path):
    sampled = record(differs=0)
    sampled["requests"][0]["sampler"] = {"temperature": 0.8}
    summary = audit_of(tmp_path, sampled).summary
    assert summary.startswith("PASSED")
    assert not any(words in summary for words in ("only by rounding", "every request"))


def test_the_headline_says_what_was_compared_with_what_on_which_model(tmp_path):
    served = [
        record(cell(server="vllm", input=n), "drift" if n == 1 else "noise", cause="mask", stage="unexplained")
        for n in (1, 2)
    ]
    headline, _, place, *_ = audit_of(tmp_path, *served).summary.splitlines()
    assert headline == (
        "FAILED: in 1 of 2 cells, the vllm server is further than rounding explains from unmodified transformers "
        "on smollm2."
    )
    assert place == "The cause is mask."


def test_a_self_test_counts_the_prompts_that_its_runs_took_turns_with(tmp_path):
    runs = [record(cell(planted=f"fault {n}"), requests=[request(name)]) for n, name in enumerate("aba")]
    assert "Prompts other than the 2 that ran." in not_covered(audit_of(tmp_path, *runs).rows)


@pytest.mark.parametrize(("value", "label"), [("none", "planted=none width=8"), ("a b", "planted=a b, width=8")])
def test_a_cells_label_has_commas_only_where_a_value_has_a_space(tmp_path, value, label):
    rows = audit_of(tmp_path, record(cell(width=8, planted=value)), record(cell(width=9, planted="other"))).rows
    assert label in map(axes_of(rows).label, rows)


def with_options(fails, **options):
    values = cell(engine="engine.py:Engine", **{f"engine__options__{name}": value for name, value in options.items()})
    return record(values, "drift" if fails else "noise")


def test_the_option_that_separates_a_lone_failure_is_named(tmp_path):
    rows = [with_options(norm, fast_norm=norm, tile=tile) for norm, tile in ((True, 8), (False, 8), (False, 16))]
    assert "Only the failing cell has fast_norm=true." in audit_of(tmp_path / "one", *rows).summary
    rows.append(with_options(False, fast_norm=True, tile=16))
    assert "Only the failing cell has fast_norm=true and tile=8." in audit_of(tmp_path / "two", *rows).summary


def test_an_option_is_not_blamed_where_the_failing_cell_also_had_other_requests(tmp_path):
    audit = audit_of(tmp_path, record(cell(width=8, input=64), "drift"), record(cell(width=16, input=32)))
    assert "Only the failing" not in audit.summary
