import json

import pytest

from driftmatrix import jsonstream
from driftmatrix.jsonstream import BadValue, json_values

ENTRY = {"ids": list(range(20)), "text": "a ] and a \n"}


@pytest.mark.parametrize("split", [lambda text: [text], lambda text: text.splitlines(keepends=True)])
def test_each_value_comes_with_the_line_on_which_it_starts(split):
    spread = json.dumps(ENTRY, indent=1)  # 25 lines
    text = f'\n{spread}\n\n"a" "b"\n{spread}{spread}\n7'
    found = [(one.line, one.value) for one in json_values(split(text))]
    assert found == [(2, ENTRY), (28, "a"), (28, "b"), (29, ENTRY), (53, ENTRY), (78, 7)]


def test_a_list_is_read_only_as_far_as_its_items_are_taken():
    lines = iter(json.dumps([ENTRY] * 100, indent=1).splitlines(keepends=True))
    assert next(json_values(lines, skip="[]")).value == ENTRY
    assert len(list(lines)) > 97 * 25


@pytest.mark.parametrize("broken", ['{"ids": [1', '{"ids": [1,', '{"text": "a', '{"ids":', "oops"])
def test_a_line_that_was_cut_short_is_named_though_good_lines_follow(broken):
    with pytest.raises(BadValue) as caught:
        list(json_values(["{}\n", broken + "\n", "{}\n", "{}\n"]))
    assert caught.value.line == 2


def test_the_search_for_the_end_of_a_value_is_bounded(monkeypatch):
    monkeypatch.setattr(jsonstream, "LONGEST_SPREAD", 1000)
    lines = iter(["[\n", *["1,\n"] * 1000])
    with pytest.raises(BadValue, match="passed 1,000 characters"):
        list(json_values(lines))
    assert len(list(lines)) > 600
