"""Loopback fakes of the server dialects. They share no code with the adapters that they test.

with fake_server("vllm", engine, short=1) as fake:
    ...  # fake.url, fake.requests, fake.peak
"""

import json
import math
import random
import select
import threading
from collections.abc import Callable, Collection
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate, takewhile
from operator import eq

from tests.routes.http.fake_dialects import GENERATE, Refusal, error_body, info_pages


def logprobs_of(logits, temperature):
    largest = max(logits)
    scaled = [(logit - largest) / temperature for logit in logits]
    total = math.log(sum(map(math.exp, scaled)))
    return [value - total for value in scaled]


@dataclass
class Fake:
    """Switches may be changed while the fake runs. `engine(ids)` gives next-token logits, for one thread at a time."""

    dialect: str
    engine: Callable
    eos_ids: Collection = (2,)
    piece: Callable = lambda token: f" t{token}".encode()  # A token's bytes. End tokens have none.
    context: int = 4096
    slots: int = 8
    model: str = "/models/tiny"

    short: int = 0  # Return this many tokens too few.
    bos: int | None = None  # Put this id before the prompt.
    tempered: float = 1.0  # Logprobs are taken after this temperature, whichever the request asks for.
    penalty: float = 1.0  # A repetition penalty that no request can turn off. Logprobs stay raw.
    default_penalty: float = 1.0  # One that applies unless the request sets its own.
    warm_engine: Callable | None = None  # Stands in for `engine` after a prefix-cache hit.
    warm_when: Callable = lambda fake, prompt, cached: cached > 0  # Or whenever this says so. Not for llama.cpp.
    block: int = 1  # The prefix cache holds whole blocks of this many tokens.
    takes: Collection = ("ids", "text", "chat")  # The forms of a prompt that it accepts.
    encode: Callable | None = None  # Its tokenizer, from text to ids.
    render: Callable | None = None  # Its chat template, from messages to ids.
    retokenize: Callable | None = None  # What it does to a prompt of ids.
    speculative: bool = False  # furiosa-llm then refuses logprobs.
    evidence: str = "logprobs"  # Or "ids", or "text". llama.cpp always has ids; "openai" has them only in logprobs.
    evict: int = 0  # llama.cpp: lose the slot's KV before this many of the calls that want it.
    tamper: Callable | None = None  # Edits each generated reply in place, or returns bytes to send in its stead.
    busy: int = 0  # Answer this many generation calls with `busy_status`.
    busy_status: int = 503
    retry_after: str | None = "0"
    drop: int = 0  # Close the connection on this many generation calls.
    hang: bool = False
    refusal_seconds: float = 0  # How long a refusal takes to arrive, as behind a queue.
    gather: int = 0  # Hold generation calls, for up to 5 s, until this many have been in flight together.
    key: str | None = None  # Required as a bearer token. The refusal echoes what was sent.
    info: bool = True  # False: a proxy that passes on nothing but generation.
    adapters: Collection = ()  # Names of LoRA adapters to list beside the model, as vLLM and SGLang do.

    url: str = ""
    requests: list = field(default_factory=list)  # Bodies of generation calls, as they came.
    peak: int = 0  # Most generation calls in flight together.
    cancelled: int = 0  # Calls whose client left before the reply.

    def __post_init__(self):
        self.caches, self.sampling, self.random = {}, {}, random.Random(0)
        self.in_flight = 0
        self.changed = threading.Condition()
        self.computing = threading.Lock()
        self.stopped = threading.Event()

    def prompt(self, given):
        form = "text" if isinstance(given, str) else "chat" if given and isinstance(given[0], dict) else "ids"
        to_ids = {"ids": self.retokenize or list, "text": self.encode, "chat": self.render}[form]
        if not (given and to_ids and form in self.takes):
            raise Refusal(400, f"the prompt must be one of {self.takes}")
        return ([] if self.bos is None else [self.bos]) + to_ids(given)

    def cached(self, prompt, held):
        """Tokens that need no prefill. The last is always computed, for its logits."""
        shared = max((len(list(takewhile(bool, map(eq, prompt[:-1], ids)))) for ids in held), default=0)
        return shared // self.block * self.block

    def decode(self, prompt, count, stops, penalty=None, masked=(), warm=False):
        """The tokens, and for each the logprobs of the whole vocabulary."""
        engine = (warm and self.warm_engine) or self.engine
        penalty = self.penalty * (penalty or self.default_penalty)
        tokens, steps = [], []
        while len(tokens) < count - self.short and not (tokens and tokens[-1] in stops):
            logits = list(engine(prompt + tokens))
            steps.append(logprobs_of(logits, self.tempered))
            for seen in set(prompt + tokens):
                logits[seen] *= 1 / penalty if logits[seen] > 0 else penalty
            for token in masked:
                logits[token] = -math.inf
            tokens.append(self.choose(logits))
        return tokens, steps

    def scored(self, prompt, start):
        """Each token of the prompt after the one at `start`, with the logprobs that it had."""
        return [(prompt[at], logprobs_of(self.engine(prompt[:at]), 1.0)) for at in range(start + 1, len(prompt))]

    def choose(self, logits):
        """A token, as the request that is being answered asks for it."""
        order = sorted(range(len(logits)), key=lambda token: -logits[token])
        if not (temperature := self.sampling.get("temperature")):
            return order[0]
        order = order[: max(self.sampling.get("top_k", 0), 0) or None]
        chances = [math.exp(value) for value in logprobs_of([logits[token] for token in order], temperature)]
        kept = 1 + sum(total < self.sampling.get("top_p", 1) for total in accumulate(chances[:-1]))
        return self.random.choices(order[:kept], chances[:kept])[0]

    def spell(self, tokens):
        return b"".join(self.piece(token) for token in tokens if token not in self.eos_ids)

    def answer(self, path, authorization, body, has_left):
        """The reply to one call, or None to drop the connection."""
        if self.key and authorization != f"Bearer {self.key}":
            raise Refusal(401, f"Invalid API key: {authorization}")
        if body is None and self.info and path in info_pages(self):
            return info_pages(self)[path]
        if body is None or path not in GENERATE[self.dialect]:
            raise Refusal(404, "Not Found")
        with self.counted(body):
            if self.hang:
                self.stopped.wait(60)
                return None
            with self.computing:
                if self.spend("drop"):
                    return None
                if self.spend("busy"):
                    raise Refusal(self.busy_status, "Loading model")
                self.sampling = body.get("sampling_params", body)
                reply = GENERATE[self.dialect][path](self, body)
                self.cancelled += has_left()
            replaced = self.tamper and self.tamper(reply)
            return replaced if isinstance(replaced, bytes) else reply

    def spend(self, switch):
        left = getattr(self, switch)
        setattr(self, switch, max(0, left - 1))
        return left > 0

    @contextmanager
    def counted(self, body):
        with self.changed:
            self.requests.append(body)
            self.in_flight += 1
            self.peak = max(self.peak, self.in_flight)
            self.changed.notify_all()
            if not self.changed.wait_for(lambda: self.peak >= self.gather, 5):
                self.gather = 0
        try:
            yield
        finally:
            with self.changed:
                self.in_flight -= 1


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.respond(None)

    def do_POST(self):
        self.respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def respond(self, body):
        fake = self.server.fake
        try:
            status, reply = 200, fake.answer(self.path, self.headers["Authorization"], body, self.has_left)
        except Refusal as refusal:
            fake.stopped.wait(fake.refusal_seconds)
            status, reply = refusal.status, error_body(fake.dialect, refusal)
        if reply is None:
            return
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            if status in (429, 503) and fake.retry_after:
                self.send_header("Retry-After", fake.retry_after)
            self.end_headers()
            self.wfile.write(content)

    def has_left(self):
        """A client sends nothing after its request, so only a closed connection is ready to be read."""
        return bool(select.select([self.connection], [], [], 0)[0])

    def log_message(self, *arguments):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def listening(handler, fake=None):
    """Yield the URL of a loopback server that runs `handler`."""
    with Listener(("127.0.0.1", 0), handler) as server:
        server.fake = fake
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def fake_server(dialect, engine, **switches):
    """Yield a running `Fake`."""
    fake = Fake(dialect, engine, **switches)
    with listening(Handler, fake) as fake.url:
        try:
            yield fake
        finally:
            fake.stopped.set()
