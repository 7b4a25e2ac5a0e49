"""Typed reading of a server's JSON. A wrong shape is a RouteError that names the field and quotes no value."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from driftmatrix.errors import RouteError
from driftmatrix.routes.answer import NO_LOGPROB, Listed

T = TypeVar("T")


def malformed(fault: str) -> RouteError:
    return RouteError(f"The server's reply is malformed: {fault}. Check that `server` names this server's dialect.")


def dig(reply: object, path: str) -> object:
    """The value at a dotted path such as `choices.0.text`, or None."""
    for step in path.split("."):
        if isinstance(reply, dict):
            reply = reply.get(step)
        elif isinstance(reply, list) and step.isdecimal() and int(step) < len(reply):
            reply = reply[int(step)]
        else:
            return None
    return reply


def optional(reply: object, path: str, kind: type[T]) -> T | None:
    return None if dig(reply, path) is None else required(reply, path, kind)


def required(reply: object, path: str, kind: type[T]) -> T:
    value = dig(reply, path)
    if value is None:
        raise malformed(f"{path} is missing")
    if not isinstance(value, kind) or type(value) is not kind:  # The second test keeps true from passing as 1.
        raise malformed(f"{path} is {type(value).__name__}, not {kind.__name__}")
    return value


def id_list(reply: object, path: str) -> tuple[int, ...] | None:
    ids = optional(reply, path, list)
    if ids is not None and any(type(token) is not int for token in ids):
        raise malformed(f"{path} is not a list of token ids")
    return None if ids is None else tuple(ids)


def logprobs_by_id(candidates: Iterable[tuple[int, object]]) -> dict[int, float]:
    """One step's logprobs in nats, without placeholders. NaN stays, since it is evidence."""
    step = {}
    for token, logprob in candidates:
        if logprob is None:
            continue
        if isinstance(logprob, bool) or not isinstance(logprob, int | float) or logprob > 1:
            raise malformed("a logprob is not a number at or below zero")
        if not logprob <= NO_LOGPROB:
            step[token] = float(logprob)
    return step


def with_chosen(step: Mapping[int, float], token: int, logprob: object) -> Listed:
    """`step` with the chosen token's logprob. For that token, null and minus infinity are evidence too."""
    return (
        {**step, token: None} if logprob is None else {token: -math.inf, **step, **logprobs_by_id([(token, logprob)])}
    )


def spelt_id(token: object) -> int | None:
    """The id in a token that is spelt like `token_id:17`; otherwise None."""
    match = re.fullmatch(r"token_id:([0-9]{1,10})", token) if isinstance(token, str) else None
    return int(match[1]) if match else None


def scored_token(entry: object) -> tuple[int, object]:
    return required(entry, "id", int), dig(entry, "logprob")


def listed_logprobs(entry: object) -> Listed:
    """One step's logprobs by id, from an entry of the form `{id, logprob, top_logprobs: [{id, logprob}]}`."""
    return with_chosen(
        logprobs_by_id(map(scored_token, optional(entry, "top_logprobs", list) or [])), *scored_token(entry)
    )


def pick(reply: object, **paths: str) -> dict[str, str]:
    """Facts for provenance, by name. Missing ones are left out."""
    found = {name: dig(reply, path) for name, path in paths.items()}
    return {name: str(value) for name, value in found.items() if value not in (None, "")}


def base_name(model: str) -> str:
    """A model's name without the folders above it. A hub id, `owner/name`, stays whole."""
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not model.endswith(".gguf"):
        return model
    return re.split(r"[/\\]", model.rstrip("/\\"))[-1]
