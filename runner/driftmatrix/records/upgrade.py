"""Brings a record or a plan of an earlier format version up to today's, in memory. Its file stays as it is."""

from collections.abc import Callable
from typing import Any

from driftmatrix.plan.names import RERUNS
from driftmatrix.records.schemas import VERSIONS, Kind

JsonObject = dict[str, Any]


def upgraded(kind: Kind, data: JsonObject) -> JsonObject:
    """`data` must fit the schema of its own version."""
    while (version := data["schema_version"]) < VERSIONS[kind]:
        data = {**_STEPS[kind, version](data), "schema_version": version + 1}
    return data


def _plan_from_1(plan: JsonObject) -> JsonObject:
    return {**plan, "reused": []}


def _record_from_1(record: JsonObject) -> JsonObject:
    requests = [_request_from_1(request) for request in record["requests"]]
    probes = [
        {**probe, "requests": [{**answer, "parameters": {}} for answer in probe["requests"]]}
        for probe in record["probes"]
    ]
    counted = _with_reruns_counted(
        {
            **record,
            "requests": requests,
            "probes": probes,
            "operator": None,
            "requests_read": len(requests),
            "extensions": {},
        }
    )
    return {**counted, "brief": counted["finding"], "leader": None}


def _record_from_2(record: JsonObject) -> JsonObject:
    return {**record, "judged": None, "sharpness": None, "edges": []}


def _request_from_1(request: JsonObject) -> JsonObject:
    return {
        **request,
        "cause": request["cause"] and {**request["cause"], "parameters": {}},
        "kv_map": request["kv_map"] and {**request["kv_map"], "sides": ["K", "V"]},
        "states": [],
        "rounding": None,
        "statements": [],
        "first_logprobs": [],
        "sampler": None,
        "trace_files": [],
        "operators": [],
        "modules": None,
        "extensions": {},
    }


def _with_reruns_counted(record: JsonObject) -> JsonObject:
    """Version 1 let a cell pass although a probe that only ran live again had found drift."""
    found = [probe["probe"] for probe in record["probes"] if probe["probe"] in RERUNS and probe["verdict"] == "drift"]
    if not found or record["verdict"] == "drift":
        return record
    lead = f"The {found[0]} probe ran live again and found drift. The first run was {record['verdict']}:"
    return {**record, "verdict": "drift", "finding": f"{lead} {record['finding']}"}


_STEPS: dict[tuple[Kind, int], Callable[[JsonObject], JsonObject]] = {
    ("record", 1): _record_from_1,
    ("record", 2): _record_from_2,
    ("plan", 1): _plan_from_1,
}
