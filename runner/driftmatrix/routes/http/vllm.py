"""vLLM and its plugins, such as vllm-rbln: /v1/completions with vLLM's extra fields."""

import secrets

from driftmatrix.routes.answer import Listed
from driftmatrix.routes.http.client import Body, Budget
from driftmatrix.routes.http.fields import dig, logprobs_by_id, optional, pick
from driftmatrix.routes.http.openai import OpenAI
from driftmatrix.routes.http.reply import Ask


class Vllm(OpenAI):
    asks_for_ids = True
    avoids_cache = sets_thinking = True

    def extra_fields(self, ask: Ask) -> Body:
        salt = {} if ask.use_cache else {"cache_salt": secrets.token_hex(16)}
        return {**self.id_fields(ask), "use_beam_search": False, "add_special_tokens": False, **salt}

    def front_fields(self) -> Body:
        return {"return_token_ids": True, "repetition_penalty": 1, "cache_salt": secrets.token_hex(16)}

    def picture_fields(self, ask: Ask) -> Body:
        return {**self.id_fields(ask), **self.own_logprobs}

    def _prompt_logprobs(self, ask: Ask, last: int, budget: Budget) -> list[Listed] | None:
        body = {**self.style.body(ask, self.model_name(budget), 1), **self.extra_fields(ask), **ask.adapter_fields}
        answer = self.client.post(self.style.path, lambda: body | {"prompt_logprobs": self.endpoint.logprobs}, budget)
        steps = (optional(answer, "choices.0.prompt_logprobs", list) or [])[-last:]
        return [
            logprobs_by_id((int(token), dig(entry, "logprob")) for token, entry in step.items() if token.isdecimal())
            for step in steps
            if isinstance(step, dict)
        ]

    def facts(self, budget: Budget) -> dict[str, str]:
        return super().facts(budget) | pick(self.info("/version", budget), version="version")
