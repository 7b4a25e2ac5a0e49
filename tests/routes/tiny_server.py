"""A fake server with a tiny model, its tokenizer and its template behind it, all run by stock transformers."""

import torch
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.cells import audit, load, plain_pass
from tests.fakes import fake_server
from tests.tiny import EOS

_SPELLING = bytes_to_unicode()
BYTES = {token: bytes([byte]) for token, byte in enumerate(sorted(_SPELLING, key=_SPELLING.get))}
"""What the tiny tokenizer's ids stand for."""


def engine_of(model, theta=None, temperature=1.0, dtype=torch.bfloat16):
    module = load(model, dtype, **{"rope_parameters": {"rope_type": "default", "rope_theta": theta}} if theta else {})
    return lambda ids: (plain_pass(module, ids)[0][-1].float() / temperature).tolist()


def as_text(message):
    """Real servers join a message's parts for a template that reads text."""
    content = message.get("content") or ""
    return {**message, "content": content if isinstance(content, str) else "\n".join(one["text"] for one in content)}


def tiny_server(folder, dialect, theta=None, temperature=1.0, dtype=torch.bfloat16, **switches):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    own = {
        "piece": lambda token: BYTES.get(token, b""),
        "encode": tokenizer.encode,
        "render": lambda chat: tokenizer.apply_chat_template(
            list(map(as_text, chat)), add_generation_prompt=True, return_dict=False
        ),
        "eos_ids": (EOS,),
    }
    return fake_server(dialect, engine_of(folder, theta, temperature, dtype), **own | switches)


def audited(tiny, server, **keys):
    return audit(tiny(), server=server.dialect, server_url=server.url, **{"input": 20, **keys})
