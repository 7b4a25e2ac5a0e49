"""audit.json, whose schema is `audit.v1.json`. One row a line, so that grep and diff work on it."""

import math
from collections.abc import Iterator

from driftmatrix.audit.figures import error_of, worst_ratios
from driftmatrix.audit.merge import Audit
from driftmatrix.audit.row import LIVE, Row, is_weak, not_applied, probes_of, requests_of
from driftmatrix.audit.text import strict_json
from driftmatrix.records.types import Output, ProbeAnswer, RequestRecord

VERSION = 1

_FIGURES = (
    *("name", "verdict", "finding", "evidence", "first_difference", "tokens_equal", "stage", "other_stages", "cause"),
    *("divergence", "ratios", "errors", "floor", "repeats", "timings_comparable", "readback", "served", "kv_file"),
    *("rounding", "statements", "sampler", "trace_files", "extensions", "operators", "modules"),
)


def pieces(audit: Audit) -> Iterator[str]:
    head = {
        "schema_version": VERSION,
        "name": audit.name,
        "gate": audit.gate,
        "exit_code": audit.exit_code,
        "summary": audit.summary,
        "earlier_failures": len(audit.earlier_failures),
    }
    fields = "".join(f' "{key}": {strict_json(value)},\n' for key, value in head.items())
    yield f'{{\n{fields} "rows": [\n'
    for index, row in enumerate(audit.rows):
        yield ",\n" * bool(index) + f"  {strict_json(_row(row))}"
    yield "\n ]\n}\n"


def _row(row: Row) -> dict[str, object]:
    live = row.head if row.probe == LIVE else None
    return {
        "id": row.id,
        "cell": row.cell,
        "probe": row.probe,
        "verdict": row.verdict,
        "first_difference": row.first_difference,
        "stage": row.stage,
        "cause": row.cause,
        "finding": row.finding,
        "evidence": row.evidence,
        "weak": is_weak(row),
        "tokens_equal": live["tokens_equal"] if live else None,
        "other_stages": live["other_stages"] if live else [],
        "not_applied": not_applied(row),
        "conflict": row.conflict,
        "ratios": worst_ratios(row),
        "requests": [_request(request) for request in requests_of(row)],
        "answers": _answers(row),
        "rerun": live["rerun"] if live else None,
        "provenance": live["provenance"] if live else None,
        "operator": row.operator,
        "requests_read": live["requests_read"] if live else None,
        "reused": row.reused,
        "judged": live["judged"] if live else None,
        "sharpness": live["sharpness"] if live else None,
        "edges": live["edges"] if live else [],
        "suspects": row.suspects,
        "batch": live.get("batch") if live else None,
        "error": error if (error := error_of(row)) is None or math.isfinite(error) else None,
    }


def _request(request: RequestRecord) -> dict[str, object]:
    fields: dict[str, object] = dict(request)
    return {
        **{key: fields[key] for key in _FIGURES},
        "prompt_tokens": len(request["prompt_ids"]),
        "live": _output(request["live"]),
        "reference": _output(request["reference"]),
    }


def _output(output: Output) -> dict[str, object]:
    return {key: value for key, value in output.items() if key != "pieces"}


def _answers(row: Row) -> list[ProbeAnswer]:
    probes = probes_of(row) if row.probe != LIVE else []
    return [answer for probe in probes if probe["probe"] == row.probe for answer in probe["requests"]]
