"""All that audit.html shows of one cell, worked out here so that the page's script only draws."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from driftmatrix.audit.axes import ABSENT, NOT_APPLIED, show
from driftmatrix.audit.bringup import bringup
from driftmatrix.audit.coverage import missed_expectation, provenance
from driftmatrix.audit.figures import evidence_names, figures, ratio_text, shared_characters
from driftmatrix.audit.findings import probe_label, renderings
from driftmatrix.audit.glossary import stage_in_words
from driftmatrix.audit.modules import CORRECTION, MATCH_COLUMNS, match_rows, picture
from driftmatrix.audit.pictures import kv_picture, states_picture
from driftmatrix.audit.row import Row, not_applied, repro_of, rerun_of
from driftmatrix.audit.text import count, visible
from driftmatrix.notation import digits
from driftmatrix.records.types import (
    Candidate,
    Cause,
    Divergence,
    Modules,
    Operator,
    Output,
    ProbeRecord,
    RatioRecord,
    Record,
    RequestRecord,
)
from driftmatrix.verdict import VERDICTS, Gate

Data = dict[str, Any]
Table = list[list[str]]  # a header row, then rows

_RATIOS = {
    "logits": "logits, pooled",
    "position": "logits, worst position",
    "choice": "chosen token, behind the oracle's best",
    "layer": "KV, worst layer and head",
    "slot": "KV, worst slot",
    "state": "other states, the worst",
}
_ERRORS = {"key": "the prompt's K", "value": "the prompt's V", "last_logits": "last prefill logits"}
_ERRORS_NOTE = (
    "K and V are pooled here over every layer and head, and over the prompt's positions alone. So they stay at the "
    "floor where a fault is in a few squares of the map, or in the output's positions. They do not decide the verdict."
)


def detail(row: Row, passages: dict[str, int], gate: Gate) -> Data:
    """`passages` numbers the prompts as they are met: cells share them, and they are most of a long cell's size."""
    ignored = not_applied(row)
    config = [
        [key, NOT_APPLIED if key in ignored else show(key, value)]
        for key, value in row.cell.items()
        if key in ignored or value not in (None, []) or key in ("input", "width")
    ]
    record = row.record
    requests = record["requests"] if record else []
    facts = {
        "error": f"{error} times what rounding gives" if (error := figures(row).error) not in (ABSENT, "NaN") else None,
        "where": stage_in_words(row.stage),
        "other stages that change bits": record and ", ".join(record["other_stages"]),
        "cause": row.cause and figures(row).cause,
        "operator": row.operator,
        "evidence": ", ".join(evidence_names(row)) + (" (weak)" if record and record["weak"] else ""),
        "conflicting record, from": row.conflict,
    }
    origin = (
        {**provenance(record), "fingerprint": record["fingerprint"], "finished": record["finished"]} if record else {}
    )
    data = {
        "finding": row.finding,
        "facts": _pairs(facts),
        "bringup": _pairs(bringup(row)),
        "renderings": next(
            filter(
                None,
                (
                    renderings(one["parameters"])
                    for probe in (record["probes"] if record else ())
                    for one in probe["requests"]
                ),
            ),
            [],
        ),
        "requests": [_request(request, passages) for request in requests],
        "opens_at": _leader(record) if record else 0,
        "probes": [_probe(probe) for probe in record["probes"]] if record else [],
        "repro": repro_of(row, gate),
        "rerun": rerun_of(row),
        "config": config,
        "provenance": _pairs(origin),
    }
    return {key: _visible(value) for key, value in data.items()}


def _leader(record: Record) -> int:
    """The request that set the cell's verdict. A record of the first format does not say, so there it is the worst."""
    requests, stated = record["requests"], record["leader"]
    return min(range(len(requests)), key=lambda at: _interest(requests[at]), default=0) if stated is None else stated


def _interest(request: RequestRecord) -> tuple[int, bool, float]:
    first = request["first_difference"]
    return VERDICTS.index(request["verdict"]), not request["modules"], math.inf if first is None else first


def _request(request: RequestRecord, passages: dict[str, int]) -> Data:
    outputs = {"live": request["live"], "reference": request["reference"]}
    by_token = all(output["pieces"] for output in outputs.values())
    return {
        "name": request["name"],
        "verdict": request["verdict"],
        "finding": request["finding"],
        "facts": _pairs(_facts(request)),
        "passage": passages.setdefault(visible(request["prompt_text"]), len(passages)),
        "prompt_size": count(len(request["prompt_ids"]), "token"),
        "first_difference": request["first_difference"],
        "outputs": [_output(side, output, request, by_token) for side, output in outputs.items()],
        "top": _top(request["divergence"], request) if request["divergence"] else None,
        "ratios": _ratios(request["ratios"]),
        "errors": _errors(request),
        "steps": {"live": _rounded(request["step_error"]), "floor": _rounded(request["step_floor"])},
        "map": kv_picture(request["kv_map"], request["ratios"], len(request["prompt_ids"]))
        if request["kv_map"]
        else None,
        "states": states_picture(request["states"], request["ratios"]) if request["states"] else None,
        "modules": _modules(request["modules"], request["operators"]) if request["modules"] else None,
        "pictures": [
            {key: one[key] for key in ("name", "width", "height", "preview")} for one in request.get("pictures", ())
        ],
        "renderings": renderings(request["cause"]["parameters"]) if request["cause"] else [],
        "timings": _timings(outputs),
        "not_comparable": _not_comparable(request),
        "errors_note": _ERRORS_NOTE * (request["errors"]["key"] is not None),
    }


def _modules(modules: Modules, operators: Sequence[Operator]) -> Data:
    faults, matches = [[one["path"] or "the model", one["detail"]] for one in operators], match_rows(modules)
    return {
        "picture": picture(modules),
        "faults": faults if len(faults) > 1 else [],
        "matches": matches and [list(MATCH_COLUMNS), *matches],
        "correction": CORRECTION,
    }


def _facts(request: RequestRecord) -> Data:
    repeats, readback, served, missed = request["repeats"], request["readback"], request["served"], None
    if request["expect"]:
        missed = f'"{request["expect"]}": {missed_expectation(request) or "both sides have it"}'
    agreement = "bit-equal" if repeats["bit_equal"] else "other bits" if repeats["tokens_equal"] else "other tokens"
    return {
        "cause": _cause(request["cause"]) if request["cause"] else None,
        "expected text": missed,
        "repeats": repeats["count"] > 1 and f"{repeats['count']}, {agreement}",
        "readbacks exact": readback and f"{readback['exact']}/{readback['total']}",
        "server": served and ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in served.items() if v is not None),
        "KV file": request["kv_file"],
        "trace files": ", ".join(request["trace_files"]),
    }


def _cause(cause: Cause) -> str:
    also = f" Also fits: {', '.join(cause['also'])}." if cause["also"] else ""
    return f"{'not found' if cause['name'] == 'unexplained' else cause['name']}: {cause['detail']}.{also}"


def _output(side: str, output: Output, request: RequestRecord, by_token: bool) -> Data:
    """One side's output as the page shows it. If either side has no token ids, it is text, cut where the two part."""
    shared = len(output["text"]) if request["tokens_equal"] is not False else shared_characters(request)
    return {
        "side": side,
        "size": f"{output['returned']} of {count(output['asked'], 'token')}",
        "eos_at": output["eos_at"],
        **({"pieces": output["pieces"], "ids": output["ids"]} if by_token else {}),
        **({} if by_token else {"same": output["text"][:shared], "other": output["text"][shared:]}),
    }


def _top(divergence: Divergence, request: RequestRecord) -> Data:
    lists, index = (divergence["live_top"], divergence["reference_top"], divergence["oracle_top"]), divergence["index"]
    ours, theirs = (
        repr(pieces[index]) if index < len(pieces) else "its end"
        for pieces in (request["live"]["pieces"], request["reference"]["pieces"])
    )

    def lead(side: str, own: str, other: str, steps: float | None) -> str:
        if steps == 0:
            return f"{side} scored the two alike."
        return (
            f"{side} scored {own} above {other} by {steps:.3g} step{'s' * (steps != 1)} of its dtype." if steps else ""
        )

    notes = [
        f"Live chose {ours}, and the reference {theirs}.",
        lead("Live", ours, theirs, divergence["live_margin_steps"]),
        lead("The reference", theirs, ours, divergence["reference_margin_steps"]),
        f"The oracle picks { {'live': ours, 'reference': theirs}.get(divergence['oracle_prefers'], 'a third token') }.",
    ]
    live = "live, logits" if "logits" in request["evidence"] else "live, logprobs"
    late = "" if divergence["before_eos"] else ", after the end token"
    return {
        "title": f"The five best tokens at output token {index}{late}",
        "note": " ".join(filter(None, notes)),
        "columns": ["", live, "reference, logits", "oracle, logits"],
        "rows": [[_candidate(one) for one in rank] for rank in zip_longest(*lists)],
    }


def _candidate(candidate: Candidate | None) -> Data | None:
    if candidate is None:
        return None
    return {**candidate, "value": "NaN" if candidate["value"] is None else f"{candidate['value']:.4f}"}


def _ratios(ratios: Sequence[RatioRecord]) -> Table:
    def interval(ratio: RatioRecord) -> str:
        return ABSENT if ratio["low"] is None else f"{ratio_text(ratio['low'])} to {ratio_text(ratio['high'])}"

    def size(ratio: RatioRecord) -> str:
        value = math.inf if ratio["ratio"] is None else ratio["ratio"]
        return ratio_text(value) + (" ▲ over" if value > ratio["bound"] else "")

    rows = [[_RATIOS[one["name"]], size(one), interval(one), f"{one['bound']:.3g}", one["where"]] for one in ratios]
    return [["what", "ratio", "range allowed for chance", "bound", "where"], *rows] if rows else []


def _errors(request: RequestRecord) -> Table:
    sides: list[Data] = [dict(request["errors"]), dict(request["floor"])]
    named = {**{key: (f"{name}, relative RMS", 100, "%") for key, name in _ERRORS.items()}, "kl": ("KL", 1, "nats")}
    rows = [
        [name, *(ABSENT if side[key] is None else f"{digits(scale * side[key])} {unit}" for side in sides)]
        for key, (name, scale, unit) in named.items()
        if any(side[key] is not None for side in sides)
    ]
    return [["against the oracle", "live", "floor"], *rows] if rows else []


def _timings(outputs: dict[str, Output]) -> Table:
    def seconds(values: Sequence[float]) -> str:
        return ", ".join(map(digits, values[:5])) + (", ..." if len(values) > 5 else "") or ABSENT

    rows = [
        [
            side,
            *(
                seconds(part)
                for times in (one["prefill_seconds"], one["total_seconds"])
                for part in (times[:1], times[1:])
            ),
        ]
        for side, one in outputs.items()
    ]
    is_timed = any(value != ABSENT for row in rows for value in row[1:])
    return [["seconds", "first prefill", "warm prefills", "first total", "warm totals"], *rows] if is_timed else []


def _not_comparable(request: RequestRecord) -> str | None:
    if request["timings_comparable"]:
        return None
    if not request["reference"]["total_seconds"]:
        return "the reference scored live's tokens in one pass, and did not decode them."
    if request["tokens_equal"] is False:
        return "the two did not decode the same tokens from start to end."
    return "live ran elsewhere, and was not timed here."


def _probe(probe: ProbeRecord) -> Data:
    def text(value: object) -> str:
        return f"{value:.6g}" if isinstance(value, float) else ABSENT if value is None else str(value)

    answers = [
        {"request": one["request"], "answer": one["answer"], "table": [list(map(text, row)) for row in one["table"]]}
        for one in probe["requests"]
    ]
    return {"probe": probe_label(probe["probe"], probe["verdict"]), "answer": probe["answer"], "requests": answers}


def _rounded(values: Sequence[float | None]) -> list[float | None]:
    return [None if value is None else float(f"{value:.3g}") for value in values]


def _pairs(facts: Data) -> Table:
    return [[name, str(value)] for name, value in facts.items() if value]


def _visible(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _visible(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_visible(item) if isinstance(item, (str, list, dict)) else item for item in node]
    return visible(node) if isinstance(node, str) else node
