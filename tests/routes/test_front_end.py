"""Servers that take only text or chats, and the probe of a server's own tokenizer and template."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from tests.cells import SMOLLM2, audit, cli, load
from tests.llama_server import serving
from tests.routes.tiny_server import BYTES, audited, engine_of, tiny_server
from tests.tiny import BOS, EOS

PROBED = {"probes": ("front_end",), "requests": 1}


@pytest.fixture(scope="module")
def speaker(tmp_path_factory, tiny):
    """The tiny Llama, with a head that prefers ASCII, so that its output can be told from its text."""
    module, folder = load(tiny(), torch.bfloat16), tmp_path_factory.mktemp("ascii")
    unspoken = [token for token in range(module.config.vocab_size) if not BYTES.get(token, b"\xff").isascii()]
    module.lm_head.weight.data[unspoken] = 0
    module.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny()).save_pretrained(folder)
    return lambda: str(folder)


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    ("dialect", "takes", "said"),
    [
        ("ollama", ("text",), "sent as text"),
        ("openai", ("text", "chat"), "sent as text"),
        ("openai", ("chat",), "only chats"),
    ],
)
def test_a_server_without_ids_is_audited_on_its_logprobs(speaker, dialect, takes, said):
    with tiny_server(speaker(), dialect, takes=takes) as server:
        good = audited(speaker, server)
        server.engine = engine_of(speaker(), 500.0)
        bad = audited(speaker, server, requests=1)
    assert (good["verdict"], good["evidence"], said in good["finding"]) == ("noise", ["top_logprobs"], True)
    assert bad["verdict"] == "drift"


def test_text_that_the_server_counts_otherwise_is_a_changed_prompt(speaker):
    with tiny_server(speaker(), "ollama", bos=BOS) as server:
        record = audited(speaker, server, requests=1)
    assert (record["verdict"], record["stage"], record["cause"]) == ("drift", "input", "prompt_ids")


def test_tokens_that_their_bytes_do_not_settle_are_not_guessed(tiny, fake):
    with fake("ollama") as server:  # its output is mostly parts of characters
        record = audited(tiny, server, eos="stop")
    unsettled = [one for one in record["requests"] if "None was guessed" in one["finding"]]
    assert unsettled
    assert all((one["evidence"], one["live"]["ids"]) == (["text"], []) for one in unsettled)
    assert record["verdict"] in ("noise", "inconclusive")


def test_a_server_that_stops_on_a_token_that_it_does_not_name_is_not_drift(speaker):
    with tiny_server(speaker(), "ollama") as server:
        server.eos_ids = (EOS, audited(speaker, server, requests=1)["requests"][0]["live"]["ids"][5])
        record = audited(speaker, server, eos="stop", requests=1)
    assert (record["verdict"], "an end token of its own" in record["finding"]) == ("inconclusive", True)


def test_a_cache_fault_is_not_blamed_on_the_front_end(speaker):
    with tiny_server(speaker(), "openai", warm_engine=engine_of(speaker(), 500.0), block=8) as server:
        assert audited(speaker, server, **PROBED)["stage"] != "input"


def test_a_template_that_thinks_by_default_is_expected_to_where_it_cannot_be_told_not_to(speaker, tmp_path):
    model = shutil.copytree(speaker(), tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("if enable_thinking", "if enable_thinking is not false"))
    with tiny_server(model, "openai", takes=("chat",)) as server:
        assert audited(lambda: str(model), server, requests=1)["verdict"] == "noise"


def test_a_server_that_takes_nothing_is_not_blamed_on_its_address(tiny, fake):
    with fake("openai", takes=()) as server:
        record = audited(tiny, server)
    assert (record["verdict"], "no text and no chat messages either" in record["finding"]) == ("error", True)


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "furiosa", "openai", "ollama"])
def test_a_true_front_end_passes(speaker, dialect):
    with tiny_server(speaker(), dialect) as server:
        record = audited(speaker, server, **PROBED)
    assert (record["verdict"], record["probes"][0]["verdict"]) == ("noise", "noise"), record["probes"]


def faulty(server, fault):
    encode, render = server.encode, server.render
    if fault.endswith("BOS"):
        server.encode = lambda text: [BOS, *encode(text)] if "doubled" in fault else encode(text)[1:]
    elif fault == "thinking is left on":
        server.render = lambda chat: render(chat) + encode("<think>")[1:]
    elif fault == "Be brief":
        server.render = lambda chat: render([{"role": "system", "content": fault}, *chat])
    else:
        server.render = lambda chat: encode(f"[INST]{chat[0]['content']}[/INST]")


@pytest.mark.parametrize("fault", ["doubled BOS", "missing BOS", "thinking is left on", "Be brief", "[INST]"])
@pytest.mark.parametrize("shows", ["ids", "count", "logprobs"])
def test_a_wrong_front_end_is_drift_at_the_input(speaker, fault, shows):
    tamper = (lambda reply: reply["usage"].pop("prompt_tokens")) if shows == "logprobs" else None
    with tiny_server(speaker(), "vllm" if shows == "ids" else "openai", tamper=tamper) as server:
        faulty(server, fault)
        record = audited(speaker, server, **PROBED)
    assert (record["verdict"], record["stage"], record["cause"]) == ("drift", "input", "prompt_ids"), record["probes"]
    if shows == "ids" or fault not in ("Be brief", "[INST]"):  # only ids can show words of the server's own
        assert fault in record["finding"]


@pytest.mark.llama
def test_a_real_llama_server_has_the_models_front_end_until_it_is_given_another_template():
    keys = {"server": "llamacpp", "input": 16, **PROBED}
    with serving("q8_0") as url:
        record = audit(SMOLLM2, server_url=url, **keys)
    assert (record["verdict"], record["probes"][0]["verdict"]) == ("noise", "noise"), record["probes"]
    assert "text, chat, parts, ids" in record["probes"][0]["answer"]
    with serving("q8_0", flags=("--chat-template", "chatml")) as url:
        record = audit(SMOLLM2, server_url=url, **keys)
    assert (record["stage"], "default system prompt is left out" in record["finding"]) == ("input", True)


@pytest.mark.slow
def test_a_server_that_tokenizes_ids_again_is_shown_by_ids_that_do_not_survive_it(tiny):
    model, tokenizer = tiny(vocab_size=49152, num_hidden_layers=1), AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.save_pretrained(model)
    own = {"piece": lambda token: tokenizer.decode([token]).encode(), "eos_ids": ()}
    with tiny_server(model, "vllm", retokenize=lambda ids: tokenizer.encode(tokenizer.decode(ids)), **own) as server:
        keys = {"server": "vllm", "server_url": server.url, "input": 20, "requests": 1}
        assert audit(model, **keys)["verdict"] == "noise"
        record = audit(model, probes=("front_end",), **keys)
    assert (record["stage"], "turns ids into text and tokenizes that" in record["finding"]) == ("input", True)


@pytest.mark.slow(inline=True)
def test_the_reproducer_of_a_chat_only_server_sends_the_chat_that_failed(speaker, tmp_path):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Name a river"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    ids = AutoTokenizer.from_pretrained(speaker()).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    wrong = {"warm_engine": engine_of(speaker(), 500.0), "warm_when": lambda _fake, prompt, _cached: prompt == ids}
    with tiny_server(speaker(), "openai", takes=("chat",), **wrong) as server:
        keys = [f"model={speaker()}", "server=openai", f"server.url={server.url}", "output=16", "probes=[]"]
        assert cli("-m", *keys, "prompts=chats.jsonl", "requests=1", "out=run", cwd=tmp_path).returncode == 1
        done = cli("repro", "run", "reruns=2", "out=bug", cwd=tmp_path)
    assert "fails the same way" in done.stderr.partition("Rerun 2")[0], done.stderr
    assert json.loads((tmp_path / "bug" / "repro.json").read_text())["prompt_ids"] == ids


@pytest.mark.llama
def test_a_real_server_that_follows_tokenizer_json_where_transformers_does_not_is_healthy(tmp_path):
    """Before a digit, tokenizer.json makes one token of two line breaks, and the class in transformers makes two."""
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"text": "The rules are these.\n\n1. Be kind.\n\n2. Be brief."}))
    with serving("q8_0") as url:
        keys = {"prompts": str(tmp_path / "prompts.jsonl"), "input": None, "requests": 1, "probes": "auto"}
        record = audit(SMOLLM2, server="llamacpp", server_url=url, **keys)
    assert [one["verdict"] for one in record["probes"] if one["probe"] == "front_end"] == ["noise"], record["finding"]
