"""How config.json spells a setting that transformers keeps under another name."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_ROPE = ("rope", "rotary")


def stated_as(config: Mapping[str, Any], key: Sequence[str | int], value: Any) -> tuple[str, bool]:
    """The path in `config` that has this value of the loaded config, and True; or else the key itself, and False.

    Older files have `rope_theta`, `rope_scaling.factor` or `rope_local_base_freq` where transformers has
    `rope_parameters`.
    """
    if isinstance(key[-1], int):
        name, _ = stated_as(config, key[:-1], None)
        return f"{name}[{key[-1]}]", name in map(".".join, (path for path, _ in _paths(config)))
    names, value = tuple(map(str, key)), list(value) if isinstance(value, tuple) else value

    def is_rope(path: Sequence[str]) -> bool:
        return any(word in step for step in path for word in _ROPE)

    def likeness(path: tuple[str, ...]) -> tuple[int, int]:
        return sum(step in names for step in path), -len(path)

    equal = [path for path, own in _paths(config) if value is None or own == value]
    found = [path for path in equal if path[-1] == names[-1]] or [
        path for path in equal if value is not None and is_rope(names) and is_rope(path)
    ]
    return (".".join(max(found, key=likeness)), True) if found else (".".join(names), False)


def _paths(config: Mapping[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in config.items():
        if name not in ("vision_config", "audio_config"):
            yield (*above, name), value
            yield from _paths(value, (*above, name)) if isinstance(value, dict) else ()
