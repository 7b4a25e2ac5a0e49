"""Turns statements into English. Every sentence of a finding is a Jinja template in `phrases.yaml`."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import yaml

from driftmatrix.statement import Statement


def words(*statements: Statement | None) -> str:
    """The statements one after another, with a space between."""
    said = (_template(one.kind).render(one.values).strip() for one in statements if one)
    return " ".join(filter(None, said))


def times(ratio: float) -> str:
    return (f"{ratio:.1f}" if ratio < 100 else f"{ratio:,.0f}" if ratio < 1e7 else f"{ratio:.0e}") + " times"


def percent(share: float) -> str:
    return f"{Decimal(f'{100 * share:.2g}'):f} %" if share < 0.1 else f"{100 * min(share, 1e12):,.0f} %"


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


def _shown(value: Any) -> Any:
    return words(value) if isinstance(value, Statement) else value


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, finalize=_shown)
    environment.filters |= {
        "times": times,
        "percent": percent,
        "listed": listed,
        "both": both,
        "setting": setting,
        "number": format,
        "quoted": repr,
        "opening": lambda value: (text := _shown(value))[:1].upper() + text[1:],
    }
    return environment


@cache
def _template(kind: str) -> jinja2.Template:
    return _environment().from_string(phrases()[kind])
