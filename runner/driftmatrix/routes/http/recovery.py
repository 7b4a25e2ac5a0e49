"""The ids of an output whose tokens a server lists by their bytes, or among candidates."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from driftmatrix.routes.answer import Listed
from driftmatrix.routes.http.fields import dig, id_list, logprobs_by_id, optional, spelt_id, with_chosen
from driftmatrix.routes.http.reply import Ask, Reply, Speller

_ANY = 2
"""The search stops at two readings of an output, since two already make it ambiguous."""


def with_ids(reply: Reply, entries: Sequence[object], ask: Ask, ended: bool) -> Reply:
    """`reply`, which has text alone, with its ids and logprobs if `entries` settle them.

    Each entry has a `logprob`, an `id`, `bytes` or a `token`, and may have `top_logprobs` of the same form.
    """
    speller, text = ask.speller, reply.text.encode()
    if not (speller and entries):
        return reply
    own = [_id(entry, speller.usual_id_of, by_text=True) for entry in entries]
    unsure = [step for step, entry in enumerate(entries) if _id(entry, speller.id_of, by_text=True) is None]
    tops = [logprobs_by_id(_candidates(entry, speller)) for entry in entries]
    readings = [[[token] if token is not None else [] for token in own]]
    if all(isinstance(dig(entry, "id"), int) for entry in entries):  # mlx_lm.server names any one of its candidates
        best = [[token for token, value in top.items() if value == max(top.values())] for top in tops]
        readings += [*[best] * (not ask.sampler), [list(top) for top in tops]]
    found = next(filter(None, (_spelling(options, text, speller) for options in readings)), [])
    if len(found) != 1:
        return replace(reply, ambiguous=True)
    tokens = found[0]
    listed = [
        with_chosen(top, token, dig(entry, "logprob")) if token == stated else top
        for top, token, stated, entry in zip(tops, tokens, own, entries, strict=True)
    ]
    if ended and len(tokens) < ask.count and ask.eos_ids.isdisjoint(tokens[-1:]):  # the end token is not listed
        if len(ask.eos_ids) != 1 or reply.returned not in (len(tokens), len(tokens) + 1):
            return replace(reply, ambiguous=True)
        assumed = min(unsure, default=len(tokens))  # the server may have end tokens of its own
        return replace(
            reply, tokens=(*tokens, *ask.eos_ids), top=(*listed, {}), returned=len(tokens) + 1, assumed=assumed
        )
    return (
        replace(reply, tokens=tokens, top=tuple(listed), assumed=min(unsure, default=None))
        if len(tokens) == reply.returned
        else replace(reply, ambiguous=True)
    )


def with_logprobs(tokens: Sequence[int], entries: Sequence[object], ask: Ask) -> tuple[Listed, ...]:
    """The logprobs in `entries`, which belong to these tokens."""
    tops = (logprobs_by_id(_candidates(entry, ask.speller) if ask.speller else []) for entry in entries)
    steps = zip(tops, tokens, entries, strict=True)
    return tuple(with_chosen(top, token, dig(entry, "logprob")) for top, token, entry in steps)


def spelt(entries: Sequence[object]) -> str:
    """The text of the listed tokens."""
    pieces = (id_list(one, "bytes") or (optional(one, "token", str) or "").encode(errors="replace") for one in entries)
    return bytes(byte & 0xFF for piece in pieces for byte in piece).decode(errors="replace")


def _id(entry: object, id_of: Callable[[bytes], int | None], by_text: bool) -> int | None:
    """A listed token's id.

    Its text may have lost a leading space, so text counts only `by_text`, when the output checks it.
    """
    if type(token := dig(entry, "id")) is int or (token := spelt_id(dig(entry, "token"))) is not None:
        return token
    if (listed := id_list(entry, "bytes")) is not None:
        return id_of(bytes(byte & 0xFF for byte in listed))
    text = optional(entry, "token", str)
    return id_of(text.encode(errors="replace")) if text and by_text else None


def _candidates(entry: object, speller: Speller) -> list[tuple[int, object]]:
    listed = optional(entry, "top_logprobs", list) or []
    ids = [_id(one, speller.id_of, by_text=False) for one in listed]
    pairs = zip(ids, listed, strict=True)
    return [(token, dig(one, "logprob")) for token, one in pairs if token is not None and ids.count(token) == 1]


def _spelling(options: Sequence[Sequence[int]], text: bytes, speller: Speller) -> list[tuple[int, ...]]:
    """Up to two ways to take one token from each step's options so that they spell `text`."""
    paths: dict[int, list[tuple[int, ...]]] = {0: [()]}
    for tokens in options:
        reached: dict[int, list[tuple[int, ...]]] = {}
        for start, ways in paths.items():
            for token in tokens:
                spelt = speller.spellings(token)
                spelt += [one[1:] for one in spelt if not start and one.startswith(b" ")]  # some drop the first space
                for end in {start + len(one) for one in spelt if text.startswith(one, start)}:
                    reached[end] = list(dict.fromkeys([*reached.get(end, ()), *((*way, token) for way in ways)]))[:_ANY]
        paths = reached
    return paths.get(len(text), [])
