"""Controls that change one thing. Each is a file here with a function `probe(case)`, named in `plan.names`."""

from dataclasses import replace
from importlib import import_module

from driftmatrix.errors import RouteError, describe
from driftmatrix.explain.case import Case, DoesNotApplyError
from driftmatrix.explain.facts import Facts
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.explain.probes.plugin import plugin_probe
from driftmatrix.explain.stages import Explanation, differs, explain
from driftmatrix.plan.names import PROBES, RERUNS
from driftmatrix.plan.plugins import plugins
from driftmatrix.routes.abilities import HasFrontEnd, HasSecond, Replays, Warms
from driftmatrix.secret import scrubbed
from driftmatrix.statement import state


def run_probe(name: str, case: Case) -> Answer:
    """A probe that fails costs its own row, never the cell's."""
    try:
        if name not in PROBES:
            return plugin_probe(plugins("probes")[name].load(), case)
        if case.request.sampler and name not in ("prefix_cache", "front_end"):
            raise DoesNotApplyError(state("sampled"))
        answer: Answer = import_module(f"{__name__}.{name}").probe(case)
    except DoesNotApplyError as refusal:
        return Answer(refusal.reason, "skipped")
    except Exception as error:
        return Answer(
            state("text", text=scrubbed(describe(error))),
            "error",
            live_failed=name in RERUNS and isinstance(error, RouteError),
        )
    return answer


def investigate(case: Case, facts: Facts) -> tuple[Explanation, dict[str, Answer]]:
    """Runs the listed probes; or, for `auto`, those that apply to a request that differs, until it is settled."""
    listed = case.cell.probes
    asked = {*(() if listed == "auto" else listed)}
    asked |= {"compare"} if (route := case.route.offers(HasSecond)) and route.second() else set()
    asked |= {"forced_prefix"} if case.cell.probe_prefix is not None else set()
    if listed == "auto" and case.route.offers(Replays) is not None and case.difference is not None:
        # These are all that a cache alone can be asked. A fault is no tie, and testing for one decodes six times.
        asked |= {"kv_replay"} if facts.verdict == "drift" else {"kv_replay", "forced_prefix"}
    auto = listed == "auto" and case.cell.workload == "single"  # a rerun would not meet the cache that a workload made
    if auto and case.route.offers(Warms) is not None and case.request == case.requests[0]:
        asked |= {"prefix_cache"}  # so that a server that is wrong only on hits fails without being asked
    if listed == "auto" and case.request == case.requests[0] and _tokenizer_is_unchecked(case):
        asked |= {"front_end"}
    auto &= not (case.reference.large and case.judgement.verdict == "noise")  # too dear only to explain a rounding
    auto &= not (case.reference.cannot_decode and case.live.produced)  # those probes would decode
    answers = {}
    for name in (*PROBES, *sorted(asked - {*PROBES})):
        if name in asked or (auto and name != "front_end" and differs(facts) and not explain(facts).settled):
            answer = run_probe(name, case)
            if answer.verdict != "error":
                facts = replace(facts, probed=facts.probed | {name}, **answer.facts)
            if name in asked or answer.verdict != "skipped":
                answers[name] = answer
    return explain(facts), answers


def _tokenizer_is_unchecked(case: Case) -> bool:
    """A server that takes only chats has tokenized every request itself."""
    route = case.route
    can_check = route.offers(HasFrontEnd) and route.form != "chat" and case.reference.tokenizer.spelling
    return bool(can_check) and not route.session.cleared.has_tokenizer(case.cell)
