"""The prompt as raw text, as a chat, and as ids that do not survive being tokenized again. Does live see our ids?"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from driftmatrix.chat import Chat
from driftmatrix.errors import InputError, RouteError
from driftmatrix.explain.case import Case, DoesNotApplyError
from driftmatrix.explain.probes.answer import Answer, Table
from driftmatrix.explain.renderings import edit, slips
from driftmatrix.judge.judgement import Judgement
from driftmatrix.prompts.chats import as_chat, rendered
from driftmatrix.reference.judging import judge_against
from driftmatrix.routes.abilities import HasFrontEnd
from driftmatrix.routes.forms import forms_of, text_of
from driftmatrix.routes.tool_calls import ANSWERED, ASKING, shows_tools
from driftmatrix.secret import scrubbed
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request, Trace
from driftmatrix.verdict import Verdict

_STEPS = 16


@dataclass(frozen=True)
class _Seen:
    way: str
    said: Statement
    same: bool | None
    """Whether live's prompt was ours; None where live showed nothing to tell by."""


def probe(case: Case) -> Answer:
    case.needs(HasFrontEnd)
    route, tokenizer = case.route, case.reference.tokenizer
    if not tokenizer.spelling:
        raise DoesNotApplyError(state("front_end.no_tokenizer"))
    request = replace(case.request, output=min(_STEPS, case.request.output), stop=frozenset(), declared=None, shares=0)
    request = replace(request, in_workload=False)
    ways = forms_of(request, tokenizer, route.form == "ids")
    if tokenizer.has_template and case.cell.probes != "auto":  # a server may have another template on purpose
        ways = {"text": ways["text"], **dict(_conversations(case, request))} | ways
    found = [_tried(case, way, one) for way, one in ways.items()]
    table: Table = [["sent as", "live's ids"]]
    table += [[one.way, one.said] for one in found]
    if wrong := next((one for one in found if one.same is False), None):
        said = state("front_end", way=wrong.way, edit=wrong.said, others=sum(one.same is False for one in found) - 1)
        return Answer(said, "drift", True, table=table, changed_prompt=wrong.said)
    same, unknown = ([one.way for one in found if one.same is value] for value in (True, None))
    verdict: Verdict = "noise" if same and not unknown else "inconclusive"
    counted = [one.way for one in found if one.said.values.get("evidence") == "count"]
    return Answer(state("front_end.same", same=same, unknown=unknown, counted=counted), verdict, False, table=table)


def _tried(case: Case, way: str, request: Request) -> _Seen:
    try:
        if way == "ids":
            ((_, trace),) = case.route.serve([request])
        else:
            trace = case.needs(HasFrontEnd).through_front(request, "text" if way == "text" else "chat")
    except RouteError as error:
        return _Seen(way, state("text", text=scrubbed(str(error))), None)
    if trace.prompt_ids is not None:
        if trace.prompt_ids == request.ids:
            return _Seen(way, state("front_end.by", evidence="ids"), True)
        known = next((name for name, ids in _slips(case, way, request) if ids == trace.prompt_ids), None)
        return _Seen(way, edit(case.reference.tokenizer, request.ids, trace.prompt_ids, known, "ids"), False)
    count = trace.served["prompt_tokens"] if trace.served else None
    # A server that is wrong on any prompt says nothing by the fit of its logprobs.
    fit = _judged(case, request, request.ids, trace) if case.judgement.verdict != "drift" else None
    if count in (None, len(request.ids)) and not (fit and fit.verdict == "drift"):
        evidence = "logprobs" if fit and fit.steps and fit.verdict != "inconclusive" else "count" if count else None
        return _Seen(way, state("front_end.by", evidence=evidence), True if evidence else None)
    for name, ids in _slips(case, way, request):
        if ids != request.ids and count in (None, len(ids)):
            other = _judged(case, request, ids, trace)
            if (other.verdict != "drift" and bool(other.steps or count)) if other else count:
                return _Seen(
                    way,
                    edit(
                        case.reference.tokenizer,
                        request.ids,
                        ids,
                        name,
                        "logprobs" if other and other.steps else "count",
                    ),
                    False,
                )
    if count not in (None, len(request.ids)):
        return _Seen(way, state("miscount", seen=count, asked=len(request.ids)), False)
    assert fit
    ((_, plain),) = case.route.serve([case.route.sendable(request)])
    if (control := _judged(case, request, request.ids, plain)) is None or control.verdict != "noise":
        return _Seen(way, state("front_end.by", evidence=None), None)  # it is as wrong without its front end
    return _Seen(way, state("front_end.misfit", reason=fit.reason), False)


def _judged(case: Case, request: Request, ids: tuple[int, ...], trace: Trace) -> Judgement | None:
    """Live's output as the answer to `ids`. The logprobs decide, since a chat's defaults may steer its choices."""
    if not (trace.tokens and any(trace.top or ())):
        return None
    asked = replace(request, ids=ids, output=len(trace.tokens), stop=frozenset())
    return judge_against(
        case.reference, asked, Trace(trace.tokens, top=trace.top), forced=len(trace.tokens), stepwise=False
    )


def _slips(case: Case, way: str, request: Request) -> Iterator[tuple[str, tuple[int, ...]]]:
    if way == "ids":
        yield "tokenized_again", case.reference.tokenizer.stable(request.ids)
    yield from slips(request, case.reference.tokenizer, case.route.thinking)


def _conversations(case: Case, request: Request) -> Iterator[tuple[str, Request]]:
    """A plain chat, one with its content in parts, and if the template has a place for tools, two with those."""
    tokenizer, thinking = case.reference.tokenizer, case.route.thinking
    plain = as_chat(request, text_of(request, tokenizer), tokenizer, thinking)
    yield "chat", plain
    parts = Chat.of([{"role": "user", "content": [{"type": "text", "text": "Name a river."}]}])
    chats = {"parts": parts, **({"tools": ASKING, "tool_result": ANSWERED} if shows_tools(tokenizer) else {})}
    for way, chat in chats.items():
        with suppress(InputError):  # a template may have no turn for a tool's result
            yield way, replace(request, ids=rendered(chat, tokenizer, thinking), chat=chat, pictures=())
