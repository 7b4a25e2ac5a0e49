"""A running server as the live route."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from driftmatrix.chat import Chat
from driftmatrix.errors import InputError, RouteError
from driftmatrix.judge.judgement import prompt_change
from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.plan.names import Precision
from driftmatrix.prompts.chats import as_chat
from driftmatrix.records.types import Provenance, Record
from driftmatrix.routes.answer import without_nulls
from driftmatrix.routes.forms import forms_of
from driftmatrix.routes.http import DIALECTS, Ask, Endpoint, Reply, Server, connect
from driftmatrix.routes.http.adapters import Adapters, ServedAdapter
from driftmatrix.routes.http.recall import same_answer
from driftmatrix.routes.http.reply import Form
from driftmatrix.routes.http.standard import Style
from driftmatrix.routes.route import Route
from driftmatrix.routes.tool_calls import check_calls
from driftmatrix.secret import scrubbed, unsealed
from driftmatrix.statement import Statement, state
from driftmatrix.trace import KNOWN_BY, Exchange, Exchanges, Request, Trace
from driftmatrix.verdict import VERDICTS, Basis

_GREETING = "Hello there"
"""The text that is sent to find out what a server takes. No prompt starts with it, so it warms no cache."""
_DTYPES: dict[str, Precision] = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
"""A server that reports FP32 may still multiply in TF32, so there its error decides."""


@dataclass(frozen=True)
class ServerRoute(Route):
    use_cache: bool = False
    """It is off by default, so that a prefix cache never answers in place of the route under test."""
    _styles: dict[str | None, Style] = field(default_factory=dict)
    """How the server at each address takes a prompt, once it has been asked."""
    _adapters: dict[str | None, Adapters] = field(default_factory=dict)
    """The adapters that the server at each address has."""

    def warm(self) -> Route:
        return replace(self, use_cache=True)

    def second(self) -> Route | None:
        url = self.cell.server.compare_url
        return replace(self, cell=self.cell.but(**{"server.url": url})) if url else None

    def start(self, provenance: Provenance) -> None:
        provenance["server"] = self._describe()

    def own_precision(self, provenance: Provenance) -> tuple[Precision, Basis] | None:
        reported = _DTYPES.get(provenance["server"].get("dtype", "").removeprefix("torch."))
        return (reported, "reported") if reported else None

    @property
    def form(self) -> Form:
        return self._styles.get(self.cell.server.url, Style()).form

    @property
    def thinking(self) -> bool | None:
        dialect = DIALECTS.get(self.cell.server.name or "")
        return self.cell.thinking if dialect and dialect.sets_thinking else None

    @property
    def not_applied(self) -> tuple[str, ...]:
        return (*super().not_applied, *["workload"] * (self.cell.workload == "prefix" and self.form == "chat"))

    def sendable(self, request: Request) -> Request:
        tokenizer = self.session.tokenizer
        if request.pictures:  # which go in a chat, and that cannot go on past an end token
            if not request.chat:
                raise InputError(f"{request.name}: a server takes pictures only in messages, and not beside ids.")
            return replace(as_chat(request, "", tokenizer, self.thinking), stop=tokenizer.eos_ids, in_workload=True)
        if self.form == "chat":
            return as_chat(
                request, tokenizer.undisputed(tokenizer.decode(request.ids, special=False)), tokenizer, self.thinking
            )
        return replace(request, ids=tokenizer.stable(request.ids)) if self.form == "text" else request

    def why_no_pictures(self) -> str | None:
        return None if self.cell.server.name in DIALECTS else "a plug-in's dialect takes none. Use server=openai."

    def requests(self) -> list[Request]:
        return list(map(self.sendable, super().requests()))

    def notes(self) -> list[Statement]:
        style = self._styles.get(self.cell.server.url, Style())
        refused = style.logprobs == "none" and self.cell.server.logprobs > 0
        unasked = [one.name for one in self._loaded.loaded if one.is_on and not (self.cell.adapter or self._meant)]
        return [
            *super().notes(),
            *[state("note.server_adapter", names=unasked)] * bool(unasked),
            *[state("note.form", form=style.form, refused=refused)] * (style.form != "ids" or refused),
        ]

    def still_answers(self, record: Record) -> bool:
        """Asks for the start of the record's worst request again. That cannot vouch for a second server, a sampled
        output, or a template.
        """
        then = min(record["requests"], key=lambda request: VERDICTS.index(request["verdict"]))
        count = min(KNOWN_BY, len(then["live"]["ids"])) or self.cell.output  # text cannot be cut
        front = [probe["verdict"] for probe in record["probes"] if probe["probe"] == "front_end"]
        if (
            self.second()
            or then["sampler"]
            or then.get("pictures")
            or (front and (self.cell.probes != "auto" or front == ["drift"]))
        ):
            return False
        if self.session.once(self.cell.server, self._describe_if_up) != record["provenance"]["server"]:
            return False
        ((_, now),) = self.serve([Request("recall", tuple(then["prompt_ids"]), count)])
        return same_answer(then, now, count) and (not front or self._keeps_our_ids(then["prompt_ids"]))

    def _keeps_our_ids(self, ids: Sequence[int]) -> bool:
        """Whether the server still shows nothing but our own ids, or their number, in the forms of `front_end`."""
        for way, sent in forms_of(Request("recall", tuple(ids), 1), self.session.tokenizer, self.form == "ids").items():
            with suppress(RouteError):  # a form that it refuses shows nothing
                trace = self.through_front(sent, "text") if way == "text" else next(self.serve([sent]))[1]
                if prompt_change(sent, trace):
                    return False
        return True

    def _describe_if_up(self) -> dict[str, str] | None:
        try:
            return self._describe()
        except RouteError:
            return None

    def _describe(self) -> dict[str, str]:
        with self._connect() as server:
            return {key: scrubbed(value) for key, value in server.describe().items()}

    @contextmanager
    def _connect(self) -> Iterator[Server]:
        given, tokenizer = self.cell.server, self.session.tokenizer
        assert given.name and given.url
        url, model = unsealed((given.url, given.model))
        endpoint = Endpoint(url, model, given.api_key_env, given.timeout, given.retries, given.logprobs)
        with closing(connect(given.name, endpoint)) as server:
            if given.url not in self._styles:
                self._adapters[given.url] = server.adapters()
                ids = tuple(tokenizer.encode(_GREETING)) if tokenizer.size else (3, 4)
                chat = Chat.of_turns(("user", _GREETING)) if tokenizer.has_template else None
                self._styles[given.url] = server.find_style(self._ask(Request("greeting", ids, 1, chat=chat)))
            server.style = self._styles[given.url]
            yield server

    def serve(self, requests: Sequence[Request]) -> Exchanges:
        with self._connect() as server:
            yield from self._together(server, requests, self.cell.concurrency)

    def beside_cancelled(
        self, requests: Sequence[Request], dropped: Request, seconds: float
    ) -> tuple[Statement | None, list[Exchange]]:
        """`dropped` is first sent whole, since a refusal that is slow to arrive looks like a request that runs."""
        ask = self._ask(dropped)
        with self._connect() as server, ThreadPoolExecutor(1) as pool:
            whole = server.rehearse(ask)
            cancelled = None if whole is None else pool.submit(server.abandon, ask, min(seconds, whole / 2))
            answers = list(self._together(server, requests, len(requests)))
        was_cut = cancelled is not None and cancelled.result()
        return None if was_cut else state("not_cancelled", refused=whole is None, output=dropped.output), answers

    @property
    def _loaded(self) -> Adapters:
        return self._adapters.get(self.cell.server.url, Adapters())

    @property
    def _meant(self) -> ServedAdapter | None:
        return self._loaded.meant(self.cell.adapter, unsealed(self.cell.server.model))

    def under_another_adapter(self, request: Request) -> Statement | None:
        if not (other := self._loaded.other_than(self._meant)):
            return None
        with self._connect() as server:
            server.complete(replace(self._ask(request), adapter_fields=other.fields))
        return state("served_adapter", name=other.name and scrubbed(other.name))

    def through_front(self, request: Request, form: Literal["text", "chat"]) -> Trace:
        with self._connect() as server:
            return as_trace(server.through_front(self._ask(request), form))

    def _together(self, server: Server, requests: Sequence[Request], most: int) -> Exchanges:
        """`most` requests are in flight together. All are back before any is judged, which takes cores."""
        asks = list(map(self._ask, requests))  # a tokenizer is not for several threads
        cold = server.avoids_cache and not (self.use_cache or self.cell.server.allow_cached)
        with ThreadPoolExecutor(most) as pool:
            futures = [pool.submit(server.complete, ask) for ask in asks]
            wait(futures, return_when=FIRST_EXCEPTION)
            pool.shutdown(cancel_futures=True)  # a server that hangs costs one time limit, not one for each request
        ran = [(request, future) for request, future in zip(requests, futures, strict=True) if not future.cancelled()]
        for request, future in sorted(ran, key=lambda pair: pair[1].exception() is not None):
            # What came back whole is judged before a failure is raised.
            trace = as_trace(reply := future.result(), cold and not request.pictures)
            yield request, with_calls_checked(trace, reply, request.chat, self.session.tokenizer)

    def _ask(self, request: Request) -> Ask:
        cell, tokenizer = self.cell, self.session.tokenizer
        ends, vocab = tokenizer.eos_ids, self.session.weights.shape.vocab
        ask = Ask(
            request.ids,
            request.output,
            ends,
            cell.eos == "stop" or bool(request.pictures),
            vocab,
            self.use_cache,
            request.sampler,
        )
        ask = replace(ask, adapter_fields=meant.fields) if (meant := self._meant) else ask
        text = tokenizer.text_of(request.ids)
        return replace(ask, text=text, chat=request.chat, speller=tokenizer.spelling, thinking=cell.thinking)


def as_trace(reply: Reply, cold: bool = False) -> Trace:
    top, unscored = without_nulls(reply.top)
    return Trace(
        reply.tokens,
        top=top,
        unscored=unscored,
        aborted=reply.aborted,
        text=reply.text,
        prompt_ids=reply.prompt_ids,
        served={"retries": reply.retries, "prompt_tokens": reply.prompt_tokens, "cached_tokens": reply.cached_tokens},
        cold=cold,
        lessened=state("note.ambiguous") if reply.ambiguous else None,
        assumed=reply.assumed,
        returned=reply.returned,
        seconds=reply.seconds,
    )


def with_calls_checked(trace: Trace, reply: Reply, chat: Chat | None, tokenizer: Tokenizer) -> Trace:
    """The check needs both the tokens and the calls. An output that was cut short may end inside a call."""
    if not (chat and chat.tools and reply.tokens and reply.calls is not None):
        return trace
    if not reply.calls and reply.tokens[-1] not in tokenizer.eos_ids:
        return trace
    misparsed, malformed = check_calls(tokenizer.decode(reply.tokens), reply.calls, chat, tokenizer)
    return replace(trace, misparsed=misparsed, lessened=trace.lessened or malformed)
