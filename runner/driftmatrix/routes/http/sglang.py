"""SGLang's native /generate."""

import secrets

from driftmatrix.errors import RouteError
from driftmatrix.routes.answer import Listed
from driftmatrix.routes.http.client import Body, Budget
from driftmatrix.routes.http.fields import dig, id_list, logprobs_by_id, optional, pick, required, with_chosen
from driftmatrix.routes.http.reply import Ask, Reply, checked, inconsistent
from driftmatrix.routes.http.server import Server


class SGLang(Server):
    adapter_field = "lora_path"

    def generate(self, ask: Ask, budget: Budget) -> Reply:
        answer = self.client.post("/generate", lambda: self._body(ask), budget)
        finish = dig(answer, "meta_info.finish_reason.type")
        if finish == "abort":
            said = dig(answer, "meta_info.finish_reason.message")
            raise RouteError(f"The server gave up on the request: {said}. Look in its log.")
        return checked(ask, read_reply(answer, ask), ended=finish == "stop")

    def _prompt_logprobs(self, ask: Ask, last: int, budget: Budget) -> list[Listed] | None:
        start = len(ask.ids) - last - 1  # the token at the start gets none
        answer = self.client.post("/generate", lambda: {**self._body(ask), "logprob_start_len": start}, budget)
        own, tops = (
            (optional(answer, f"meta_info.input_{name}_logprobs", list) or [])[-last:] for name in ("token", "top")
        )
        return [
            with_chosen(logprobs_by_id(map(_scored, top or [])), *_scored(one))
            for one, top in zip(own, tops, strict=False)
        ]

    def front_fields(self) -> Body:
        return {"return_token_ids": True, "repetition_penalty": 1, "cache_salt": secrets.token_hex(16)}

    def picture_fields(self, ask: Ask) -> Body:
        return {"return_token_ids": True, "repetition_penalty": 1, **self.own_logprobs}

    def facts(self, budget: Budget) -> dict[str, str]:
        return pick(
            self.info("/server_info", budget) or self.info("/get_server_info", budget),
            version="version",
            model="model_path",
            context="context_length",
            longest_prompt="max_req_input_len",
            dtype="dtype",
            kv_dtype="kv_cache_dtype",
            quantization="quantization",
            attention="attention_backend",
            prefill_width="chunked_prefill_size",
            prefix_cache_off="disable_radix_cache",
            disaggregation="disaggregation_mode",
        )

    def _body(self, ask: Ask) -> Body:
        body: dict[str, object] = {
            "input_ids": ask.ids,
            "sampling_params": {
                "max_new_tokens": ask.count,
                "min_new_tokens": 0,
                **ask.sampling(no_top_k=-1 if ask.sampler else 1),
                "min_p": 0,
                "frequency_penalty": 0,
                "presence_penalty": 0,
                "repetition_penalty": 1,
                "n": 1,
                "ignore_eos": not ask.stop_at_eos,
                "stop_token_ids": sorted(ask.eos_ids) if ask.stop_at_eos else [],
                "skip_special_tokens": True,
            },
            "stream": False,
            "return_prompt_token_ids": True,
            "return_logprob": self.endpoint.logprobs > 0,
            "top_logprobs_num": self.endpoint.logprobs,
            "logprob_start_len": -1,  # None for the prompt.
            **ask.adapter_fields,
        }
        if not ask.use_cache:  # Older versions know only the first name.
            body["extra_key"] = body["cache_salt"] = secrets.token_hex(16)
        return body


def _scored(triple: object) -> tuple[int, object]:
    """A logprob is a triple: value, id, text."""
    return required(triple, "1", int), dig(triple, "0")


def read_reply(answer: object, ask: Ask) -> Reply:
    returned = required(answer, "meta_info.completion_tokens", int)
    chosen = optional(answer, "meta_info.output_token_logprobs", list)
    tokens, top = id_list(answer, "output_ids"), None
    if tokens and len(tokens) > returned > 0 and ask.ids[returned - len(tokens) :] == tokens[:-returned]:
        tokens = tokens[-returned:]  # Some versions put the prompt's last ids first.
    if chosen:
        scored = tuple(required(triple, "1", int) for triple in chosen)
        if tokens not in (None, scored):
            raise inconsistent("its logprobs belong to other tokens than its output_ids")
        tokens = scored
        tops = optional(answer, "meta_info.output_top_logprobs", list) or [None] * len(chosen)
        if len(tops) != len(chosen):
            raise inconsistent(f"it has top logprobs for {len(tops)} of {len(chosen)} tokens")
        top = tuple(
            with_chosen(logprobs_by_id(map(_scored, optional(tops, str(index), list) or [])), *_scored(own))
            for index, own in enumerate(chosen)
        )
    return Reply(
        tokens=tokens,
        text=required(answer, "text", str) if tokens is None else optional(answer, "text", str) or "",
        top=top,
        returned=returned,
        prompt_tokens=optional(answer, "meta_info.prompt_tokens", int),
        prompt_ids=id_list(answer, "prompt_token_ids"),
        cached_tokens=optional(answer, "meta_info.cached_tokens", int),
    )
