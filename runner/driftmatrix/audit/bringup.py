"""The figures that a bring-up report states, for cells that ran the `importers` probe."""

from collections.abc import Iterable, Sequence

from driftmatrix.audit.row import Row, numbered, probes_of, requests_of
from driftmatrix.notation import digits
from driftmatrix.records.types import ProbeRecord, RequestRecord


def bringup_cells(rows: Sequence[Row]) -> list[tuple[int, Row, dict[str, str]]]:
    """The number, the live row and the figures of each cell that ran the `importers` probe."""
    return [(number, row, found) for number, row, _ in numbered(rows) if (found := bringup(row))]


def bringup(row: Row) -> dict[str, str]:
    """The cell's figures by their descriptions; empty if it did not run the `importers` probe."""
    probe = next((probe for probe in probes_of(row) if probe["probe"] == "importers"), None)
    if probe is None or probe["verdict"] == "skipped" or not (requests := requests_of(row)):
        return {}

    def share(hits: Iterable[bool]) -> str:
        return f"{sum(hits)}/{len(requests)}"

    times = [seconds for request in requests for seconds in request["live"]["prefill_seconds"]]
    return {
        "first tokens equal to the oracle's": share(_starts_with(r, [r["oracle_first_token"]]) for r in requests),
        "first tokens equal to the reference's": share(_starts_with(r, r["reference"]["ids"]) for r in requests),
        "handed-over sequences equal to the reference's": share(r["tokens_equal"] is True for r in requests),
        "decode logits bit-equal between the two importers": share(
            answer["changed_bits"] is False for answer in probe["requests"]
        ),
        "readbacks exact": _readbacks(probe),
        f"relative RMS of K against {_oracle(row)}": _percent([r["errors"]["key"] for r in requests]),
        f"relative RMS of V against {_oracle(row)}": _percent([r["errors"]["value"] for r in requests]),
        f"relative RMS of last logits against {_oracle(row)}": _percent([r["errors"]["last_logits"] for r in requests]),
        "first prefill": _range(times[:1], "s"),
        "later prefills": _range(times[1:], "s"),
    }


def _oracle(row: Row) -> str:
    return "FP64" if row.head and "64" in row.head["provenance"]["precision"].get("oracle", "") else "FP32"


def _starts_with(request: RequestRecord, ids: Sequence[int | None]) -> bool:
    return bool(request["live"]["ids"] and ids) and request["live"]["ids"][0] == ids[0]


def _readbacks(probe: ProbeRecord) -> str:
    seen = [answer["readback"] for answer in probe["requests"] if answer["readback"]]
    return f"{sum(one['exact'] for one in seen)}/{sum(one['total'] for one in seen)}" if seen else "not measured"


def _percent(fractions: list[float | None]) -> str:
    seen = [100 * fraction for fraction in fractions if fraction is not None]
    lost = len(fractions) - len(seen)
    return _range(seen, "%") + (f" ({lost} not finite or not seen)" if lost and seen else "")


def _range(values: list[float], unit: str) -> str:
    if not values:
        return "not measured"
    low, high = (digits(value) for value in (min(values), max(values)))
    return f"{low} {unit}" if low == high else f"{low} to {high} {unit}"
