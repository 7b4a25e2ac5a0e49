"""Turns statements into English. Every sentence of a finding is a Jinja template in `phrases.yaml`."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import yaml

from driftmatrix.notation import digits, percent, ratio_text
from driftmatrix.statement import Statement


def words(*statements: Statement | None, brief: bool = False) -> str:
    """The statements one after another, with a space between. With `brief`, a phrase leaves out its details."""
    said = (_template(one.kind, brief).render(one.values).strip() for one in statements if one)
    return " ".join(filter(None, said))


def times(ratio: float) -> str:
    return f"{ratio_text(ratio)} times"


def listed(numbers: Iterable[int], noun: str, total: int | None = None) -> str:
    """Numbers in words, as in "layers 0-3, 7"; or "every layer", if they are all of `total`."""
    values = sorted(set(numbers))
    if len(values) == total and total > 1:
        return f"every {noun}"
    runs = [[value for _, value in run] for _, run in groupby(enumerate(values), lambda pair: pair[1] - pair[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return f"{noun}{'s' * (len(values) > 1)} {', '.join(spans[:6])}{', ...' * (len(spans) > 6)}"


def both(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def setting(value: Any) -> str:
    """A value of a config. A long list is cut."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(setting, value[:4]))}{', ...' * (len(value) > 4)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {setting(inner)}" for name, inner in value.items()) + "}"
    if type(value) in (int, float):
        return f"{value:,.0f}" if 1000 <= value < 1e12 else f"{value:.6g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


@cache
def phrases() -> dict[str, str]:
    loaded: dict[str, str] = yaml.safe_load(Path(__file__).with_name("phrases.yaml").read_bytes())
    return loaded


@cache
def _environment(brief: bool) -> jinja2.Environment:
    def shown(value: Any) -> Any:
        return words(value, brief=brief) if isinstance(value, Statement) else value

    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, finalize=shown)
    environment.globals["brief"] = brief
    environment.filters |= {
        "times": times,
        "percent": percent,
        "listed": listed,
        "both": both,
        "setting": setting,
        "number": format,
        "digits": digits,
        "quoted": repr,
        "opening": lambda value: (text := shown(value))[:1].upper() + text[1:],
    }
    return environment


@cache
def _template(kind: str, brief: bool) -> jinja2.Template:
    return _environment(brief).from_string(phrases()[kind])
