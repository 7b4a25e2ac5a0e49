"""llama.cpp's llama-server. A request may take several calls, so it keeps one slot, and that slot's KV, throughout."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

from driftmatrix.routes.http.adapters import Adapters, ServedAdapter
from driftmatrix.routes.http.client import Body, Budget, Endpoint
from driftmatrix.routes.http.fields import dig, id_list, optional, pick, required
from driftmatrix.routes.http.llamacpp_decode import GREEDY, CacheLost, SlotDecode
from driftmatrix.routes.http.reply import Ask, Form, Reply
from driftmatrix.routes.http.server import Server


class LlamaCpp(Server):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._slots: int | None = None  # 0 where /props is hidden.
        self._taken: set[int] = set()
        self._last_prompt: dict[int, tuple[int, ...]] = {}
        self._freed = threading.Condition()

    def generate(self, ask: Ask, budget: Budget) -> Reply:
        with self._slot(ask, budget) as slot:
            for _ in range(self.endpoint.retries):
                try:
                    return SlotDecode(self.client, ask, slot, budget).reply()
                except CacheLost:
                    budget.retries += 1
            return SlotDecode(self.client, ask, slot, budget).reply()

    def _through_front(self, ask: Ask, form: Form, budget: Budget) -> Reply:
        """llama.cpp renders and tokenizes on request, so the prompt's ids are known without decoding anything."""
        text = ask.text
        if form == "chat":
            chat = ask.chat_fields | ask.template_options
            text = required(self.client.post("/apply-template", lambda: chat, budget), "prompt", str)
        body = {"content": text, "add_special": True, "parse_special": True}  # as its completions and chats do
        ids = id_list(self.client.post("/tokenize", lambda: body, budget), "tokens") or ()
        return Reply(None, "", None, 0, len(ids), ids)

    def picture_fields(self, ask: Ask) -> Body:
        sampling = {"samplers": ["temperature", "top_k", "top_p"], **ask.sampling(no_top_k=0)} if ask.sampler else {}
        return {**GREEDY, **sampling, **self.own_logprobs, "cache_prompt": True}

    def _adapters(self, budget: Budget) -> Adapters:
        """A request that lists adapters gets only those. One that was loaded with a scale keeps it."""
        listed, loaded, off = self.info("/lora-adapters", budget), [], []
        for one in listed if isinstance(listed, list) else []:
            path, number, scale = required(one, "path", str), required(one, "id", int), dig(one, "scale")
            fields = {"lora": [{"id": number, "scale": scale or 1}]}
            loaded.append(ServedAdapter(PurePosixPath(path).stem, fields, path, is_on=bool(scale)))
            off.append({"id": number, "scale": 0})
        return Adapters(ServedAdapter(None, {"lora": off}), tuple(loaded), by_request=False)

    def facts(self, budget: Budget) -> dict[str, str]:
        card = pick(self.model_card(budget), model="id", vocab="meta.n_vocab", weight_bytes="meta.size")
        props = self.info("/props", budget)
        return card | pick(
            props, version="build_info", slots="total_slots", context="default_generation_settings.n_ctx"
        )

    @contextmanager
    def _slot(self, ask: Ask, budget: Budget) -> Iterator[int | None]:
        """A slot that no other thread will use, if possible the one that last saw this prompt. None: any slot."""
        if self._slots is None:
            self._slots = max(0, optional(self.info("/props", budget), "total_slots", int) or 0)
        if not (slots := self._slots):
            yield None
            return
        with self._freed:
            if not self._freed.wait_for(lambda: len(self._taken) < slots, budget.seconds_left):
                raise self.client.timed_out()
            free = [slot for slot in range(min(slots, len(self._last_prompt) + 1)) if slot not in self._taken]
            # This prompt's slot, else an unused one, so that other prompts stay cached.
            slot = min(free, key=lambda slot: (self._last_prompt.get(slot) != ask.ids, slot in self._last_prompt))
            self._taken.add(slot)
            self._last_prompt[slot] = ask.ids
        try:
            yield slot
        finally:
            with self._freed:
                self._taken.remove(slot)
                self._freed.notify()
