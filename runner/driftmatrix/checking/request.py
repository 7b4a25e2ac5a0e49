"""Judges and explains one request."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from driftmatrix.checking.figures import figures
from driftmatrix.checking.findings import Finding, failure, note
from driftmatrix.checking.pool import Pool
from driftmatrix.checking.result import RequestResult, severity
from driftmatrix.checking.runs import Runs
from driftmatrix.errors import RouteError, describe
from driftmatrix.explain.case import Case
from driftmatrix.explain.diagnosis import Diagnosis, diagnose
from driftmatrix.explain.facts import Facts
from driftmatrix.explain.observed import observe
from driftmatrix.explain.probes import investigate
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.explain.stages import Explanation, explain_rerun
from driftmatrix.judge.tokens import first_difference
from driftmatrix.routes.abilities import Replays
from driftmatrix.routes.route import Route
from driftmatrix.secret import scrubbed
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Trace
from driftmatrix.trace.sites import same_trace
from driftmatrix.verdict import VERDICTS, Verdict

Watch = Callable[[Case], dict[str, object] | None]
"""Called with each request's worst run. It may return more fields for the request's record."""


def check_request(runs: Runs, judged: Callable[[Trace], Case], pool: Pool, watch: Watch) -> RequestResult:
    """Raises only where no drift has been found."""
    repeats = _each_judged(runs.distinct, judged)
    for repeat in repeats:
        pool.add(repeat.judgement)
    case = min(repeats, key=lambda one: (VERDICTS.index(one.judgement.verdict), _order(one.difference)))
    cause, replay = diagnose(case), case.route.offers(Replays)
    findings: list[Finding] = []
    if replay and cause and isinstance(offset := cause.parameters.get("offset"), int):
        case, done = _replayed_from(replay.from_offset(offset), case, judged)
        repeats, runs, findings = [case], replace(runs, distinct=[case.live]), [note(state("note.offset", done=done))]
    facts, failed = _observed(case, repeats, cause)
    explanation, answers = investigate(case, facts)
    findings = [_measured(case, explanation, cause, failed), *findings, Finding(said=_replay(case) if replay else ())]
    if case.judgement.verdict != "drift" and (rerun := _drifting_rerun(case, answers, judged)):
        case, finding = rerun
        runs, findings = replace(runs, distinct=[*runs.distinct, case.live]), [*findings, finding]
    result = _result(case, runs, findings, answers)
    try:
        result.figures.update(figures(case, runs, bool(result.tokens_equal)) | (watch(case) or {}))
    except Exception as error:
        return result.adding(failure(error))
    return result.adding(*_of_probes(answers, result.verdict))


def _measured(case: Case, explanation: Explanation, cause: Diagnosis | None, failed: Statement | None) -> Finding:
    judgement = case.judgement
    return Finding(
        judgement.verdict,
        judgement.reason,
        (*explanation.said, *([cause.stated] if cause else [])),
        (*judgement.notes, *filter(None, [failed])),
        stage=explanation.stage,
        other_stages=tuple(explanation.others),
        cause=cause,
        measures=True,
    )


def _drifting_rerun(
    first: Case, answers: Mapping[str, Answer], judged: Callable[[Trace], Case]
) -> tuple[Case, Finding] | None:
    """The first run of live by a probe that drifts, which is as much live's work as the run that passed."""
    for name, rerun in ((name, one.rerun) for name, one in answers.items() if one.rerun and one.verdict == "drift"):
        on_a_hit = name == "prefix_cache" and bool(rerun.served and rerun.served["cached_tokens"]) and not rerun.cold
        if (case := judged(rerun)).judgement.verdict == "drift":
            cause = diagnose(case)
            facts, failed = _observed(case, [case], cause)
            finding = _measured(case, explain_rerun(name, first.judgement.verdict, facts), cause, failed)
            if on_a_hit:  # which was the probe's aim, and needs no note
                notes = tuple(one for one in finding.notes if one.kind != "note.cached")
                finding = replace(finding, said=(*finding.said, state("only_warm", confirmed=True)), notes=notes)
            return case, finding
    return None


def _of_probes(answers: Mapping[str, Answer], verdict: Verdict) -> Iterator[Finding]:
    """What probes show of live itself: that its front end changes a prompt, or that it failed when it ran again."""
    for name, answer in answers.items():
        if answer.changed_prompt and verdict != "drift":
            cause = Diagnosis("prompt_ids", answer.changed_prompt)
            yield Finding("drift", answer.said, (answer.said,), stage="input", cause=cause)
        if answer.live_failed:
            yield failure(RouteError(f"Live failed when the {name} probe ran it again. {answer.said.values['text']}"))


def _result(case: Case, runs: Runs, findings: Sequence[Finding], answers: Mapping[str, Answer]) -> RequestResult:
    outputs = [(trace, case.reference.expected(case.request, trace)) for trace in runs.distinct]
    is_compared = bool(case.judgement.evidence) and not case.request.given
    differences = [
        first_difference(live.tokens, own.tokens or ()) for live, own in outputs if live.tokens and is_compared
    ]
    equal = all(live.text == own.text if live.tokens is None else live.tokens == own.tokens for live, own in outputs)
    return RequestResult(
        case.request,
        tuple(findings),
        tuple(case.judgement.evidence),
        min(differences, key=_order, default=None),
        equal if is_compared else None,
        {name: replace(answer, rerun=None) for name, answer in answers.items()},
        tuple(case.judgement.ratios),
        severity(case.judgement),
    )


def _each_judged(traces: Sequence[Trace], judged: Callable[[Trace], Case]) -> list[Case]:
    """A repeat that cannot be judged is an error, unless another drifts."""
    cases, first_error = [], None
    for trace in traces:
        try:
            cases.append(judged(trace))
        except Exception as error:
            first_error = first_error or error
    if first_error and all(case.judgement.verdict != "drift" for case in cases):
        raise first_error
    return cases


def _replayed_from(route: Route, case: Case, judged: Callable[[Trace], Case]) -> tuple[Case, bool]:
    """The case as `route` replays it, and whether that could be done."""
    try:
        return judged(case.alone(route)), True
    except Exception:  # the positions may run past the end of a learned table
        return case, False


def _observed(case: Case, repeats: Sequence[Case], cause: Diagnosis | None) -> tuple[Facts, Statement | None]:
    """What live's own traces show, and a note if that could not be worked out."""
    others, judgement = [one for one in repeats if one is not case], case.judgement
    try:
        facts = observe(case)
        erratic = any(case.far_from(one.live, one.judgement.verdict) for one in others)
    except Exception as error:
        facts = Facts(judgement.verdict, judgement.reason, first_difference=case.difference, hidden=True)
        return facts, state("failed.stage", error=scrubbed(describe(error)))
    erratic = erratic and not case.request.sampler
    unsteady = not case.request.sampler and not all(same_trace(case.live, one.live) for one in others)
    other_ids = bool(cause and cause.name == "prompt_ids")
    return replace(facts, unsteady=unsteady, erratic=erratic, prompt_changed=other_ids), None


def _replay(case: Case) -> tuple[Statement]:
    decode, count = case.reference.tokenizer.decode, (case.difference or 0) + 10
    live, own = (decode((trace.tokens or ())[:count]) for trace in (case.live, case.expected))
    return (state("replay", live=live, own=None if case.difference is None else own),)


def _order(difference: int | None) -> float:
    return float("inf") if difference is None else difference
