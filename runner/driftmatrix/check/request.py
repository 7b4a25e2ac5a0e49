"""Judges and explains one request."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from driftmatrix.check.figures import figures
from driftmatrix.check.live import Runs
from driftmatrix.check.pool import Pool
from driftmatrix.check.result import RequestResult
from driftmatrix.errors import RouteError, describe
from driftmatrix.explain.case import Case
from driftmatrix.explain.causes import Diagnosis, diagnose
from driftmatrix.explain.facts import Facts
from driftmatrix.explain.observed import observe
from driftmatrix.explain.probes import investigate
from driftmatrix.explain.stages import explain_rerun
from driftmatrix.judge.judgement import same_trace
from driftmatrix.judge.tokens import first_difference
from driftmatrix.secret import scrubbed
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Trace
from driftmatrix.verdict import VERDICTS

Watch = Callable[[Case], dict[str, object] | None]
"""Called with each request's worst run. It may return more fields for the request's record."""


def check_request(runs: Runs, judged: Callable[[Trace], Case], pool: Pool, watch: Watch) -> RequestResult:
    """Raises only where no drift has been found."""
    repeats = _each_judged(runs.distinct, judged)
    for repeat in repeats:
        pool.add(repeat.judgement)
    case = min(repeats, key=lambda one: (VERDICTS.index(one.judgement.verdict), _order(one.difference)))
    cause = diagnose(case)
    if case.can("replay") and cause and isinstance(offset := cause.parameters.get("offset"), int):
        case = _replayed_from(offset, case, judged)
        repeats, runs = [case], replace(runs, distinct=[case.live])
    case, facts = _observed(case, repeats, cause)
    explanation, answers = investigate(case, facts)

    drifted = ((name, one.rerun) for name, one in answers.items() if one.rerun and one.verdict == "drift")
    for name, rerun in drifted if case.judgement.verdict != "drift" else ():
        if (again := judged(rerun)).judgement.verdict == "drift":
            cause, first = diagnose(again), case.judgement.verdict
            case, facts = _observed(again, [again], cause)
            explanation, runs = explain_rerun(name, first, facts), replace(runs, distinct=[*runs.distinct, rerun])
            if name == "prefix_cache" and rerun.served and rerun.served["cached_tokens"] and not rerun.cold:
                explanation = replace(explanation, said=[*explanation.said, state("only_warm", confirmed=True)])
                notes = tuple(note for note in case.judgement.notes if note.kind != "note.cached")
                case = replace(case, judgement=replace(case.judgement, notes=notes))
            break

    outputs = [(trace, case.reference.expected(case.request, trace)) for trace in runs.distinct]
    differences = [first_difference(live.tokens, own.tokens or ()) for live, own in outputs if live.tokens]
    equal = all(live.text == own.text if live.tokens is None else live.tokens == own.tokens for live, own in outputs)
    result = RequestResult(
        case.request,
        case.judgement.verdict,
        tuple(filter(None, [*explanation.said, cause.stated if cause else None, _replay(case)])),
        case.judgement.notes,
        tuple(case.judgement.evidence),
        min(differences, key=_order, default=None),
        equal if case.judgement.evidence else None,
        explanation.stage,
        tuple(explanation.others),
        cause,
        {name: replace(answer, rerun=None) for name, answer in answers.items()},
        reason=case.judgement.reason,
        ratios=tuple(case.judgement.ratios),
    )
    try:
        result = replace(result, figures=figures(case, runs, equal))
        result.figures.update(watch(case) or {})
    except Exception as error:
        return result.after(error)
    for answer in answers.values():
        if answer.changed_prompt and result.verdict != "drift":
            found = Diagnosis("prompt_ids", answer.changed_prompt)
            result = replace(
                result, verdict="drift", said=(answer.said,), reason=answer.said, stage="input", cause=found
            )
    for name, answer in answers.items():
        if answer.live_failed:
            reason = answer.said.values["text"]
            return result.after(RouteError(f"Live failed when the {name} probe ran it again. {reason}"))
    return result


def _each_judged(traces: Sequence[Trace], judged: Callable[[Trace], Case]) -> list[Case]:
    """A repeat that cannot be judged is an error, unless another drifts."""
    cases, failure = [], None
    for trace in traces:
        try:
            cases.append(judged(trace))
        except Exception as error:
            failure = failure or error
    if failure and all(case.judgement.verdict != "drift" for case in cases):
        raise failure
    return cases


def _replayed_from(offset: int, case: Case, judged: Callable[[Trace], Case]) -> Case:
    try:
        case, done = judged(case.alone(case.route.from_offset(offset))), True
    except Exception:  # the positions may run past the end of a learned table
        done = False
    return replace(case, judgement=case.judgement.noting(state("note.offset", done=done)))


def _observed(case: Case, repeats: Sequence[Case], cause: Diagnosis | None) -> tuple[Case, Facts]:
    """What live's own traces show. If that cannot be worked out, the case gains a note and keeps its verdict."""
    others, judgement = [one for one in repeats if one is not case], case.judgement
    try:
        facts = observe(case)
        erratic = any(case.far_from(one.live, one.judgement.verdict) for one in others)
    except Exception as error:
        noted = judgement.noting(state("failed.stage", error=scrubbed(describe(error))))
        facts = Facts(judgement.verdict, judgement.reason, first_difference=case.difference, hidden=True)
        return replace(case, judgement=noted), facts
    erratic = erratic and not case.request.sampler
    unsteady = not case.request.sampler and not all(same_trace(case.live, one.live) for one in others)
    other_ids = bool(cause and cause.name == "prompt_ids")
    return case, replace(facts, unsteady=unsteady, erratic=erratic, prompt_changed=other_ids)


def _replay(case: Case) -> Statement | None:
    if not case.can("replay"):
        return None
    decode, count = case.reference.tokenizer.decode, (case.difference or 0) + 10
    live, own = (decode((trace.tokens or ())[:count]) for trace in (case.live, case.expected))
    return state("replay", live=live, own=None if case.difference is None else own)


def _order(difference: int | None) -> float:
    return float("inf") if difference is None else difference
