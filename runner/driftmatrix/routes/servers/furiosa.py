"""furiosa-llm: /v1/completions with some of vLLM's extra fields, and no way to avoid its prefix cache."""

from driftmatrix.routes.servers.client import Body, Budget
from driftmatrix.routes.servers.fields import pick
from driftmatrix.routes.servers.openai import OpenAI
from driftmatrix.routes.servers.reply import Ask, Reply


class Furiosa(OpenAI):
    def extra_fields(self, ask: Ask) -> Body:
        fields: dict[str, object] = {
            "top_k": -1,
            "min_p": 0,
            "repetition_penalty": 1,
            "min_tokens": 0,
            "best_of": 1,
            "use_beam_search": False,
            # Whether true continues past an end token or masks it is not documented, and a mask would read as drift.
            "ignore_eos": False,
            "skip_special_tokens": True,
            "return_token_ids": True,
        }
        if self.endpoint.logprobs:
            fields |= {"logprobs": self.endpoint.logprobs, "return_tokens_as_token_ids": True}
        return fields

    def usable(self, ask: Ask, reply: Reply, ended: bool) -> Reply:
        """Ids were asked for, so a list with gaps is a fault."""
        return reply

    def facts(self, budget: Budget) -> dict[str, str]:
        card = pick(
            self.model_card(budget),
            model="id",
            artifact="artifact_id",
            longest_prompt="max_prompt_len",
            context="max_context_len",
            prefill_buckets="runtime_config.prefill_buckets",
            decode_buckets="runtime_config.decode_buckets",
        )
        return card | pick(self.info("/version", budget), version="furiosa_llm", compiler="furiosa_compiler")
