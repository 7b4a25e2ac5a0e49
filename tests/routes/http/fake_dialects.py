"""The replies and errors of each dialect, for tests/fakes.py."""

import codecs
import heapq
import json
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator

VLLM_MOST_LOGPROBS = 20
OPENAI_MOST_LOGPROBS = 5
OPENAI_FIELDS = {
    *("model", "prompt", "best_of", "echo", "frequency_penalty", "logit_bias", "logprobs", "max_tokens", "n"),
    *(
        "presence_penalty",
        "seed",
        "stop",
        "stream",
        "suffix",
        "temperature",
        "top_p",
        "user",
        "messages",
        "top_logprobs",
    ),
}
MAKERS = Path(__file__).with_name("makers")


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


def error_body(dialect, refusal):
    if refusal.status == 404 and dialect != "llamacpp":
        return {"detail": refusal.message}
    if dialect == "furiosa":
        return {"object": "error", "message": refusal.message, "code": refusal.status}
    return {"error": {"code": refusal.status, "message": refusal.message}}


def best(step, count):
    return heapq.nlargest(count, range(len(step)), key=step.__getitem__)


def refuse_unknown(fields, known):
    if unknown := set(fields) - known:
        raise Refusal(400, f"unknown fields {sorted(unknown)}")


@cache
def makers_schema(package, name):
    return Draft202012Validator(json.loads((MAKERS / f"{package}.json").read_text())[name])


def refuse_unlike(fields, package, name):
    for error in makers_schema(package, name).iter_errors(fields):
        raise Refusal(400, f"{package} would refuse {error.json_path}: {error.message}")


def decode_with_prefix_cache(fake, given, count, sampling, salt):
    prompt = fake.prompt(given)
    if len(prompt) + count > fake.context:
        raise Refusal(400, f"This model's maximum context length is {fake.context} tokens")
    cached = fake.cached(prompt, fake.caches.setdefault(salt, []))
    stops = {*sampling.get("stop_token_ids", []), *(() if sampling.get("ignore_eos") else fake.eos_ids)}
    warm = fake.warm_when(fake, prompt, cached)
    tokens, steps = fake.decode(prompt, count, stops, sampling.get("repetition_penalty"), warm=warm)
    fake.caches[salt].append(prompt + tokens[:-1])
    return prompt, cached, tokens, steps, bool(tokens) and tokens[-1] in stops


def check_completion(fake, body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    if fake.dialect == "openai":
        refuse_unknown(body, OPENAI_FIELDS)
    elif fake.dialect != "vllm":
        refuse_unlike(body, "sglang" if fake.dialect == "sglang" else "furiosa_llm", path)
    if fake.dialect != "furiosa" and body["model"] not in (fake.model, *fake.adapters):
        raise Refusal(404, f"The model `{body['model']}` does not exist.")
    most = OPENAI_MOST_LOGPROBS if fake.dialect == "openai" else VLLM_MOST_LOGPROBS
    if body.get("logprobs", 0) > most:
        raise Refusal(400, f"Requested sample logprobs of {body['logprobs']}, but at most {most} are allowed")
    if fake.speculative and "logprobs" in body:
        raise Refusal(400, "no logprobs with speculative decoding")


def by_bytes(fake, token, step, count=None):
    """A token as chats and Ollama list it."""
    spelt = fake.spell([token])
    entry = {"token": spelt.decode(errors="replace"), "bytes": list(spelt), "logprob": max(step[token], -9999.0)}
    return (
        entry if count is None else entry | {"top_logprobs": [by_bytes(fake, one, step) for one in best(step, count)]}
    )


def completions(fake, body):
    """Completions and chats of vLLM, furiosa-llm, and a server that knows only OpenAI's fields but spells ids."""
    check_completion(fake, body)
    count, salt, chat = body.get("max_tokens", 16), body.get("cache_salt"), body.get("messages")
    prompt, cached, tokens, steps, ended = decode_with_prefix_cache(fake, chat or body["prompt"], count, body, salt)
    text, pairs = fake.spell(tokens).decode(errors="replace"), list(zip(tokens, steps, strict=True))
    choice = {"index": 0, "logprobs": None, "finish_reason": "stop" if ended else "length"}
    choice |= {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
    if fake.dialect != "openai":
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    reply = {"model": fake.model, "choices": [choice], "usage": usage}
    if body.get("return_token_ids") and fake.evidence != "text":
        choice["token_ids"], (reply if chat else choice)["prompt_token_ids"] = tokens, prompt

    if body.get("prompt_logprobs") and fake.evidence == "logprobs":
        listed = (
            {str(one): {"logprob": step[one]} for one in [token, *best(step, body["prompt_logprobs"])]}
            for token, step in fake.scored(prompt, 0)
        )
        choice["prompt_logprobs"] = [None, *listed]

    def name(token):
        by_id = body.get("return_tokens_as_token_ids") or fake.dialect == "openai"
        return f"token_id:{token}" if by_id else fake.spell([token]).decode(errors="replace")

    if "logprobs" in body and fake.evidence == "logprobs" and chat:
        choice["logprobs"] = {"content": [by_bytes(fake, *pair, body["top_logprobs"]) for pair in pairs]}
    elif "logprobs" in body and fake.evidence == "logprobs":
        choice["logprobs"] = {
            "tokens": [name(token) for token in tokens],
            "token_logprobs": [max(step[token], -9999.0) for token, step in pairs],
            "top_logprobs": [
                {name(one): max(step[one], -9999.0) for one in [token, *best(step, body["logprobs"])]}
                for token, step in pairs
            ],
        }
    return reply


def ollama(fake, body):
    """It counts the end token and does not list it."""
    options, chat = body["options"], body.get("messages")
    sampling = {"repetition_penalty": options.get("repeat_penalty", 1.1)}
    given = chat or body["prompt"]
    prompt, _, tokens, steps, ended = decode_with_prefix_cache(fake, given, options["num_predict"], sampling, None)
    text = fake.spell(tokens).decode(errors="replace")
    reply = {"done_reason": "stop" if ended else "length", "prompt_eval_count": len(prompt), "eval_count": len(tokens)}
    reply |= {"message": {"role": "assistant", "content": text}} if chat else {"response": text}
    if body.get("logprobs") and fake.evidence == "logprobs":
        pairs = zip(tokens[: len(tokens) - ended], steps, strict=False)
        reply["logprobs"] = [by_bytes(fake, *pair, body["top_logprobs"]) for pair in pairs]
    return reply


def sglang(fake, body):
    sampling = body["sampling_params"]
    refuse_unlike(body, "sglang", "/generate")
    refuse_unlike(sampling, "sglang", "sampling_params")
    count, salt = sampling.get("max_new_tokens", 128), body.get("extra_key")
    prompt, cached, tokens, steps, ended = decode_with_prefix_cache(fake, body["input_ids"], count, sampling, salt)
    meta = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens), "cached_tokens": cached}
    meta["finish_reason"] = {"type": "stop", "matched": tokens[-1]} if ended else {"type": "length", "length": count}
    reply = {"text": fake.spell(tokens).decode(errors="replace"), "meta_info": meta}
    if fake.evidence != "text":
        reply["output_ids"] = tokens
        if body.get("return_prompt_token_ids"):
            reply["prompt_token_ids"] = prompt
    if body.get("return_logprob") and fake.evidence == "logprobs":
        meta["output_token_logprobs"] = [[step[token], token, None] for token, step in zip(tokens, steps, strict=True)]
        width = body["top_logprobs_num"]
        meta["output_top_logprobs"] = [[[step[one], one, None] for one in best(step, width)] for step in steps]
        if (start := body.get("logprob_start_len", -1)) >= 0:
            scored = fake.scored(prompt, start)
            meta["input_token_logprobs"] = [
                [None, prompt[start], None],
                *([step[one], one, None] for one, step in scored),
            ]
            meta["input_top_logprobs"] = [
                None,
                *([[step[one], one, None] for one in best(step, width)] for _, step in scored),
            ]
    return reply


def llamacpp(fake, body):
    """A slot holds the KV of all but its last token, and is marked warm by a hit on another request's prompt."""
    prompt, slot = fake.prompt(body["prompt"]), max(0, body.get("id_slot", -1)) % fake.slots
    if len(prompt) >= fake.context:
        raise Refusal(400, f"request ({len(prompt)} tokens) exceeds the available context size ({fake.context} tokens)")
    held, warm = fake.caches.get(slot, ([], False))
    cached = fake.cached(prompt, [held]) if body.get("cache_prompt", True) and not fake.spend("evict") else 0
    forced = bool(body.get("logit_bias"))
    warm = cached > 0 and (warm or not (forced or prompt[:-1] == held))
    count = min(body["n_predict"], fake.context - len(prompt))
    masked = fake.eos_ids if body.get("ignore_eos") else ()
    tokens, steps = fake.decode(prompt, count, fake.eos_ids, body.get("repeat_penalty"), masked, warm)
    fake.caches[slot] = (prompt + tokens[:-1], warm)
    spell = fake.spell
    if forced:  # To a newline, for which the least likely token stands in.
        tokens, spell = [step.index(min(step)) for step in steps], lambda _: b"\n"

    def entry(token, step):
        return {"id": token, "bytes": list(fake.spell([token])), "logprob": max(step[token], -3.4028234663852886e38)}

    decoder, entries = codecs.getincrementaldecoder("utf-8")(), []
    for token, step in zip(tokens, steps, strict=True):
        try:
            decoder.decode(spell([token]))
        except UnicodeDecodeError:
            raise Refusal(500, "Failed to parse input at pos 0: \ufffd") from None
        if not decoder.getstate()[0]:
            top = [entry(one, step) for one in best(step, body.get("n_probs", 0))]
            entries.append(entry(token, step) | {"top_logprobs": top})
    reply = {
        "content": spell(tokens).decode(errors="replace"),
        "tokens": tokens if body.get("return_tokens") else [],
        "id_slot": slot,
        "tokens_predicted": len(tokens),
        "tokens_evaluated": len(prompt),
        "tokens_cached": len(prompt) + len(tokens) - 1,
        "truncated": len(prompt) + len(tokens) >= fake.context,
        "stop_type": "eos" if tokens and tokens[-1] in fake.eos_ids else "limit",
        "timings": {"cache_n": cached, "prompt_n": len(prompt) - cached},
    }
    if body.get("n_probs") and entries and fake.evidence == "logprobs":
        reply["completion_probabilities"] = entries
    return reply


STANDARD = {"/v1/completions": completions, "/v1/chat/completions": completions}
GENERATE = {
    "llamacpp": {"/completion": llamacpp},
    "vllm": STANDARD,
    "sglang": {"/generate": sglang, **STANDARD},
    "furiosa": STANDARD,
    "openai": STANDARD,
    "ollama": {"/api/generate": ollama, "/api/chat": ollama},
}


def info_pages(fake):
    card, pages = {"id": fake.model, "object": "model", "owned_by": fake.dialect}, {}
    if fake.dialect == "llamacpp":
        settings = {"default_generation_settings": {"n_ctx": fake.context}}
        pages["/props"] = {"build_info": "b0-fake", "total_slots": fake.slots, "model_path": fake.model} | settings
    elif fake.dialect == "vllm":
        card |= {"root": fake.model, "max_model_len": fake.context}
        pages["/version"] = {"version": "0.0-fake"}
    elif fake.dialect == "sglang":
        arguments = {"model_path": fake.model, "context_length": fake.context, "api_key": fake.key}
        pages["/get_server_info"] = arguments | {"version": "0.0-fake"}
    elif fake.dialect == "furiosa":
        card |= {"artifact_id": "a1", "max_model_len": fake.context}
        pages["/version"] = {"version": "0.0-fake", "furiosa-runtime": {"version": "0.1"}}
    loras = [{"id": name, "root": f"/adapters/{name}", "parent": card["id"]} for name in fake.adapters]
    return pages | {"/v1/models": {"object": "list", "data": [card, *loras]}}
