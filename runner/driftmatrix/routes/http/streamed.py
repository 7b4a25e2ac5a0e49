"""Joins the chunks of a streamed reply into the one reply that the server would have given without streaming."""

import json
from typing import Any

from driftmatrix.errors import RouteError

_GROWING = ("text", "content", "reasoning", "reasoning_content", "arguments")
"""The texts of which each chunk holds the next piece."""


def joined(reply: Any) -> Any:
    """`reply` may be a list of chunks, or the text of the server-sent events. Anything else is returned as it is."""
    if not isinstance(reply, str | list):
        return reply
    events = reply.replace("\r\n", "\n").split("\n") if isinstance(reply, str) else reply
    whole: dict[str, Any] = {}
    for number, event in enumerate(events, 1):
        if isinstance(event, str):
            data = event.strip().removeprefix("data:").strip()
            if not data.startswith("{"):
                continue
            try:
                event = json.loads(data)
            except ValueError:
                raise RouteError(f"event {number} of the streamed reply is not whole JSON.") from None
        if not isinstance(event, dict) or not isinstance(choices := event.get("choices", []), list):
            raise RouteError(f"chunk {number} of the streamed reply is not one of OpenAI's API.")
        if event.get("error") or any(not isinstance(one, dict) or one.get("index") for one in choices):
            raise RouteError(f"chunk {number} of the streamed reply holds an error, or a second choice.")
        _merge(whole, {**event, "choices": choices[0] if choices else None})
    choice = whole.get("choices") or {}
    if not choice.get("finish_reason"):
        raise RouteError("the streamed reply ends before its finish_reason, so it was cut short.")
    if "delta" in choice:
        choice["message"] = choice.pop("delta")
    listed = choice.get("token_ids") or (choice.get("logprobs") or {}).get("content")
    counted = {"usage": {"completion_tokens": len(listed)}} if listed else {}
    return {**counted, **whole, "choices": [choice]}


def _merge(whole: dict[str, Any], chunk: dict[str, Any]) -> None:
    for key, value in chunk.items():
        known = whole.get(key)
        if key == "tool_calls" and isinstance(value, list):
            calls = whole.setdefault(key, [])
            for call in (call for call in value if isinstance(call, dict)):
                same = next((one for one in calls if one.get("index") == call.get("index", -1)), None)
                if same is None:
                    calls.append(same := {})
                _merge(same, call)
        elif isinstance(value, dict):
            _merge(known if isinstance(known, dict) else whole.setdefault(key, {}), value)
        elif type(known) is type(value) and (
            (isinstance(value, list) and key != "prompt_token_ids") or key in _GROWING
        ):
            whole[key] = known + value if value is not None else known
        elif value is not None and (value or key not in whole):
            whole[key] = value
