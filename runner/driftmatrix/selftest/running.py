"""Runs the trials. The judge gets a route's traces, as in any cell, and never the fault."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tqdm import tqdm

from driftmatrix.checking.cell import check_cell
from driftmatrix.checking.record import to_record
from driftmatrix.errors import InputError, RouteError
from driftmatrix.explain.case import Case
from driftmatrix.plan.cell import digest
from driftmatrix.records import store
from driftmatrix.records.schemas import PLAN_VERSION
from driftmatrix.records.types import PlannedCell, RequestRecord
from driftmatrix.selftest.trials import Trial
from driftmatrix.session import Session

AnyTrial = TypeVar("AnyTrial", bound=Trial)


@dataclass(frozen=True)
class Audited(Generic[AnyTrial]):
    """One request of a trial, after its audit. The case holds tensors, so take what is needed and let it go."""

    number: int
    """The trial's index in the self-test."""
    trial: AnyTrial
    record: RequestRecord
    case: Case


@dataclass(frozen=True)
class Runner:
    session: Session
    command: str
    """The command that draws these trials. Each record adds `run=` to it."""

    def run(self, trials: Sequence[AnyTrial], only: int | None = None) -> Iterator[Audited[AnyTrial]]:
        """Writes the plan, and then audits one trial at a time. `only` picks one of them, counted from 1."""
        if only is not None and only > len(trials):
            raise InputError(f"run={only}: this self-test has {len(trials)} runs. Lower it.")
        chosen = [(number, trial) for number, trial in enumerate(trials) if only in (None, number + 1)]
        cells = [_planned(number, trial) for number, trial in chosen]
        store.write_plan(
            self.session.out,
            {"schema_version": PLAN_VERSION, "name": "selftest", "gate": "noise", "cells": cells, "reused": []},
        )
        for number, trial in tqdm(chosen, desc="selftest", unit="run", smoothing=0):
            yield from self.audit(number, trial)

    def audit(self, number: int, trial: AnyTrial) -> list[Audited[AnyTrial]]:
        """Checks the trial as any cell is checked, and writes its record."""
        route, requests = trial.route(self.session), trial.requests
        cases: list[Case] = []
        started = time.perf_counter()
        result = check_cell(route, requests, cases.append)
        planned = _planned(number, trial)
        record = to_record(planned, result, route.session.tokenizer, time.perf_counter() - started)
        store.write_record(self.session.out, {**record, "rerun": f"{self.command} run={number + 1}"})
        if len(cases) < len(requests):
            raise RouteError(f"the run with {trial.fault.label} failed: {record['finding']}")
        return [Audited(number, trial, one, case) for one, case in zip(record["requests"], cases, strict=True)]


def _planned(number: int, trial: Trial) -> PlannedCell:
    values = {
        **trial.cell.values(),
        "planted": f"{trial.kind}: {trial.fault.label}" if trial.kind else trial.fault.label,
    }
    return {"id": digest([number, values]), "fingerprint": "", "cell": values}
