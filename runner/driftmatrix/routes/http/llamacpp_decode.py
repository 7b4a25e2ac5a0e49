"""One request on one llama.cpp slot, in as many calls to /completion as it takes.

The server cannot go past an end token (`ignore_eos` masks it), gives no logprobs for a token that ends inside a
UTF-8 character, and fails on output that is not valid UTF-8. Each is met by another call that finds the slot's KV in
place and computes one token, as a decode step does. A call that computed more is never used: it was a new prefill.
"""

from collections.abc import Sequence

from driftmatrix.errors import RouteError
from driftmatrix.routes.answer import Listed
from driftmatrix.routes.http.client import Budget, Client, Unusable
from driftmatrix.routes.http.fields import (
    dig,
    id_list,
    listed_logprobs,
    logprobs_by_id,
    malformed,
    optional,
    required,
    scored_token,
)
from driftmatrix.routes.http.reply import Ask, Reply, checked, inconsistent

# A field that is left out is filled from the server's command line or the GGUF.
GREEDY = {
    "samplers": ["temperature"],
    "temperature": 0,
    "dynatemp_range": 0,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "top_n_sigma": -1,
    "xtc_probability": 0,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dry_multiplier": 0,
    "mirostat": 0,
    "logit_bias": [],
    "stop": [],
    "ignore_eos": False,
    "post_sampling_probs": False,
    "backend_sampling": False,
    "n_cache_reuse": 0,
    "return_tokens": True,
    "stream": False,
}
# A newline is valid text whatever came before, and logprobs are taken before the bias.
FORCE_NEWLINE = [["\n", 1000]]
NOT_TEXT = ("Failed to parse input", "does not match the expected")


class CacheLost(RouteError):
    """The slot no longer held the KV of the request under way."""


class SlotDecode:
    def __init__(self, client: Client, ask: Ask, slot: int | None, budget: Budget) -> None:
        self.client, self.ask, self.slot, self.budget = client, ask, slot, budget
        self.logprobs = client.endpoint.logprobs
        self.tokens: list[int] = []
        self.top: list[Listed | None] = []  # None: the server gave no entry.
        self.text = bytearray()
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None

    def reply(self) -> Reply:
        failures = 0
        while not self._done():
            try:
                if not self._run_freely():
                    break
            except Unusable as error:
                # Stepping takes the best token, which a sampler would not.
                if self.ask.sampler or not any(words in str(error) for words in NOT_TEXT):
                    raise
                failures += 1
                self._step(to_the_end=failures > 1)
        text = self.text.decode(errors="replace")
        tokens = tuple(self.tokens)
        top = self._whole_top() if self.logprobs and self._done() else None
        reply = Reply(tokens, text, top, len(tokens), self.prompt_tokens, None, self.cached_tokens)
        return checked(self.ask, reply, ended=False)

    def _done(self) -> bool:
        ended = self.ask.stop_at_eos and not self.ask.eos_ids.isdisjoint(self.tokens)
        return ended or len(self.tokens) >= self.ask.count

    def _run_freely(self) -> bool:
        """Let the server decode the rest. True if it stopped at one of its end tokens."""
        wanted = self.ask.count - len(self.tokens)
        answer = self._advance(n_predict=wanted, n_probs=self.logprobs)
        tokens = id_list(answer, "tokens")
        if tokens is None:
            raise malformed("tokens is missing")
        if len(tokens) != (counted := required(answer, "tokens_predicted", int)):
            raise inconsistent(f"it counts {counted} tokens but lists {len(tokens)} ids")
        # `truncated` is also set by an exact fit. Only a context shift leaves fewer tokens in the slot.
        held = required(answer, "tokens_evaluated", int) + counted - 1
        if dig(answer, "truncated") and (counted < wanted or dig(answer, "tokens_cached") != held):
            raise RouteError(
                f"The server's context filled up and it truncated the request ({len(self.tokens) + counted} of "
                f"{self.ask.count} tokens). Raise --ctx-size to over {len(self.ask.ids) + self.ask.count} a slot."
            )
        self.top += align(tokens, optional(answer, "completion_probabilities", list) or [])
        self.tokens += tokens
        self.text += required(answer, "content", str).encode(errors="replace")
        return bool(tokens) and dig(answer, "stop_type") == "eos"

    def _step(self, *, to_the_end: bool) -> None:
        """Take the best raw logprob, a token a call, until a new character starts or else to the end."""
        while not self._done():
            answer = self._advance(n_predict=1, n_probs=max(1, self.logprobs), logit_bias=FORCE_NEWLINE)
            step = _unbiased(answer)
            if not step:
                raise RouteError("The server's output is not valid UTF-8 and has no logprobs. Check its weights.")
            best = required(answer, "completion_probabilities.0.top_logprobs.0", dict)
            piece = bytes(byte & 0xFF for byte in id_list(best, "bytes") or ())
            if not to_the_end and not b"\x80" <= piece[:1] < b"\xc0":
                return
            self.tokens.append(required(best, "id", int))
            self.top.append(step)
            self.text += piece

    def _whole_top(self) -> tuple[Listed, ...] | None:
        """Ask again for each missing entry, last first, so that the KV before it is still what the decode wrote.

        An entry stays empty unless it came from that KV and, if greedy, ranks the decoded token first.
        """
        top = [step or {} for step in self.top]
        for index in reversed([index for index, step in enumerate(self.top) if step is None]):
            use_cache = index > 0 or bool(self.cached_tokens)  # The first token came from the prefill: repeat that.
            answer = self._call(index, use_cache, n_predict=1, n_probs=self.logprobs, logit_bias=FORCE_NEWLINE)
            if index > 0 and _computed(answer) > 1:
                break
            step = _unbiased(answer)
            if self.ask.sampler or step.get(self.tokens[index]) == max(step.values(), default=0.0):
                top[index] = step
        return tuple(top) if any(top) else None

    def _advance(self, **fields: object) -> object:
        """A call at the end of the output so far."""
        answer = self._call(len(self.tokens), bool(self.tokens) or self.ask.use_cache, **fields)
        if not self.tokens:
            self.prompt_tokens = required(answer, "tokens_evaluated", int)
            self.cached_tokens = optional(answer, "timings.cache_n", int)
        elif (computed := _computed(answer)) > 1:
            raise CacheLost(
                f"The server dropped the slot's KV after {len(self.tokens)} tokens and prefilled {computed} again, "
                "which would hide the decode under test. Start it with an explicit --parallel and --cache-ram 0, "
                "keep other clients off it, or set eos=stop."
            )
        return answer

    def _call(self, index: int, use_cache: bool, **fields: object) -> object:
        """A call whose first token is output token `index`."""
        prompt = [*self.ask.ids, *self.tokens[:index]]
        body = GREEDY | {"prompt": prompt, "cache_prompt": use_cache, "id_slot": -1 if self.slot is None else self.slot}
        if self.ask.sampler and "logit_bias" not in fields:  # the server's own order has the temperature last
            body |= {"samplers": ["temperature", "top_k", "top_p"], **self.ask.sampling(no_top_k=0)}
        body |= self.ask.adapter_fields
        if self.client.endpoint.model:
            body["model"] = self.client.endpoint.model
        answer = self.client.post("/completion", lambda: body | fields, self.budget)
        if self.slot is None:
            self.slot = optional(answer, "id_slot", int)
        return answer


def align(tokens: Sequence[int], entries: Sequence[object]) -> list[Listed | None]:
    """Each token's logprobs, from entries that skip some tokens.

    A byte token can both continue and end a character, so an entry is placed only where matching from the left and
    from the right agree.
    """
    ids = [required(entry, "id", int) for entry in entries]
    places = range(len(tokens))
    leftmost = _match(ids, tokens, places)
    rightmost = _match(ids[::-1], tokens, places[::-1])[::-1]
    top: list[Listed | None] = [None] * len(tokens)
    for entry, left, right in zip(entries, leftmost, rightmost, strict=True):
        if left == right:  # A token accepted from a draft model has no list, and a made-up logprob of 0.
            top[left] = listed_logprobs(entry) if dig(entry, "top_logprobs") else {}
    return top


def _match(ids: Sequence[int], tokens: Sequence[int], places: range) -> list[int]:
    unused = iter(places)
    found = [next((place for place in unused if tokens[place] == token), -1) for token in ids]
    if -1 in found:
        raise inconsistent("its logprobs belong to other tokens than those it lists")
    return found


def _computed(answer: object) -> int:
    return required(answer, "timings.prompt_n", int)


def _unbiased(answer: object) -> dict[int, float]:
    """The top list of a forced step, without the forced token unless it is among the best."""
    top = optional(answer, "completion_probabilities.0.top_logprobs", list) or []
    return logprobs_by_id(map(scored_token, top))
