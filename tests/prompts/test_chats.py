"""Ids that a chat template made are sent to a chat-only server as the messages that they came from."""

import pytest
from transformers import AutoTokenizer

from driftmatrix.chat import Chat
from driftmatrix.checkpoint.locate import locate
from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.prompts.chats import as_chat
from driftmatrix.trace import Request
from tests.cells import SMOLLM2

ASK, ANSWER, SYSTEM = ("user", "Name a river.\nJust one."), ("assistant", "The Po."), ("system", "Be brief")


@pytest.fixture(scope="module")
def tokenizers():
    checkpoint = locate(SMOLLM2)
    return Tokenizer(checkpoint), AutoTokenizer.from_pretrained(checkpoint.folder)


def ids_of(stock, messages):
    chat = [{"role": role, "content": text} for role, text in messages]
    return tuple(stock.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


@pytest.mark.parametrize("messages", [(ASK,), (SYSTEM, ASK), (ASK, ANSWER, ASK), (SYSTEM, *(ASK, ANSWER) * 3, ASK)])
def test_a_chats_ids_give_its_messages_back(tokenizers, messages):
    """SmolLM2's template adds a system prompt of its own, which must not become one of the messages."""
    ours, stock = tokenizers
    chat = as_chat(Request("logged", ids_of(stock, messages), 1), "unused", ours, None)
    assert (chat.chat, chat.ids) == (Chat.of_turns(*messages), ids_of(stock, messages))


@pytest.mark.parametrize("kept", [slice(-1), slice(1, None), slice(5, 12)])
def test_other_ids_become_what_the_user_says(tokenizers, kept):
    ours, stock = tokenizers
    chat = as_chat(Request("cut", ids_of(stock, [ASK])[kept], 1), "Its text", ours, None)
    assert (chat.chat, chat.ids) == (Chat.of_turns(("user", "Its text")), ids_of(stock, [("user", "Its text")]))
