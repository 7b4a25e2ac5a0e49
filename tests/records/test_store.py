import json

import pytest

from driftmatrix.records import store
from driftmatrix.verdict import exit_code
from tests.cells import audit
from tools.write_schemas import generated


def test_the_schemas_on_disk_are_those_of_the_types():
    for path, schema in generated():
        assert json.loads(path.read_text()) == schema


def test_a_real_record_fits_the_schema_and_reads_back_whole(tiny, tmp_path):
    record = audit(tiny(), concurrency=2, probes=("forced_prefix", "prefix_cache"))
    store.write_record(tmp_path, record)
    assert store.read_record(store.record_path(tmp_path, "cell")) == record
    assert {"torch", "transformers"} <= record["provenance"]["packages"].keys()


def test_an_unknown_field_is_refused_on_writing_and_on_reading(tiny, tmp_path):
    record = audit(tiny())
    record["requests"][0]["live"]["extra"] = 1
    with pytest.raises(ValueError, match=r"requests\.0\.live"):
        store.write_record(tmp_path, record)
    (tmp_path / "r.json").write_text(json.dumps(record))
    assert "extra" in store.read_record(tmp_path / "r.json").reason


@pytest.mark.parametrize(("field", "item"), [("step_error", "1"), ("step_error", True), ("prompt_ids", 1.5)])
def test_one_item_of_the_wrong_type_in_a_long_list_is_refused(tiny, tmp_path, field, item):
    record = audit(tiny())
    record["requests"][0][field][3] = item
    with pytest.raises(ValueError, match=rf"requests\.0\.{field}\.3"):
        store.write_record(tmp_path, record)


@pytest.mark.parametrize(
    ("gate", "rows", "code"),
    [
        ("noise", [("noise", True), ("exact", False)], 0),
        ("tokens", [("noise", True)], 1),
        ("tokens", [("noise", False)], 0),
        ("exact", [("noise", False)], 1),
        ("noise", [("error", False), ("drift", False)], 1),
        ("noise", [("inconclusive", False), ("exact", False)], 3),
        ("exact", [("error", False)], 3),
        ("noise", [], 3),
    ],
)
def test_the_exit_code_follows_the_gate(gate, rows, code):
    assert exit_code(gate, rows) == code
