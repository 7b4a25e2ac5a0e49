"""How a config key is declared: once, as a field of a dataclass, with its kind of value, its default and its help."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from driftmatrix.plan.kinds import Kind

_SAME = object()


@dataclass(frozen=True)
class Key:
    kind: Kind
    default: Any
    """The default as the config file has it."""
    help: str
    means: str | None = None
    """What the default stands for, where it is worked out from other keys."""
    in_matrices: bool = True
    """A matrix is data that anyone may send: it can neither run a program nor pick a secret to send."""
    secret: bool = False
    """A bad value is not repeated in the message."""
    dotted: bool = False
    """The field's first underscore is a dot in the key's name."""


def key(kind: Kind, plain: Any, help: str, *, default: Any = _SAME, **traits: Any) -> Any:
    """`plain` is the field's own default, and the config's too unless `default` is given."""
    return field(default=plain, metadata={"key": Key(kind, plain if default is _SAME else default, help, **traits)})


def declared(holder: Any, group: str = "") -> Iterator[tuple[str, tuple[str, ...], Key]]:
    """Each key of a dataclass, with the path of its field. A nested dataclass is a group, and its `name` the group's
    own key: `prefill.name` is the key `prefill`."""
    for one in fields(holder):
        if spec := one.metadata.get("key"):
            name = one.name.replace("_", ".", 1) if spec.dotted else one.name
            yield (group if name == "name" else f"{group}.{name}" if group else name), (one.name,), spec
        elif hasattr(one.default, "__dataclass_fields__"):
            yield from ((name, (one.name, *path), spec) for name, path, spec in declared(one.default, one.name))
