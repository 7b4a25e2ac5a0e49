"""Chats with tools: prompts, saved requests and streamed replies, a server's own rendering, and its parser."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from tests.cells import audit, cli, live_rows, load, plain_pass, requests_of
from tests.rl import write_log
from tests.routes.tiny_server import BYTES, tiny_server
from tests.tiny import EOS

TEMPLATE = (
    "{{ bos_token }}{% if tools %}T:{{ tools|map(attribute='function.name')|join(',') }}\n{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls or [] %}<call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments|tojson }}}\n</call>'
    "{% endfor %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}a:{{ mood }}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Add"}, {"type": "text", "text": "it"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "2"},
]
REQUEST = {"messages": MESSAGES, "tools": TOOLS, "chat_template_kwargs": {"mood": "calm"}, "temperature": 0}
RENDERED = '<s>T:add\nu:Add\nit\na:<call>\n{"name": "add", "arguments": {"a": 1}}\n</call>\nt:2\na:calm'


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("tools") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


def ids_of(model, text):
    return AutoTokenizer.from_pretrained(model).encode(text, add_special_tokens=False)


def reply(model, prompt=RENDERED, written=None, calls=()):
    """vLLM's reply with `return_token_ids`. The model decodes greedily, unless it is made to write `written`."""
    module, prompt_ids = load(model, torch.bfloat16), ids_of(model, prompt)
    tokens = [*ids_of(model, written), EOS] if written else []
    while len(tokens) < 16:
        tokens.append(int(plain_pass(module, prompt_ids + tokens)[0][-1].argmax()))
    rows = plain_pass(module, prompt_ids + tokens[:-1])[0][-len(tokens) :].float().log_softmax(-1)
    listed = [
        {"token": f"token_id:{token}", "logprob": float(row[token])} for token, row in zip(tokens, rows, strict=True)
    ]
    text = b"".join(BYTES.get(token, b"") for token in tokens).decode(errors="replace")
    message = {"role": "assistant", "content": None if calls else text, "tool_calls": list(calls)}
    choice = {
        "index": 0,
        "message": message,
        "token_ids": tokens,
        "logprobs": {"content": listed},
        "finish_reason": "length",
    }
    return {"choices": [choice], "prompt_token_ids": prompt_ids, "usage": {"completion_tokens": len(tokens)}}


def streamed(whole):
    """The same as server-sent events: a token a chunk, and a call's arguments a letter a chunk."""
    choice = whole["choices"][0]
    deltas = [{"delta": {"role": "assistant", "content": choice["message"]["content"] or ""}}]
    steps = zip(choice["token_ids"], choice["logprobs"]["content"], strict=True)
    deltas += [{"delta": {}, "token_ids": [token], "logprobs": {"content": [one]}} for token, one in steps]
    for index, call in enumerate(choice["message"]["tool_calls"]):
        pieces = [{"name": call["function"]["name"]}, *({"arguments": one} for one in call["function"]["arguments"])]
        deltas += [{"delta": {"tool_calls": [{"index": index, "function": one}]}} for one in pieces]
    chunks = [
        {"choices": [{"index": 0, "finish_reason": None, **one}]} for one in (*deltas, {"finish_reason": "length"})
    ]
    chunks[0]["prompt_token_ids"] = whole["prompt_token_ids"]
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def saved(model, tmp_path, answer, **changes):
    file = write_log(tmp_path / "log.jsonl", [{"request": REQUEST | changes, "reply": answer}])
    return audit(model, file=file, recorded=True)


def test_a_prompt_may_have_tools_calls_results_parts_and_options(model, tiny, tmp_path):
    file = write_log(tmp_path / "prompts.jsonl", [REQUEST])
    (request,) = requests_of(model, prompts=file, input=None, requests=1)
    assert list(request.ids) == ids_of(model, RENDERED)
    assert request.chat.body()["messages"][1]["tool_calls"] == [CALL]
    done = cli("plan", "-m", f"model={tiny()}", f"prompts={file}")
    assert done.returncode == 2 and "has no place for them" in done.stderr


@pytest.mark.parametrize("form", [lambda whole: whole, streamed, lambda whole: streamed(whole).split("\n\n")])
def test_a_saved_chat_is_audited_like_any_log(model, tmp_path, form):
    record = saved(model, tmp_path, form(reply(model)))
    assert (record["verdict"], record["evidence"]) == ("noise", ["top_logprobs"]), record["finding"]


def test_a_stream_that_was_cut_short_is_refused(model, tmp_path):
    file = write_log(tmp_path / "log.jsonl", [{"request": REQUEST, "reply": streamed(reply(model)).split("\n\n")[:5]}])
    done = cli("traces", file, f"model={model}", f"out={tmp_path / 'out'}")
    assert done.returncode == 2 and "line 1" in done.stderr and "cut short" in done.stderr


@pytest.mark.parametrize(
    ("prompt", "said"),
    [
        (RENDERED.removesuffix("a:calm"), "the generation prompt is lost"),
        (RENDERED.replace("T:add\n", ""), "the tool block is dropped"),
        (RENDERED.replace("Add\nit", str(MESSAGES[0]["content"])), "content is printed as a list"),
        ("<s>" + RENDERED, "a doubled BOS"),
        (RENDERED.removesuffix("calm"), "chat_template_kwargs is ignored"),
        (RENDERED.replace("t:2", "u:2"), "'t' became 'u'"),
    ],
)
@pytest.mark.slow(inline=True)
def test_a_servers_other_rendering_is_shown_and_named(model, tmp_path, prompt, said):
    file = write_log(tmp_path / "log.jsonl", [{"request": REQUEST, "reply": reply(model, prompt)}])
    assert cli("traces", file, f"model={model}", f"out={tmp_path / 'out'}").returncode == 1
    (row,) = live_rows(tmp_path / "out")
    assert (row["cause"], row["stage"]) == ("prompt_ids", "input") and said in row["finding"]
    shown = row["requests"][0]["cause"]["parameters"]
    assert (shown["ours"], shown["theirs"]) == (RENDERED, prompt)
    assert "The two renderings" in (tmp_path / "out" / "audit.md").read_text()


WRITTEN = '<call>\n{"name": "add", "arguments": {"a": "007"}}\n</call>'


@pytest.mark.parametrize(
    ("written", "arguments", "said"),
    [
        (WRITTEN, '{"a":"007"}', None),
        (WRITTEN, '{"a": 7}', "where the model wrote"),
        (WRITTEN, None, "and the reply does not have it"),
        (WRITTEN.replace('"}}', '"}'), None, "The model itself wrote"),
        ('I would send {"name": "add", "arguments": {}}', None, None),
    ],
)
@pytest.mark.parametrize("form", [lambda whole: whole, streamed])
def test_a_parsers_fault_is_told_from_the_models(model, tmp_path, form, written, arguments, said):
    calls = [{"function": {"name": "add", "arguments": arguments}}] * bool(arguments)
    record = saved(model, tmp_path, form(reply(model, written=written, calls=calls)), temperature=1, min_p=0.01)
    is_parsers = bool(said) and "The model itself" not in said
    assert (record["verdict"], record["cause"]) == (("drift", "tool_parser") if is_parsers else ("noise", None))
    assert (said or "") in record["finding"] and (record["stage"] == "parser") == is_parsers


@pytest.mark.parametrize("drops_tools", [False, True])
def test_the_front_end_probe_sends_conversations_with_tools(model, drops_tools):
    tokenizer = AutoTokenizer.from_pretrained(model)
    with tiny_server(model, "vllm") as server:

        def render(messages):
            for message in messages:
                content = message["content"]
                message["content"] = content if isinstance(content, str) else content[0]["text"]
                for call in message.get("tool_calls", ()):
                    call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            tools = None if drops_tools else server.requests[-1].get("tools")
            return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False)

        server.render = render
        record = audit(model, server="vllm", server_url=server.url, probes=("front_end",), requests=1, input=20)
    assert sum("tools" in body for body in server.requests) == 2
    assert record["verdict"] == ("drift" if drops_tools else "noise"), record["finding"]
    assert ("the tool block is dropped" in record["finding"]) == drops_tools
