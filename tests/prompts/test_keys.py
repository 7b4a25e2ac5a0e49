import json

import pytest

from driftmatrix.prompts.files import Prompt

USER = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief"}


@pytest.mark.parametrize("key", ["system", "system_prompt", "systemMessage"])
@pytest.mark.parametrize("entry", [{"prompt": "Hi"}, {"question": "Hi"}, {"messages": [SYSTEM, USER]}])
def test_a_system_text_is_kept_in_an_entry_and_beside_the_list(read, key, entry):
    assert read(".json", json.dumps({key: "Be brief", **entry}))[0].messages == (SYSTEM, USER)
    prompts = read(".json", json.dumps({"prompts": ["Hi", [USER], entry], key: "Be brief"}))
    assert [prompt.messages for prompt in prompts] == [(SYSTEM, USER)] * 3


@pytest.mark.parametrize(
    ("entry", "rows"),
    [
        ({"input_ids": [0, 0, 5, 0, 6], "attention_mask": [0, 0, 1, 1, 1]}, [(5, 0, 6)]),
        ({"input_ids": [[5, 6, 2]], "attention_mask": [[True, True, False]]}, [(5, 6)]),
        ({"name": "b", "input_ids": [[2, 5], [7, 8]], "attention_mask": [[0, 1], [1, 1]]}, [(5,), (7, 8)]),
        ({"input_ids": [[5], [7, 8]]}, [(5,), (7, 8)]),
    ],
)
def test_pads_are_not_part_of_a_prompt(read, entry, rows):
    assert [prompt.ids for prompt in read(".json", json.dumps(entry))] == rows


def test_a_table_has_masks_too(read):
    assert read(".csv", "input_ids,attention_mask\n[2 5 6],[0 1 1]")[0].ids == (5, 6)


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "not one run of 1s"),
        ({"input_ids": [1, 2], "attention_mask": [0, 0]}, "not one run of 1s"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 1]}, "3 ids, but attention_mask has 2"),
        ({"input_ids": [[0, 2], [3, 4]]}, "pads cannot be told"),
        ({"prompts": [[0, 2]], "attention_mask": [[0, 1]]}, "beside prompts, attention_mask"),
        ({"prompts": [[1, 2]], "system": "a"}, "cannot be put before the token ids"),
        ({"prompts": [{"prompt": "Hi", "system": "b"}], "system_prompt": "a"}, "has its own system"),
        ({"prompt": "Hi", "system": "a", "system_prompt": "b"}, "different system texts"),
        ({"prompts": ["Hi"], "template": "Q: {}"}, "beside prompts, template is 'Q: {}'"),
        ({"prompts": ["Hi"], "tools": [{"name": "f"}]}, "beside prompts, tools"),
        ({"prompt": "def f(", "suffix": "return"}, "suffix is 'return'"),
        ({"prompt": "Hi", "instruction": "Use French"}, "instruction is 'Use French'"),
        ({"prompt": "Hi", "add_special_tokens": False}, "add_special_tokens is False"),
        ({"prompt": "Hi", "images": ["cat.png"]}, "Put each picture into messages"),
        ({"instruction": "Go on", "history": [["a", "b"]]}, "history is"),
        ({"question": "Which?", "choices": ["a", "b"]}, "choices is"),
        ({"question": "Who?", "text": "A passage"}, "has both question and text"),
        ({"prompt": "Other", "messages": [USER]}, "has both prompt and messages"),
        ({"messages": [USER], "continue_final_message": True}, "continue_final_message is True"),
        ({"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": True}}, "thinking=true"),
        ({"messages": [USER, {"role": "assistant", "content": "H", "prefix": True}]}, "message 2 has prefix"),
        ({"custom_id": "a", "body": {"prompt": "Hi", "tools": [{"name": "f"}]}}, "tools is"),
        ({"data": ["A turn, or a prompt?", "Another"]}, "no prompt among the keys"),
    ],
)
def test_a_key_that_would_change_the_prompt_is_never_dropped(refusal, value, said):
    assert said in refusal(".json", json.dumps(value))


@pytest.mark.parametrize(
    "beside",
    [
        {"system_prompt": "Be brief"},
        {"instruction": "Name a river", "question": "Which?"},
        {"add_special_tokens": True, "add_generation_prompt": False, "tools": [], "temperature": 0.5},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_a_key_that_changes_nothing_leaves_the_text_as_it_is(read, beside):
    text = "<|system|>Be brief<|user|>Name a river"
    assert read(".json", json.dumps({"prompt": text, **beside})) == [Prompt("prompt 1", text=text)]
