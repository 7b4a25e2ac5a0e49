"""Files that were written with version 3 of the record. Never regenerate them."""

import json
from pathlib import Path

import jsonschema

from driftmatrix import load_audit
from driftmatrix.audit import formats
from driftmatrix.plan.cell import Cell, digest
from tests.records.test_version_1 import holds

FOLDER = Path(__file__).with_name("version_3")
RECORDS = {path.stem: json.loads(path.read_bytes()) for path in FOLDER.glob("records/*.json")}


def test_the_records_open_whole_and_the_cells_keep_their_ids():
    opened = {row.id: row.record for row in load_audit(FOLDER).rows}
    assert opened.keys() == RECORDS.keys() and len(RECORDS) == 2
    for name, record in RECORDS.items():
        assert holds(opened[name], record)
        assert digest(Cell.of(record["cell"]).values()) == name


def test_the_audit_only_gains_fields():
    then = json.loads((FOLDER / "audit.json").read_bytes())
    assert holds(json.loads(formats.render(load_audit(FOLDER), "json"))["rows"], then["rows"])
    jsonschema.validate(then, json.loads(Path(formats.__file__).with_name("audit.v1.json").read_bytes()))
