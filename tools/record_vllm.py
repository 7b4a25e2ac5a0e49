"""Records what a real vLLM answers to the dialect's requests: `python -m tools.record_vllm URL`.

The server must be new, and serve tests/quantized/checkpoints/source in FP32 under the name `tiny`, with
`--enable-prompt-tokens-details --block-size 16`.
"""

import json
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from driftmatrix.chat import Chat
from driftmatrix.routes.http import Ask, Endpoint, connect

OUT = Path(__file__).parents[1] / "tests/routes/http/makers/vllm_replies.json"
TEXT = "The river rose all night, and by morning"
IDS = (256, *range(60, 99))


def record(url):
    calls, ask = [], Ask(IDS, 16, frozenset({257}), False, 260, text=TEXT, chat=Chat.of_turns(("user", TEXT)))
    with closing(connect("vllm", Endpoint(url, logprobs=5))) as server:
        post = server.client.post

        def recorded(path, body, budget):
            sent = body()
            calls.append({"path": path, "request": sent, "reply": post(path, lambda: sent, budget)})
            return calls[-1]["reply"]

        server.client.post = recorded
        cold = server.complete(ask)
        for _ in range(2):
            server.complete(replace(ask, count=2, use_cache=True))
        server.complete(replace(ask, stop_at_eos=True, eos_ids=frozenset({cold.tokens[2]})))
        for form in ("text", "chat"):
            server.through_front(replace(ask, count=1), form)
        return {"version": server.describe()["version"], "calls": calls}


if __name__ == "__main__":
    OUT.write_text(json.dumps(record(sys.argv[1])) + "\n")
