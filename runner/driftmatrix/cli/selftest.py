"""`driftmatrix selftest`."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

import torch

from driftmatrix.audit.formats import write_audit
from driftmatrix.audit.merge import load_audit
from driftmatrix.checking.preflight import preflight
from driftmatrix.cli.invocation import read_invocation
from driftmatrix.cli.output import show, tell
from driftmatrix.cli.planning import plan_alone
from driftmatrix.errors import InputError, RouteError
from driftmatrix.paths import local
from driftmatrix.plan.declare import Key
from driftmatrix.plan.keys import KEYS
from driftmatrix.plan.kinds import choice, optional, several, whole
from driftmatrix.plan.weights import checkpoint_of
from driftmatrix.records import store
from driftmatrix.records.ownership import is_taken, refuse_taken
from driftmatrix.secret import scrubbed
from driftmatrix.selftest.faults import KINDS
from driftmatrix.selftest.operators import score
from driftmatrix.selftest.operators.outcome import outcome_of
from driftmatrix.selftest.operators.trials import module_trials
from driftmatrix.selftest.result import result_of
from driftmatrix.selftest.running import Runner
from driftmatrix.selftest.score import passed, report
from driftmatrix.selftest.trials import design
from driftmatrix.session import Session
from driftmatrix.sweep.folder import default_folder, holding
from driftmatrix.verdict import FAILS, HOLDS, UNCHECKED

_OWN = {
    "plant": Key(choice(("causes", "operators")), "causes", "faults of the known causes, or faults inside modules"),
    "healthy": Key(whole(0), 24, "healthy requests"),
    "faults": Key(whole(0), 19, "faulty requests"),
    "seed": Key(whole(0, 2**32), 0, "draws places, strengths and variations"),
    "run": Key(optional(whole()), None, "only this one of the runs, counted from 1"),
    "kinds": Key(several(choice(list(KINDS))), tuple(KINDS), "the causes to plant, in turn"),
}
_SHARED = (
    "model",
    "model.revision",
    "precision",
    "prompts",
    "input",
    "output",
    "requests",
    "probes",
    "out",
    "reuse_mb",
    "threads",
    "reference.attention",
)
_DEVICES = ("device", "prefill.device", "reference.device")
_DEFAULTS = {"prompts": "holdout", "input": 96, "output": 16, "probes": ()}
_DEFAULTS |= {name: spec.default for name, spec in _OWN.items()}


def selftest(words: Sequence[str]) -> int:
    invocation = read_invocation(words, {key: KEYS[key] for key in (*_SHARED, *_DEVICES)} | _OWN)
    if invocation.names or invocation.shows:
        raise InputError(f"{[*invocation.names, *invocation.shows][0]}: selftest takes only key=value.")
    for key, values in invocation.shell.items():
        if len(values) > 1:
            raise InputError(f"{key} has several values, and selftest takes one. A list goes in brackets.")
    given = {**{key: [value] for key, value in _DEFAULTS.items()}, **invocation.shell}
    plant, healthy, faults, seed, run, kinds = (given.pop(key)[0] for key in _OWN)
    if plant == "operators" and "kinds" in invocation.shell:
        raise InputError("kinds lists causes, and has no effect with plant=operators. Remove one of the two.")
    if not healthy + faults:
        raise InputError("healthy=0 and faults=0 leave nothing to run. Raise one.")
    if given["prompts"][0] in ("plain", "holdout"):
        given.setdefault("requests", [8])
    plan = plan_alone(replace(invocation, shell=given), None)
    cell, settings = plan.cells[0], plan.settings
    if settings.threads:
        torch.set_num_threads(settings.threads)
    preflight([cell], here=True)
    out = local(settings.out) if settings.out else default_folder("selftest")
    with holding(out):
        if store.record_paths(out):
            raise InputError(f"out={out} already holds a run, and a self-test does not resume. Choose another folder.")
        refuse_taken(out, filter(is_taken, [out / "selftest.txt"]))
        session = Session.of(checkpoint_of(cell), out, settings.reuse_mb)
        command = scrubbed(
            shlex.join(["driftmatrix", "selftest", *(w for w in words if not w.startswith(("out=", "run=")))])
        )
        runner = Runner(session, command)
        try:
            if plant == "operators":
                trials = module_trials(cell, session, healthy, faults, seed)
                outcomes = [outcome_of(one, session) for one in runner.run(trials, run)]
                text, right = score.report(outcomes), not any(map(score.is_wrong, outcomes))
            else:
                drawn = design(cell, session, healthy, faults, kinds, seed)
                results = [result_of(one, runner) for one in runner.run(drawn.trials, run)]
                text, right = report(results, cell.precision, drawn.impossible), passed(results)
        except RouteError as error:
            tell(f"driftmatrix: {error}")
            return UNCHECKED
        show(text)
        store.write_text(out / "selftest.txt", text, listed=True)
        write_audit(load_audit([out]), out)
    tell(f"Every run's evidence is in {out / 'audit.html'}.")
    return HOLDS if right else FAILS
