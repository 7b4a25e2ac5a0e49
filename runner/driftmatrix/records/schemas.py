"""The JSON Schemas of records and plans."""

import json
from functools import cache
from pathlib import Path
from typing import Literal

import jsonschema_rs

VERSION: Literal[1] = 1
Kind = Literal["record", "plan"]


@cache
def _validator(kind: Kind) -> jsonschema_rs.Draft202012Validator:
    schema = Path(__file__).with_name(f"{kind}.v{VERSION}.json")
    return jsonschema_rs.Draft202012Validator(json.loads(schema.read_text(encoding="utf-8")))


def check(kind: Kind, data: object) -> None:
    """Raises ValueError, naming the field, unless `data` fits the schema."""
    version = data.get("schema_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"its format version is {version} and this driftmatrix reads {VERSION}; upgrade driftmatrix")
    for error in _validator(kind).iter_errors(data):
        where = ".".join(map(str, error.instance_path)) or "the top level"
        raise ValueError(f"it does not fit the {kind} schema at {where}: {error.message[-200:]}")
