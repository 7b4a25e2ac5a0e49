import json

import pytest

from driftmatrix.audit.baseline import CHANGE_FORMATS, compare, render_changes
from driftmatrix.errors import InputError
from tests.audit.builder import audit_of, cell, hostile, provenance, record


@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        (("noise", None), ("drift", None), ["worse"]),
        (("drift", 3), ("noise", 3), ["better"]),
        (("exact", None), ("noise", None), ["worse"]),
        (("noise", None), ("noise", 7), ["worse"]),
        (("noise", 6), ("noise", 0), ["worse"]),
        (("noise", 0), ("noise", 6), ["better"]),
        (("noise", None), ("error", None), ["worse"]),
        (("error", None), ("drift", None), ["worse"]),
        (("drift", None), ("error", None), ["changed"]),
        (("drift", None), ("inconclusive", None), ["changed"]),
        (("noise", 3), ("noise", 3), []),
    ],
)
def test_a_cell_is_better_only_on_evidence(tmp_path, old, new, kinds):
    before, after = audit_of(tmp_path / "old", record(None, *old)), audit_of(tmp_path / "new", record(None, *new))
    assert [change.kind for change in compare(after, before).cells] == kinds


@pytest.fixture
def changes(tmp_path):
    upgraded = {"provenance": provenance(packages={"torch": "2.14.1"}), "fingerprint": "f1"}
    old = audit_of(tmp_path / "old", record(cell(width=1)), record(cell(width=2)), record(cell(width=3)))
    new = [
        record(cell(width=width), verdict, **upgraded) for width, verdict in ((2, "noise"), (3, "drift"), (4, "noise"))
    ]
    return compare(audit_of(tmp_path / "new", *new), old)


def test_cells_on_one_side_and_changed_provenance_are_listed(changes):
    data = json.loads(render_changes(changes, "json"))
    listed = [(one["change"], one["cell"]["width"]) for one in data["changes"]]
    assert listed == [("worse", 3), ("only in new", 4), ("only in baseline", 1)]
    assert (data["unchanged"], data["provenance"]) == (1, {"torch": {"old": ["2.13.0"], "new": ["2.14.1"]}})
    assert "weights, prompts or files are not the same in 2 cells" in data["summary"]


@pytest.mark.parametrize("format", ["table", "md"])
def test_a_reader_sees_the_cell_and_both_versions(changes, format):
    text = render_changes(changes, format)
    assert all(words in text for words in ("1 worse", "width=3", "drift", "2.13.0", "2.14.1"))


@pytest.mark.parametrize("format", CHANGE_FORMATS)
def test_text_stays_text(tmp_path, format):
    text = render_changes(compare(hostile(tmp_path / "new"), audit_of(tmp_path / "old", record())), format)
    assert "no cell in common" in text
    assert not set(text) & set("\x1b\x9b\u202e")


def test_a_format_without_changes_is_bad_input(changes):
    with pytest.raises(InputError, match="table, md, json"):
        render_changes(changes, "junit")


@pytest.mark.parametrize(
    ("route", "key", "was", "now"),
    [
        ({"server": "vllm"}, "server.url", "http://127.0.0.1:1", "http://127.0.0.1:2"),
        ({"prefill": "command"}, "prefill.command", ["old/prefill"], ["new/prefill"]),
        ({}, "engine", "old.py:Engine", "new.py:Engine"),
        ({"engine": "my.py:Engine"}, "engine.options.library", "old.so", "new.so"),
        ({"recorded": True}, "file", "old/log.jsonl", "new/log.jsonl"),
    ],
)
def test_two_builds_are_compared_and_what_differed_is_said(tmp_path, route, key, was, now):
    def run(name, value, verdicts):
        cells = ({**cell(output=output), **route, key: value} for output in (8, 16))
        return audit_of(tmp_path / name, *map(record, cells, verdicts))

    changes = compare(run("new", now, ["noise", "noise"]), run("old", was, ["drift", "noise"]))
    assert ([(one.kind, one.new.cell["output"]) for one in changes.cells], changes.unchanged) == ([("better", 8)], 1)
    assert f"Matched although {key} differs" in render_changes(changes, "table")
    assert list(json.loads(render_changes(changes, "json"))["differing_keys"]) == [key]


def test_a_cell_with_two_equally_good_partners_gets_neither(tmp_path):
    def run(name, *engines):
        return audit_of(tmp_path / name, *(record({**cell(), "engine": engine}) for engine in engines))

    assert "no cell in common" in compare(run("new", "c.py:E"), run("old", "a.py:E", "b.py:E")).summary


def test_a_kernel_axis_is_kept_apart_when_the_engine_moves(tmp_path):
    def run(name, *verdicts):
        cells = ({**cell(), "engine": f"{name}.py:E", "engine.options.kernel": kernel} for kernel in "ab")
        return audit_of(tmp_path / name, *map(record, cells, verdicts))

    (change,) = compare(run("new", "noise", "noise"), run("old", "noise", "drift")).cells
    assert (change.kind, change.label) == ("better", "engine.options.kernel=b")


def test_each_cell_has_its_error_before_and_after_and_where_the_two_outputs_part(tmp_path):
    old = audit_of(tmp_path / "old", record(cell(width=1), "drift", 3), record(cell(width=2)))
    changes = compare(audit_of(tmp_path / "new", record(cell(width=1)), record(cell(width=2))), old)
    lines = [line.split() for line in render_changes(changes, "table").splitlines()]
    assert ["width=1", "35.0", "1.4", "token", "3"] in lines and ["width=2", "1.4", "1.4", "never"] in lines
    first = json.loads(render_changes(changes, "json"))["cells"][0]
    assert (first["error_before"], first["error_after"], first["outputs_part_at"]) == (35, 1.4, 3)
