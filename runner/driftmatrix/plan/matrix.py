"""The matrix file: read, brought to one spelling, and checked against its JSON Schema."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator

from driftmatrix.errors import InputError, suggest
from driftmatrix.paths import bundled, local, without_home
from driftmatrix.plan.cell import CELL_KEYS
from driftmatrix.plan.keys import GROUPS, KEYS, RUN_KEYS, known_key, read_choice, spec_of
from driftmatrix.plan.names import PROMPT_SETS
from driftmatrix.plan.plain_yaml import Node, read_yaml
from driftmatrix.plan.route_options import OPTION_PREFIX

Point = dict[str, Any]
Axes = dict[str, list[Any]]

_SECTIONS = {
    "set": "a mapping of keys to single values",
    "axes": "a mapping of keys to lists of at least one value",
    "zip": "a list of mappings, each of keys to lists of at least one value",
    "exclude": "a list of mappings, each with at least one key and value",
    "include": "a list of mappings of keys to single values",
    "probes": "a list of probes, or auto",
}


@dataclass(frozen=True)
class Matrix:
    name: str = "multirun"
    set: Point = field(default_factory=dict)
    axes: Axes = field(default_factory=dict)
    zip: list[Axes] = field(default_factory=list)
    exclude: list[Axes] = field(default_factory=list)
    include: list[Point] = field(default_factory=list)


def bundled_matrices() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("matrices").glob("*.yaml"))}


def matrix_schema() -> dict[str, Any]:
    """Checked on every matrix, and offered to editors for completion."""
    single = {key: spec.kind.schema for key, spec in KEYS.items() if spec.in_matrices}
    for group in GROUPS.keys() & single.keys():  # a group's value may name a config file of the user's
        single[group] = {"anyOf": [single[group], {"type": "string"}]}
    point = {key: schema for key, schema in single.items() if key in CELL_KEYS}
    listed = {key: {"anyOf": [{"type": "array", "minItems": 1, "items": one}, one]} for key, one in point.items()}

    def mapping(properties: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "additionalProperties": False}

    def keyed(properties: dict[str, Any]) -> dict[str, Any]:
        return mapping(properties) | {"patternProperties": {f"^{re.escape(OPTION_PREFIX)}": {}}}

    rules = {"type": "array", "items": {"$ref": "#/$defs/axes", "minProperties": 1}}
    sections = {
        "set": keyed(single),
        "axes": {"$ref": "#/$defs/axes"},
        "zip": rules,
        "exclude": rules,
        "include": {"type": "array", "items": keyed(point)},
        "probes": single["probes"],
    }
    described = {name: {"description": _SECTIONS[name], **schema} for name, schema in sections.items()}
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "driftmatrix matrix"}
    return {**header, **mapping(described), "$defs": {"axes": keyed(listed)}}


def read_matrix(name: str) -> Matrix:
    """`name` is a path, or a bundled matrix."""
    path, known = local(name), bundled_matrices()
    if not path.is_file():
        if name.lower() not in known:
            raise InputError(f"matrix {name}: no such file or bundled matrix. {suggest(Path(name).stem, known)}")
        path = known[name.lower()]
    root = read_yaml(path)
    if not isinstance(root.value, dict) or not root.value:
        raise InputError(f"{path}: a matrix is a mapping with any of {', '.join(_SECTIONS)}. Add one, such as axes.")
    reader = _Reader(path)
    data = {key: reader.section(key, node) for key, node in root.value.items() if node.value is not None}
    as_json = json.loads(json.dumps(data))  # the validator takes no tuple for a list
    for error in Draft202012Validator(matrix_schema()).iter_errors(as_json):
        section = str(error.absolute_path[0])
        raise InputError(f"{path}, line {root.value[section].line}: {section} must be {_SECTIONS[section]}.")
    if "probes" in data:
        if "probes" in data.setdefault("set", {}):
            raise InputError(f"{path}: probes is given both in set and on its own. Keep one.")
        data["set"]["probes"] = data.pop("probes")
    matrix = Matrix(path.stem, **data)
    _check_axes(path, matrix)
    return matrix


def _check_axes(path: Path, matrix: Matrix) -> None:
    seen: dict[str, str] = {}
    for section, keys in [("set", matrix.set), ("axes", matrix.axes), *(("zip", group) for group in matrix.zip)]:
        for key in keys:
            if key in seen:
                raise InputError(f"{path}: {key} is given in both {seen[key]} and {section}. Keep one.")
            seen[key] = section
    for group in matrix.zip:
        if len({len(values) for values in group.values()}) > 1:
            lengths = ", ".join(f"{key} has {len(values)}" for key, values in group.items())
            raise InputError(f"{path}: the lists of a zip must be equally long, but {lengths}. Even them out.")


@dataclass(frozen=True)
class _Reader:
    """Reads keys and values, naming the line of a bad one. A section of the wrong form is left to the schema."""

    path: Path

    @contextmanager
    def at(self, node: Node) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}, line {node.line}: {error}") from None

    def section(self, name: str, node: Node) -> Any:
        with self.at(node):
            if name in KEYS and name != "probes":
                raise InputError(f"{name} is a key, not a section. Move it under set or axes.")
            if name not in _SECTIONS:
                raise InputError(f"unknown section {name}. {suggest(name, _SECTIONS)}")
            if name == "probes":
                return read_choice(name, node.plain())
        if name in ("set", "axes"):
            return self.mapping(name, node)
        return [self.mapping(name, item) for item in (node.value if isinstance(node.value, list) else [node])]

    def mapping(self, section: str, node: Node) -> Any:
        if not isinstance(node.value, dict):
            return node.plain()
        result = {}
        for name, child in _dotted(node.value):
            with self.at(child):
                key = known_key(name)
                if key in result:
                    raise InputError(f"{key} is given twice. Keep one.")
                if not spec_of(key).in_matrices:
                    raise InputError(f"{key} is never taken from a matrix. Give it in the shell or a Hydra config.")
                if key in RUN_KEYS and section != "set":
                    raise InputError(f"{key} holds for the whole run. Move it from {section} to set.")
                read = self.single if section in ("set", "include") else self.axis
                result[key] = read(key, child.plain())
        return result

    def axis(self, key: str, value: Any) -> list[Any]:
        if value == []:
            raise InputError(f"{key}=[]: the axis is empty. Give it a value, or remove it.")
        return [self.single(key, item) for item in (value if isinstance(value, list) else [value])]

    def single(self, key: str, value: Any) -> Any:
        if isinstance(value, list) and not spec_of(key).kind.is_list and not key.startswith(OPTION_PREFIX):
            if len(value) != 1:
                raise InputError(
                    f"{key}: one value is needed here, not {len(value)}. To try several, list them under axes."
                )
            value = value[0]
        value = read_choice(key, value)
        if key == "model" or (key == "prompts" and value.lower() not in PROMPT_SETS):
            beside = self.path.parent / local(value)
            if beside.exists():  # a matrix and its files move together
                return value if local(value).is_absolute() else without_home(str(beside))
        return value


def _dotted(mapping: dict[str, Node]) -> Iterator[tuple[str, Node]]:
    """`prefill: {device: cuda}` means `prefill.device: cuda`."""
    for name, node in mapping.items():
        if isinstance(node.value, dict) and node.value:
            yield from ((f"{name}.{inner}", child) for inner, child in _dotted(node.value))
        else:
            yield name, node
