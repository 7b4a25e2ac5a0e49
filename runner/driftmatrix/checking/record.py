"""From a planned cell to its record: the one place where results become words and JSON."""

import time
from dataclasses import asdict
from typing import cast

from driftmatrix.checking.cell import check_cell, record_cell
from driftmatrix.checking.figures import no_figures
from driftmatrix.checking.keeper import Keeper
from driftmatrix.checking.result import CellResult, RequestResult, urgency
from driftmatrix.cleared import Cleared
from driftmatrix.errors import describe
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.paths import without_home
from driftmatrix.picture import Picture
from driftmatrix.plan.cell import Cell
from driftmatrix.records.blank import error_record, heading
from driftmatrix.records.types import PictureRecord, PlannedCell, ProbeAnswer, ProbeRecord, Record, RequestRecord
from driftmatrix.routes import make_route
from driftmatrix.session import Session
from driftmatrix.statement import Statement, as_json, state
from driftmatrix.verdict import EVIDENCE
from driftmatrix.wording import words


def run_cell(planned: PlannedCell, session: Session) -> Record:
    """Checks one cell and returns its record. It never raises: a failure becomes an `error` record."""
    started = time.perf_counter()
    try:
        route = make_route(cell := Cell.of(planned["cell"]), session)
        keeper = Keeper(cell, planned["id"], session.out)
        result = (
            record_cell(route, keeper.trace)
            if cell.keep_traces == "only"
            else check_cell(route, watch=keeper.case, inspected=keeper.inspected)
        )
        _remember(result, cell, session.cleared)
        return to_record(planned, result, session.tokenizer, time.perf_counter() - started)
    except Exception as error:
        return error_record(planned, describe(error), time.perf_counter() - started)


def _remember(result: CellResult, cell: Cell, cleared: Cleared) -> None:
    """Spares later cells the checks that found nothing here."""
    if result.judged and result.judged["basis"] in ("given", "reported"):  # which later cells take as stated
        cell = cell.but(precision=result.judged["precision"])
    for one in result.requests:
        if "front_end" in one.answers and one.answers["front_end"].verdict not in ("drift", "error") and result.passes:
            cleared.add_tokenizer(cell)
        if one.figures.get("modules") and result.passes:
            cleared.add_modules(cell, len(one.request.ids) + one.request.output)


def to_record(planned: PlannedCell, result: CellResult, tokenizer: Tokenizer, seconds: float) -> Record:
    requests = result.requests
    leader = result.leader.request.name
    compared = [one.tokens_equal for one in requests if one.tokens_equal is not None]
    probes = dict.fromkeys(name for one in requests for name in one.answers)
    return {
        **heading(planned),
        "not_applied": list(result.not_applied),
        "verdict": result.leader.verdict,
        "finding": words(*result.said),
        "brief": words(*result.brief, brief=True),
        "leader": next(index for index, one in enumerate(requests) if one is result.leader),
        "evidence": [kind for kind in EVIDENCE if any(kind in one.evidence for one in requests)],
        "weak": any(one.evidence in (("ids",), ("text",)) for one in requests),
        "first_difference": min(
            (one.first_difference for one in requests if one.first_difference is not None), default=None
        ),
        "tokens_equal": all(compared) if compared else None,
        "stage": result.explained.decision.stage,
        "other_stages": list(result.explained.decision.other_stages),
        "cause": result.cause,
        "operator": result.operator,
        "suspects": list(result.suspects),
        "judged": result.judged,
        "sharpness": result.sharpness,
        "edges": list(result.edges),
        "requests_read": result.read,
        "requests": [_request(one, tokenizer, whole=not result.passes) for one in requests],
        "probes": [
            _probe(name, [(one.request.name, one.answers[name]) for one in requests if name in one.answers], leader)
            for name in probes
        ],
        "provenance": result.provenance,
        "seconds": {"total": round(seconds, 3), "live": round(result.live_seconds, 3)},
        "extensions": {},
        "batch": result.batch,
        "saw_pictures": None if tokenizer.processor.placeholder is None else result.saw_pictures,
    }


def _request(result: RequestResult, tokenizer: Tokenizer, whole: bool) -> RequestRecord:
    """With `whole`, it holds the pictures' own files, from which a reproducer is made."""
    request, decision, cause = result.request, result.decision, result.decision.cause
    fields: dict[str, object] = {
        "name": request.name,
        "prompt_ids": list(request.ids),
        "prompt_text": tokenizer.decode(request.ids),
        "expect": request.expect,
        "verdict": result.verdict,
        "finding": words(*decision.said, *decision.notes),
        "statements": as_json([*decision.said, *decision.notes]),
        "evidence": list(result.evidence),
        "first_difference": result.first_difference,
        "tokens_equal": result.tokens_equal,
        "stage": decision.stage,
        "other_stages": list(decision.other_stages),
        "cause": cause
        and {
            "name": cause.name,
            "detail": words(cause.detail),
            "also": list(cause.also),
            "parameters": as_json(cause.parameters),
        },
        "sampler": None if request.sampler is None else asdict(request.sampler),
        "extensions": {name: answer.data for name, answer in result.answers.items() if answer.data},
    }
    if request.pictures:
        fields["pictures"] = [_picture(picture, whole) for picture in request.pictures]
    if (chat := request.chat) and (chat.pictures or chat.tools):
        fields["chat"] = {"messages": chat.messages, "tools": chat.tools, "options": chat.options}
    return cast(RequestRecord, fields | no_figures(request, tokenizer) | result.figures)


def _picture(picture: Picture, whole: bool) -> PictureRecord:
    (width, height), data = picture.upright().size, picture.url if whole else None
    return {
        "name": without_home(picture.name),
        "width": width,
        "height": height,
        "preview": picture.preview().url,
        "data": data,
    }


def _probe(name: str, answers: list[tuple[str, Answer]], leading: str) -> ProbeRecord:
    """A probe's record, headed by its worst answer. Among equals, that for the cell's leading request is taken."""
    request, leader = min(answers, key=lambda pair: (urgency(pair[1])[0], pair[0] != leading, urgency(pair[1])[1]))
    differences = [answer.first_difference for _, answer in answers if answer.first_difference is not None]
    alike = leading in dict(answers) and len({words(answer.said) for _, answer in answers}) == 1
    return {
        "probe": name,
        "verdict": leader.verdict,
        "first_difference": min(differences, default=None),
        "answer": words(leader.said if alike else state("of_request", name=request, said=leader.said)),
        "requests": [_answer(*pair) for pair in answers],
    }


def _answer(request: str, answer: Answer) -> ProbeAnswer:
    return {
        "request": request,
        "verdict": answer.verdict,
        "answer": words(answer.said),
        "first_difference": answer.first_difference,
        "changed_bits": answer.changed_bits,
        "table": [[words(item) if isinstance(item, Statement) else item for item in row] for row in answer.table],
        "readback": answer.readback,
        "parameters": as_json(answer.said),
    }
