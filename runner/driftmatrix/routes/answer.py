"""Reads the ids and logprobs of an answer in the public form, which engines, logs and dialect plug-ins share.

A wrong field is a RouteError that names it, what is wanted and what was given. Nothing here imports torch.
"""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

from driftmatrix.errors import RouteError

NO_LOGPROB = -9999.0  # vLLM and OpenAI write this for minus infinity; llama.cpp writes the lowest float.
PROMPTS = ("prompt_ids", "input_ids", "prompt_token_ids")
"""The names that a log may give a prompt's ids."""
Listed = Mapping[int, float | None]
"""One step's logprobs by token id. None stands for a chosen token's null."""


def wrong(field: str, wanted: str, given: Any) -> RouteError:
    if hasattr(given, "shape"):
        seen = f"{str(given.dtype).removeprefix('torch.')} of shape {list(given.shape)}"
    elif isinstance(given, list | tuple):
        seen = f"a list of {len(given)}: {reprlib.repr(given)}"
    else:
        seen = "missing" if given is None else reprlib.repr(given)
    return RouteError(f"{field} must be {wanted}, but is {seen}.")


def plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def token_ids(field: str, value: Any, vocab: int) -> tuple[int, ...]:
    ids = [plain(token) for token in listed] if isinstance(listed := plain(value), list | tuple) else None
    if ids is None or any(type(token) is not int for token in ids):
        raise wrong(field, "a flat list of whole numbers", value)
    if outside := [token for token in ids if not 0 <= token < vocab]:
        raise RouteError(f"{field} holds {outside[0]}, and the model's ids end at {vocab - 1}. Check model=.")
    return tuple(ids)


def logprobs_in(answer: Mapping[str, Any], tokens: tuple[int, ...], vocab: int) -> tuple[Listed, ...] | None:
    """`top_logprobs`, and the chosen token's from `logprobs`, as one mapping for each step."""
    tops, chosen = (_each_step(answer, field, len(tokens)) for field in ("top_logprobs", "logprobs"))
    if tops is None and chosen is None:
        return None
    steps = []
    for index, token in enumerate(tokens):
        pairs = _pairs(f"top_logprobs[{index}]", tops[index], vocab) if tops else []
        pairs += [(token, logprob_of(f"logprobs[{index}]", chosen[index]))] if chosen else []
        # Only for the chosen token are minus infinity and null evidence, and not placeholders.
        steps.append({one: value for one, value in pairs if one == token or value not in (None, -math.inf)})
    return tuple(steps)


def without_nulls(top: tuple[Listed, ...] | None) -> tuple[tuple[dict[int, float], ...] | None, int | None]:
    """The logprobs that are numbers, and the first step at which the chosen token's is null."""
    if top is None:
        return None, None
    numbers = tuple({token: value for token, value in listed.items() if value is not None} for listed in top)
    return numbers, next((step for step, listed in enumerate(top) if None in listed.values()), None)


def _each_step(answer: Mapping[str, Any], field: str, steps: int) -> list[Any] | None:
    values = plain(answer.get(field))
    if values is not None and (not isinstance(values, list | tuple) or len(values) != steps):
        raise wrong(field, f"a list of {steps}, one for each output token", answer[field])
    return None if values is None else list(values)


def _pairs(field: str, step: Any, vocab: int) -> list[tuple[int, float | None]]:
    try:
        pairs = [(int(token), value) for token, value in dict(plain(step) or {}).items()]
    except (TypeError, ValueError):
        raise wrong(field, "a mapping from token id to logprob", step) from None
    token_ids(field, [token for token, _ in pairs], vocab)
    return [(token, logprob_of(field, value)) for token, value in pairs]


def logprob_of(field: str, given: Any) -> float | None:
    if (value := plain(given)) is None:
        return None
    if type(value) not in (int, float) or value > 0.01:
        raise wrong(f"a logprob in {field}", "a number at or below 0, in nats", given)
    return -math.inf if value <= NO_LOGPROB else float(value)
