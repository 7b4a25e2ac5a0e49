"""Reads YAML as plain data: mappings, lists and text, each with its line.

Scalars stay text until their key says what they are, so `010`, `no` and `1.10` mean what they look like.
"""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from driftmatrix.errors import InputError
from driftmatrix.plan.kinds import Unquoted, grouped_digits
from driftmatrix.textfile import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 8
MAX_VALUES = 200_000  # counted with aliases expanded


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    line: int

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value


def read_yaml(path: Path, keep_case: bool = False) -> Node:
    text = read_text(path, MAX_BYTES)
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _check_depth(path, yaml.parse(text, loader))
        root = yaml.compose(text, loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise InputError(f"{where}: not valid YAML: {problem}. Check brackets, and indent with spaces.") from None
    return _Walk(path, keep_case).node(root, 0) if root else Node(None, 1)


def _keeps_case(name: str, within: str) -> bool:
    """Keys are read in lower case, but for an engine's options, which become its keywords."""
    return "options" in [*name.split(".")[:-1], within.rpartition(".")[2]]


def _check_depth(path: Path, events: Any) -> None:
    """The composer recurses, so depth is checked on the flat stream of events first."""
    depth = 0
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{path}, line {event.start_mark.line + 1}: nested over {MAX_DEPTH} deep. Flatten it.")


class _Walk:
    def __init__(self, path: Path, keep_case: bool) -> None:
        self.path, self.keep_case, self.count = path, keep_case, 0

    def refuse(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self.path}, line {node.start_mark.line + 1}: {problem}")

    def node(self, node: yaml.Node, depth: int, within: str = "") -> Node:
        self.count += 1
        if self.count > MAX_VALUES or depth > MAX_DEPTH:
            raise self.refuse(node, f"aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels. Use fewer.")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self.refuse(node, f"the tag {node.tag} is not plain data. Remove it.")
        line = node.start_mark.line + 1
        if isinstance(node, yaml.MappingNode):
            return Node(self.mapping(node, depth, within), line)
        if isinstance(node, yaml.SequenceNode):
            self.check_digits(node)
            return Node([self.node(item, depth + 1) for item in node.value], line)
        if "${" in node.value:
            raise self.refuse(node, "a matrix is plain data and takes no ${...}. Write the value out.")
        text = node.value if getattr(node, "style", None) else Unquoted(node.value)
        return Node(None if node.tag.endswith(":null") else text, line)

    def mapping(self, node: yaml.MappingNode, depth: int, within: str) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.refuse(key, "a key must be a plain word.")
            name, child = key.value.strip().lower(), self.node(value, depth + 1, key.value.strip().lower())
            name = key.value.strip() if self.keep_case or _keeps_case(name, within) else name
            if name in own:
                raise self.refuse(key, f"{name} is given twice (also on line {own[name].line}). Keep one.")
            if name != "<<":
                own[name] = Node(child.value, key.start_mark.line + 1)
                continue
            for source in child.value if isinstance(child.value, list) else [child]:
                if not isinstance(source.value, dict):
                    raise self.refuse(key, "<< merges mappings only.")
                merged = {**source.value, **merged}
        return {**merged, **own}

    def check_digits(self, node: yaml.SequenceNode) -> None:
        for left, right in pairwise(node.value):
            touching = isinstance(left, yaml.ScalarNode) and left.end_mark.index + 1 == right.start_mark.index
            if touching and (number := grouped_digits(text := f"{left.value},{right.value}")):
                raise self.refuse(left, f"{text} reads as two values. Write {number}, or put a space after the comma.")
