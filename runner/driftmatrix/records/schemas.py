"""The JSON Schemas of records and plans, in every version that was released."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal

from jsonschema import Draft202012Validator, ValidationError, validators

Kind = Literal["record", "plan"]
RECORD_VERSION: Literal[3] = 3
PLAN_VERSION: Literal[2] = 2
VERSIONS: dict[Kind, int] = {"record": RECORD_VERSION, "plan": PLAN_VERSION}

_PLAIN_ITEMS: list[tuple[object, set[type]]] = [
    ({"anyOf": [{"type": "number"}, {"type": "null"}]}, {float, int, type(None)}),
    ({"type": "integer"}, {int}),
    ({"type": "string"}, {str}),
]
"""The schemas of the items of a record's long lists, each with the Python types that always fit it."""


def check(kind: Kind, data: object, version: int | None = None) -> None:
    """Raises ValueError, naming the field, unless `data` fits the schema."""
    for error in _validator(kind, version or VERSIONS[kind]).iter_errors(data):
        where = ".".join(map(str, error.absolute_path)) or "the top level"
        raise ValueError(f"it does not fit the {kind} schema at {where}: {error.message[-200:]}")


def check_stored(kind: Kind, data: object) -> None:
    """As `check`, against the schema of the version that `data` states."""
    version = data.get("schema_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        version = VERSIONS[kind]  # whose schema says what is wrong
    if version > (latest := VERSIONS[kind]):
        raise ValueError(f"its format version is {version} and this driftmatrix reads {latest}; upgrade driftmatrix")
    check(kind, data, version)


@cache
def _validator(kind: Kind, version: int) -> Any:
    schema = json.loads(Path(__file__).with_name(f"{kind}.v{version}.json").read_bytes())
    return validators.extend(Draft202012Validator, {"items": _items})(schema)


def _items(validator: Any, items: object, instance: object, schema: Any) -> Iterator[ValidationError]:
    """The keyword `items`, which passes a list of plain values at once.

    A record holds thousands of numbers, and to visit each would take most of the time of a merge.
    """
    types = set(map(type, instance)) if isinstance(instance, list) else set()
    if not any(items == plain and types <= fitting for plain, fitting in _PLAIN_ITEMS):
        yield from Draft202012Validator.VALIDATORS["items"](validator, items, instance, schema)
