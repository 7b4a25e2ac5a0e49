"""A log as the live route: one request for each JSON object, read one at a time."""

import re
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from driftmatrix.errors import InputError, RouteError
from driftmatrix.jsonstream import BadValue, json_values
from driftmatrix.picture import Picture, read_pictures
from driftmatrix.routes.answer import PROMPTS, token_ids
from driftmatrix.routes.answer_arrays import FIELDS
from driftmatrix.routes.http.route import as_trace, with_calls_checked
from driftmatrix.routes.http.saved import read_saved
from driftmatrix.routes.recorded.route import RecordedRoute
from driftmatrix.statement import Statement, state
from driftmatrix.textfile import read_lines
from driftmatrix.trace import SEEN_BEFORE, Exchanges, Request, Trace

_FIELDS = tuple(name for name in FIELDS if "state" not in name and name != "cached_tokens")
"""The fields read from a log. States are left out, since there `state` is likely to say how a job ended."""
_EVIDENCE = re.compile("logit|logprob|prob|hidden")
"""Matches the name of an unread field that a user may wrongly take to be checked."""


@dataclass(frozen=True)
class LogRoute(RecordedRoute):
    _empty: set[int] = field(default_factory=set)
    """Lines whose request has no output."""

    def check(self, here: bool) -> Hashable:
        """Reads it all, so that a bad line is refused now and not hours into the run."""
        if not sum(1 for _ in self.recorded()):
            raise InputError(f"{self.path}: it holds no request with any output. Write one JSON object a line.")
        return None

    def notes(self) -> list[Statement]:
        return [state("note.no_output", lines=sorted(self._empty))] if self._empty else []

    def recorded(self) -> Exchanges:
        before: deque[tuple[Picture, ...]] = deque(maxlen=SEEN_BEFORE)
        for line, name, entry in entries_in(self.path):
            try:
                request, trace = self._read(name, entry)
            except (RouteError, InputError) as error:
                raise InputError(f"{self.path}, {name}: {str(error).removeprefix(f'{self.path}, {name}: ')}") from None
            if request.pictures:
                request = replace(request, pictures_before=tuple(before))
                before.append(request.pictures)
            if request.output:
                yield request, trace
            else:
                self._empty.add(line)

    def _read(self, name: str, entry: Any) -> tuple[Request, Trace]:
        if not isinstance(entry, dict):
            raise RouteError("each entry must be a JSON object with prompt_ids and output_ids.")
        vocab = self.session.weights.shape.vocab
        if "request" in entry and (reply := entry.get("reply", entry.get("response"))) is not None:
            saved = read_saved(entry["request"], reply, self.session.tokenizer, vocab, self.path.parent)
            if saved.settings.get("temperature") is None and not self.cell.temperature:
                raise RouteError(
                    "the request sets no temperature, so the server used its own default. Give that as temperature=."
                )
            pictures = saved.chat.pictures if saved.chat else ()
            request = self.request(name, saved.prompt, saved.reply.returned, saved.settings, saved.unmodelled, pictures)
            trace = with_calls_checked(as_trace(saved.reply), saved.reply, saved.chat, self.session.tokenizer)
            return replace(request, chat=saved.chat), trace
        key = next((key for key in PROMPTS if key in entry), PROMPTS[0])
        prompt = token_ids(key, entry.get(key), vocab)
        answer: Mapping[str, Any] = {k: v for k, v in entry.items() if k in _FIELDS or _EVIDENCE.search(k)}
        trace = self.reader.trace(answer, len(prompt))
        pictures = read_pictures(entry.get("images") or None, self.path.parent)
        return self.placed(self.request(name, prompt, len(trace.tokens or ()), entry, pictures=pictures), trace)


def entries_in(path: Path) -> Iterator[tuple[int, str, Any]]:
    """Each JSON value with the line that it starts on, and a name for that place. A list gives its items."""
    last = (0, 0)
    try:
        for parsed in json_values(read_lines(path), skip="[]"):
            last = (parsed.line, last[1] + 1 if parsed.line == last[0] else 1)  # a list on one line has several
            yield parsed.line, f"line {parsed.line}" + f", entry {last[1]}" * (last[1] > 1), parsed.value
    except BadValue as bad:
        raise InputError(
            f"{path}, line {bad.line}: it is not whole JSON ({bad}). "
            "Write one JSON object a line; if the log was cut short, remove this line."
        ) from None
