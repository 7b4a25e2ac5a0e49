"""One entry of a plain log, or of an export of prime-rl, NeMo-RL or slime, as a rollout."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from driftmatrix.errors import RouteError
from driftmatrix.plan.names import Side
from driftmatrix.plan.recordings import LOGPROBS, MASKS
from driftmatrix.routes.answer import PROMPTS, logprob_of, plain, token_ids, wrong
from driftmatrix.trace.rollout import Rollout

Entry = Mapping[str, Any]

_IDS = ("id", "request_id", "sample_id", "uid", "sample_index", "index", "idx")
_GROUPS = {
    "step": ("step", "global_step"),
    "version": ("version", "weight_version", "weight_versions", "policy_version"),
}


def rollout_of(entry: Any, place: str, sides: Sequence[Side], vocab: int) -> Rollout:
    """`place` is its name unless it has an id. Raises RouteError. A masked token's logprobs are not looked at."""
    if not isinstance(entry, Mapping):
        raise RouteError("each entry must be a JSON object with a rollout's tokens and logprobs.")
    entry = _unwrapped(entry)
    tokens, start = _tokens(entry, vocab)

    def column(name: str) -> list[Any]:
        if not isinstance(values := plain(entry.get(name)), list | tuple) or len(values) != len(tokens) - start:
            each = "output token" if start else "token"
            raise wrong(name, f"a list of {len(tokens) - start}, one for each {each}", entry.get(name))
        return list(values)

    key = _first(entry, MASKS)
    mask = column(key or MASKS[0]) if key or not start else [True] * (len(tokens) - start)
    if odd := [flag for flag in mask if flag not in (0, 1)]:
        raise wrong(f"an entry of {key}", "0 or 1", odd[0])
    length = entry.get("input_lengths", len(tokens))
    if type(length) is not int or not 0 <= length <= len(tokens):
        raise wrong("input_lengths", f"a whole number up to {len(tokens)}", length)
    counts = entry.get("sample_loss_mask", 1) != 0
    scored = tuple(at for at, flag in enumerate(mask, start) if flag and counts and 0 < at < length)
    logprobs = {}
    for side in sides if scored else ():
        values = column(name := _first(entry, LOGPROBS[side]) or LOGPROBS[side][0])
        logprobs[side] = tuple(_value(name, values[at - start], tokens[at]) for at in scored)
    named = {group: _label(entry[key]) for group, keys in _GROUPS.items() if (key := _first(entry, keys))}
    return Rollout(_name(entry, place), tokens[:length], scored, logprobs, groups={k: v for k, v in named.items() if v})


def _unwrapped(entry: Entry) -> Entry:
    """NeMo-RL writes each value as a batch of one."""
    ids = entry.get("token_ids")
    if not (isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list)):
        return entry
    return {key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in entry.items()}


def _tokens(entry: Entry, vocab: int) -> tuple[tuple[int, ...], int]:
    """All of its tokens, and the first that its masks and logprobs have an entry for."""
    if "response_length" in entry and "tokens" in entry:
        tokens, length = token_ids("tokens", entry["tokens"], vocab), plain(entry["response_length"])
        if type(length) is not int or not 0 <= length < len(tokens):
            raise wrong("response_length", f"a whole number under {len(tokens)}", length)
        return tokens, len(tokens) - length
    if "token_ids" in entry and "output_ids" not in entry:
        return token_ids("token_ids", entry["token_ids"], vocab), 0
    key = _first(entry, PROMPTS) or PROMPTS[0]
    if not (prompt := token_ids(key, entry.get(key), vocab)):
        raise RouteError("its prompt has no tokens.")
    return (*prompt, *token_ids("output_ids", entry.get("output_ids"), vocab)), len(prompt)


def _value(name: str, given: Any, token: int) -> float:
    """These exports write null for a value that is not finite."""
    if isinstance(given, Mapping):
        if str(token) not in given:
            raise RouteError(f"{name} lacks a token that was chosen. Add logprobs.")
        given = given[str(token)]
    value = logprob_of(name, given)
    return math.nan if value is None else value


def _first(entry: Entry, keys: Sequence[str]) -> str | None:
    return next((key for key in keys if entry.get(key) is not None), None)


def _name(entry: Entry, place: str) -> str:
    if key := _first(entry, _IDS):
        return _label(entry[key]) or place
    if "export_sequence_idx" in entry:
        return f"{_label(entry['export_sequence_idx'])} of rank {_label(entry.get('rank', 0))}"
    return place


def _label(value: Any) -> str:
    """A rollout that went on across an update has several versions."""
    values = plain(value)
    return "+".join(dict.fromkeys(map(str, values if isinstance(values, list) else [values])))[:100]
