"""Files as the first release wrote them. They are never regenerated: every later release must open them whole."""

import json
from pathlib import Path

from driftmatrix import load_audit
from driftmatrix.audit.formats import render
from driftmatrix.checkpoint.shape import Shape
from driftmatrix.kv.file import read_kv_file
from driftmatrix.plan.matrix import read_matrix

FOLDER = Path(__file__).with_name("version_1")
RECORD = json.loads(next(FOLDER.glob("records/*.json")).read_bytes())


def test_a_run_opens_whole_and_gives_the_rows_that_it_gave():
    audit = load_audit(FOLDER)
    assert audit.rows[0].record == RECORD
    then, now = (json.loads(text)["rows"] for text in ((FOLDER / "audit.json").read_bytes(), render(audit, "json")))
    keys = ("cell", "probe", "verdict", "first_difference", "stage", "cause")
    assert [[row[key] for key in keys] for row in now] == [[row[key] for key in keys] for row in then]
    assert len(then) == 4


def test_a_kv_file_and_a_matrix_open():
    dump = read_kv_file(FOLDER / "kv.safetensors", Shape(3, 3, 16, 260, 16), "tiny")
    assert (list(dump.ids), dump.kv[2][1].shape) == (RECORD["requests"][0]["prompt_ids"], (3, 8, 16))
    assert read_matrix(str(FOLDER / "matrix.yaml")).zip == [{"padding": ["left"], "context": [32]}]
