import re

from driftmatrix.statement import state
from driftmatrix.wording import _template, listed, phrases, words
from tests.cells import ROOT

SOURCE = "".join(path.read_text() for path in (ROOT / "runner").rglob("*.py"))


def test_every_statement_has_a_phrase_and_every_phrase_is_stated():
    stated = set(re.findall(r'\bstate\(\s*"([\w.]+)"', SOURCE))
    assert stated - phrases().keys() == set()
    assert [kind for kind in phrases() if f'"{kind}"' not in SOURCE] == []
    assert all(_template(kind, brief=False) for kind in phrases())


def test_numbers_are_listed_as_runs():
    assert (listed([7, 0, 1, 2], "layer"), listed([0, 1], "head", 2)) == ("layers 0-2, 7", "every head")


def test_an_error_far_under_the_floor_is_not_said_to_be_of_its_size():
    assert "1.2 times the reference's own rounding error" in words(state("within", ratio=1.2))
    assert "far smaller than rounding" in words(state("within", ratio=0.0001))
