"""Files as the first release wrote them. They are never regenerated: every later release must open them whole."""

import json
from pathlib import Path

import jsonschema
import pytest

from driftmatrix import load_audit
from driftmatrix.audit import formats
from driftmatrix.audit.formats import render
from driftmatrix.kv.file import read_kv_file
from driftmatrix.kv.shape import Shape
from driftmatrix.plan.cell import Cell, digest
from driftmatrix.plan.matrix import read_matrix
from driftmatrix.records import schemas, store

FOLDER = Path(__file__).with_name("version_1")
RECORD = json.loads(next(FOLDER.glob("records/*.json")).read_bytes())


def holds(new, old):
    """Whether all that `old` has is in `new`, unchanged."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items() if key != "schema_version")
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_a_record_is_upgraded_whole_to_one_that_could_be_written_today():
    record = load_audit(FOLDER).rows[0].record
    assert (record["schema_version"], holds(record, RECORD)) == (schemas.RECORD_VERSION, True)
    schemas.check("record", record)
    schemas.check("plan", store.read_plan(FOLDER))


def test_the_audit_only_gains_fields_and_the_old_one_still_fits_the_schema():
    then, now = json.loads((FOLDER / "audit.json").read_bytes()), json.loads(render(load_audit(FOLDER), "json"))
    assert (holds(now["rows"], then["rows"]), len(then["rows"]), now["schema_version"]) == (True, 4, 1)
    jsonschema.validate(then, json.loads(Path(formats.__file__).with_name("audit.v1.json").read_bytes()))


def test_the_csv_keeps_its_columns_in_place():
    results = (
        "probe,verdict,first_difference,tokens_equal,stage,other_stages,cause,evidence,weak,"
        "logits_ratio,position_ratio,choice_ratio,layer_ratio,slot_ratio,finding,conflict,id"
    )
    assert render(load_audit(FOLDER), "csv").startswith(",".join([*RECORD["cell"], results]))


def test_a_cell_keeps_its_id_unless_a_later_key_is_set():
    cell = Cell.of(RECORD["cell"])
    assert (cell.values(), digest(cell.values())) == (RECORD["cell"], RECORD["id"])
    assert digest(cell.but(**{"reference.attention": "eager"}).values()) != RECORD["id"]


@pytest.mark.parametrize(
    ("route", "cell_id"),
    [
        ({}, "4934822563df44e1"),
        ({"server": "vllm", "server.url": "http://127.0.0.1:8000"}, "3d89c63f31229a29"),
        ({"file": "dump.safetensors"}, "268f661a1cd17a04"),
    ],
)
def test_every_kind_of_cell_has_the_id_that_the_first_release_gave_it(route, cell_id):
    assert digest(Cell("tiny").but(**route).values()) == cell_id


def test_a_pass_beside_a_rerun_that_drifted_is_read_as_drift(tmp_path):
    probes = [{**probe, "verdict": "drift"} if probe["probe"] == "solo" else probe for probe in RECORD["probes"]]
    (tmp_path / "records").mkdir()
    (tmp_path / "records" / "cell.json").write_text(json.dumps({**RECORD, "probes": probes}))
    audit = load_audit(tmp_path)
    assert (audit.exit_code, audit.rows[0].finding.endswith(RECORD["finding"])) == (1, True)


def test_a_record_of_version_1_is_held_to_the_schema_of_version_1(tmp_path):
    (tmp_path / "cell.json").write_text(json.dumps({**RECORD, "operator": None}))
    assert "operator" in store.read_record(tmp_path / "cell.json").reason


def test_a_kv_file_and_a_matrix_open():
    dump = read_kv_file(FOLDER / "kv.safetensors", Shape(3, 3, 16, 260, 16), "tiny")
    assert (list(dump.ids), dump.kv[2][1].shape) == (RECORD["requests"][0]["prompt_ids"], (3, 8, 16))
    assert read_matrix(str(FOLDER / "matrix.yaml")).zip == [{"padding": ["left"], "context": [32]}]
