"""Any server with OpenAI's API. Only standard fields are sent, in whichever form of prompt the server takes."""

from dataclasses import replace

from driftmatrix.errors import RouteError
from driftmatrix.routes.answer import Listed
from driftmatrix.routes.http.breakdown import breakdown
from driftmatrix.routes.http.client import Body, Budget, Dropped, Refused, Unusable
from driftmatrix.routes.http.fields import (
    dig,
    id_list,
    listed_logprobs,
    logprobs_by_id,
    optional,
    pick,
    required,
    spelt_id,
    with_chosen,
)
from driftmatrix.routes.http.reply import Ask, Reply, checked, inconsistent
from driftmatrix.routes.http.server import Server
from driftmatrix.routes.http.standard import STYLES, Style, only_choice, read_text_reply


class OpenAI(Server):
    asks_for_ids = False  # Where ids were asked for, a list with gaps is a fault. Otherwise the text stands alone.
    avoids_cache = sets_thinking = False

    def extra_fields(self, ask: Ask) -> Body:
        """What a dialect sends beyond the standard. Called for each attempt."""
        return {}

    def id_fields(self, ask: Ask) -> Body:
        """The extra fields that vLLM and furiosa-llm share."""
        fields: dict[str, object] = {
            # A field that is left out is filled from the checkpoint's generation_config.json.
            **ask.sampling(no_top_k=-1),
            "min_p": 0,
            "repetition_penalty": 1,
            "min_tokens": 0,
            "ignore_eos": not ask.stop_at_eos,
            "stop_token_ids": sorted(ask.eos_ids) if ask.stop_at_eos else [],
            "skip_special_tokens": True,
            "return_token_ids": True,
        }
        if self.endpoint.logprobs and self.style.logprobs != "none":
            fields |= {"logprobs": self.endpoint.logprobs, "return_tokens_as_token_ids": True}
        return fields

    def _find_style(self, ask: Ask) -> Style:
        if self.asks_for_ids:
            return Style()
        refusals: list[RouteError] = []
        for style in (STYLES[0], *STYLES):
            if style == STYLES[0] and refusals and not isinstance(refusals[0], Dropped):
                continue  # only a dropped connection may be chance, and earns a second try
            if (style.form == "text" and not ask.text) or (style.form == "chat" and not ask.chat):
                continue
            try:
                self._answer(ask, style, self.client.budget())
            except (Unusable, Dropped) as refusal:
                if isinstance(refusal, Refused):
                    raise
                if breakdown(refusal, ask):  # it took the request, and its model failed
                    return style
                refusals.append(refusal)
            else:
                return style
        raise RouteError(f"{refusals[0]} It took no text and no chat messages either." if refusals[1:] else refusals[0])

    def _answer(self, ask: Ask, style: Style, budget: Budget) -> object:
        body = style.body(ask, self.model_name(budget), self.endpoint.logprobs)
        return self.client.post(style.path, lambda: {**body, **self.extra_fields(ask), **ask.adapter_fields}, budget)

    def generate(self, ask: Ask, budget: Budget) -> Reply:
        answer = self._answer(ask, self.style, budget)
        ended = dig(answer, "choices.0.finish_reason") == "stop"
        if self.style.form == "chat" or self.style.logprobs == "flag":
            reply = read_text_reply(answer, ask)
        else:
            reply = read_reply(answer, ask)
            if not self.asks_for_ids and _has_gaps(ask, reply, ended):
                reply = read_text_reply(answer, ask) if reply.tokens is None else replace(reply, tokens=None, top=None)
        return checked(ask, reply if self.endpoint.logprobs else replace(reply, top=None), ended=ended)

    def facts(self, budget: Budget) -> dict[str, str]:
        return pick(self.model_card(budget), model="id", owner="owned_by", context="max_model_len")


def read_reply(answer: object, ask: Ask) -> Reply:
    choice = only_choice(answer)
    finish = optional(choice, "finish_reason", str)
    listed, scored = id_list(choice, "token_ids"), _scored_ids(choice)
    if listed is not None and scored is not None and len(listed) == len(scored) and listed != scored:
        raise inconsistent("its logprobs belong to other tokens than its token_ids")
    tokens = scored if listed is None else listed
    returned = optional(answer, "usage.completion_tokens", int)
    if returned is None:
        if listed is None and finish != "length":
            raise RouteError("The server's reply has neither ids nor usage, so its length is unknown. Turn usage on.")
        returned = ask.count if listed is None else len(listed)
    prompt_ids = id_list(choice, "prompt_token_ids")
    return Reply(
        tokens=tokens,
        text=required(choice, "text", str),
        top=None if tokens is None else _top(choice, tokens),
        returned=returned,
        prompt_tokens=optional(answer, "usage.prompt_tokens", int) if prompt_ids is None else len(prompt_ids),
        prompt_ids=prompt_ids,
        cached_tokens=optional(answer, "usage.prompt_tokens_details.cached_tokens", int),
    )


def _has_gaps(ask: Ask, reply: Reply, ended: bool) -> bool:
    """Ids read from logprobs may skip parts of characters, or the end token."""
    tokens = reply.tokens or ()
    return len(tokens) != reply.returned or (ended and len(tokens) < ask.count and ask.eos_ids.isdisjoint(tokens))


def _scored_ids(choice: object) -> tuple[int, ...] | None:
    """The ids that the logprobs say they belong to, if every entry says so."""
    found = [dig(entry, "id") for entry in optional(choice, "logprobs.content", list) or []]
    found = found or [spelt_id(token) for token in optional(choice, "logprobs.tokens", list) or []]
    ids = tuple(token for token in found if isinstance(token, int))
    return ids if ids and len(ids) == len(found) else None


def _top(choice: object, tokens: tuple[int, ...]) -> tuple[Listed, ...] | None:
    """Each step's logprobs by id. Where candidates are keyed by text, only the chosen token's is kept."""
    if entries := optional(choice, "logprobs.content", list):
        return tuple(map(listed_logprobs, entries)) if _scored_ids(choice) else None
    chosen = optional(choice, "logprobs.token_logprobs", list)
    if chosen is None:
        return None
    tops = optional(choice, "logprobs.top_logprobs", list) or [None] * len(chosen)
    if not len(tokens) == len(chosen) == len(tops):
        raise inconsistent(f"it has {len(chosen)} logprobs and {len(tops)} top lists for {len(tokens)} tokens")
    steps = []
    for index, token in enumerate(tokens):
        spelt = [(spelt_id(name), value) for name, value in (optional(tops, str(index), dict) or {}).items()]
        pairs = [(other, value) for other, value in spelt if other is not None]
        steps.append(with_chosen(logprobs_by_id(pairs), token, chosen[index]))
    return tuple(steps)
