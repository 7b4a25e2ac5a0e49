"""Keys that would change the prompt in the program they were written for. They are refused, never dropped."""

import reprlib

from driftmatrix.errors import InputError
from driftmatrix.prompts.fields import Fields

_RENDER = "Give the rendered text as prompt."
_PICTURES = "Put each picture into messages, as a part of type image_url."
_ADDITIONS = (
    *("tools", "functions", "documents", "history", "chat_history", "prefix", "suffix", "instruction", "instructions"),
    *("chat_template", "reasoning_effort", "truncate_prompt_tokens", "previous_response_id"),
)
_MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos", "multi_modal_data", "prompt_embeds")
_SWITCHES = {"add_generation_prompt": "true", "continue_final_message": "false", "add_special_tokens": "true"}
"""The value of each under which a text or a conversation is sent as it is here."""
_THINKING = ("enable_thinking", "chat_template_kwargs")
_BESIDE_A_LIST = (
    *("template", "prompt_template", "prompt_prefix", "prompt_suffix"),
    *("context", "few_shot", "attention_mask"),
)
_BESIDE_A_TASK = ("choices", "options", "passage", "option_a")
_OFF = ("false", "0", "none", "[]", "{}", "{'enable_thinking': false}", '{"enable_thinking": false}')

_IN_ANY_ENTRY = frozenset((*_ADDITIONS, *_MEDIA, *_SWITCHES, *_THINKING))
UNSUPPORTED_KEYS = _IN_ANY_ENTRY | {*_BESIDE_A_TASK, "a", "b"}


def check_entry(fields: Fields, text: str = "", chat: bool = False) -> None:
    """`text` is the entry's text prompt: a value that it already holds was rendered into it, and is not lost."""
    for key, value in fields.items():
        if key not in _IN_ANY_ENTRY:
            continue
        spelt = str(value).strip().lower()
        if key in _SWITCHES:
            # A chat template adds the special tokens itself, and the other two switches apply only to it.
            if chat == (key == "add_special_tokens") or (spelt in _OFF) == (_SWITCHES[key] == "false"):
                continue
        elif spelt in _OFF or (isinstance(value, str) and value in text):
            continue
        if key in _THINKING:
            raise _refusal(key, value, "Remove it; thinking=true turns thinking on.")
        raise _refusal(
            key,
            value,
            _PICTURES if "image" in key else "Only text and pictures are audited." if key in _MEDIA else _RENDER,
        )


def check_task(fields: Fields) -> None:
    """A question that comes with choices or a passage is not whole without them, and has no one layout."""
    for key in (*_BESIDE_A_TASK, *(("a",) if "b" in fields else ())):
        if key in fields:
            raise _refusal(key, fields[key], _RENDER)


def check_beside_list(fields: Fields) -> None:
    """`fields` stand beside `prompts`, and so would apply to every prompt."""
    check_entry({key: value for key, value in fields.items() if key != "add_special_tokens"}, chat=True)
    check_entry({key: value for key, value in fields.items() if key == "add_special_tokens"})
    for key in _BESIDE_A_LIST:
        if key in fields and not isinstance(fields[key], int):  # a number, such as a context length, is a setting
            raise _refusal(key, fields[key], "Put it into each prompt, or remove it.")


def _refusal(key: str, value: object, mend: str) -> InputError:
    return InputError(f"{key} is {reprlib.repr(value)}, which would change the prompt and is not read. {mend}")
