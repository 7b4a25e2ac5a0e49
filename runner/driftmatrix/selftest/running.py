"""Runs the trials. The judge gets a route's traces, as in any cell, and never the fault."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from driftmatrix.check.cell import check_cell
from driftmatrix.check.record import to_record
from driftmatrix.errors import InputError, RouteError
from driftmatrix.explain.case import Case
from driftmatrix.judge.logits import first_not_greedy
from driftmatrix.plan.cell import digest
from driftmatrix.records import store
from driftmatrix.records.schemas import VERSION
from driftmatrix.records.types import PlannedCell, RequestRecord
from driftmatrix.selftest.planted import PlantedRoute
from driftmatrix.selftest.rivals import RIVALS
from driftmatrix.selftest.trials import Trial, in_fp32
from driftmatrix.session import Session
from driftmatrix.trace import Request


@dataclass(frozen=True)
class Result:
    """What the audit made of one request of a trial."""

    kind: str | None
    label: str
    record: RequestRecord
    alarms: dict[str, bool]
    """Whether each rival rule raised an alarm."""
    retry: RequestRecord | None = None
    """A fault that was not found, tried again in FP32."""
    under_floor: bool = False
    """The fault's whole effect, seen in FP32, is no larger than this precision's rounding."""


def run_trials(trials: list[Trial], session: Session, command: str, only: int | None = None) -> Iterator[Result]:
    for number, planned in tqdm(
        write_plan(trials, session.out, only).items(), desc="selftest", unit="run", smoothing=0
    ):
        trial, again = trials[number], f"{command} run={number + 1}"
        for record, case in audited(planned, _route(trial, session), trial.requests, again):
            alarms = {name: rule(case.live, case.expected) for name, rule in RIVALS.items()}
            result = Result(trial.kind, trial.fault.label, record, alarms)
            if trial.kind and record["verdict"] != "drift" and trial.cell.precision != "fp32":
                wider = in_fp32(trial)
                ((retry, wide),) = audited(_planned(number, wider), _route(wider, session), wider.requests, again)
                result = replace(result, retry=retry, under_floor=_under_floor(wide, case))
            yield result


def write_plan(trials: list[Trial], out: Path, only: int | None) -> dict[int, PlannedCell]:
    """The cells to run, by their index in `trials`. `only` counts from 1."""
    if only is not None and only > len(trials):
        raise InputError(f"run={only}: this self-test has {len(trials)} runs. Lower it.")
    planned = {number: _planned(number, trial) for number, trial in enumerate(trials) if only in (None, number + 1)}
    cells = list(planned.values())
    store.write_plan(
        out, {"schema_version": VERSION, "name": "selftest", "gate": "noise", "cells": cells, "reused": []}
    )
    return planned


def _route(trial: Trial, session: Session) -> PlantedRoute:
    return PlantedRoute(trial.cell, session, trial.fault)


def _planned(number: int, trial: Trial) -> PlannedCell:
    values = {
        **trial.cell.values(),
        "planted": f"{trial.kind}: {trial.fault.label}" if trial.kind else trial.fault.label,
    }
    return {"id": digest([number, values]), "fingerprint": "", "cell": values}


def audited(
    planned: PlannedCell, route: PlantedRoute, requests: list[Request], command: str
) -> list[tuple[RequestRecord, Case]]:
    cases: list[Case] = []
    started = time.perf_counter()
    result = check_cell(route, requests, cases.append)
    record = to_record(planned, result, route.session.tokenizer, time.perf_counter() - started)
    store.write_record(route.session.out, {**record, "rerun": command})
    if len(cases) < len(requests):
        raise RouteError(f"the run with {route.fault.label} failed: {record['finding']}")
    return list(zip(record["requests"], cases, strict=True))


def _under_floor(wide: Case, coarse: Case) -> bool:
    """The error in FP32 is the fault alone. It must be within the coarse floor in every head and in the logits,
    and must have changed no choice."""
    effect, floor, live = wide.judgement, coarse.judgement, wide.live
    if not (effect.slots and floor.slots and effect.steps and floor.steps):
        return False
    in_cache = (effect.slots.error.amax(-1) <= floor.slots.floor.amax(-1)).all()
    in_logits = effect.steps.error.max() <= floor.steps.floor.max()
    return bool(in_cache and in_logits) and first_not_greedy(live) is None
