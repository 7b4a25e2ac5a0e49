"""Writes the JSON Schemas of records and plans from their types: `python -m tools.write_schemas`.

A released schema is frozen. A change to the types needs a new version, and a migration from the old one.
"""

import json
from pathlib import Path

from pydantic import TypeAdapter

from driftmatrix.records import schemas, types


def closed(node):
    """`node` without titles, and with unknown fields refused."""
    if isinstance(node, list):
        return [closed(item) for item in node]
    if not isinstance(node, dict):
        return node
    result = {key: closed(value) for key, value in node.items() if key != "title"}
    return {**result, "additionalProperties": False} if "properties" in node else result


def generated():
    folder = Path(schemas.__file__).parent
    for kind, shape in (("record", types.Record), ("plan", types.PlanFile)):
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **TypeAdapter(shape).json_schema()}
        yield folder / f"{kind}.v{schemas.VERSIONS[kind]}.json", closed(schema)


if __name__ == "__main__":
    for path, schema in generated():
        path.write_text(json.dumps(schema, indent=1) + "\n")
