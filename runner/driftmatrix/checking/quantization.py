"""What a cell adds about quantization: what its floor holds, and with `quant.source`, the conversion and its cost."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

from driftmatrix.checking.findings import Decision, Finding, failure, note
from driftmatrix.checking.result import CellResult
from driftmatrix.errors import RouteError
from driftmatrix.explain.conversion import Conversion, compare_with_source
from driftmatrix.explain.diagnosis import Diagnosis
from driftmatrix.judge.cost import cost_of
from driftmatrix.models.weights import Weights
from driftmatrix.plan.checks import source_of
from driftmatrix.reference.reference import ModelReference
from driftmatrix.reference.scoring import run_pass
from driftmatrix.session import Session
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request, Trace

_REQUESTS, _POSITIONS = 16, 256
"""The cost is measured on the last positions of the first requests."""
_FEWEST_BITS = 12
"""Weights of fewer bits on average are quantized."""


def quantized(reference: ModelReference) -> dict[str, str]:
    """What is quantized, as fields of a record's provenance."""
    claim, scheme = reference.weights.claim, reference.weights.loader.scheme
    stored = scheme and f"{scheme.format}, down to {scheme.bits} bits"
    found = {
        "checkpoint": stored,
        "weights": reference.cell.quant.weights,
        "kv": claim.kv,
        "activations": claim.activations,
    }
    return {name: value for name, value in found.items() if value}


def with_quantization(
    result: CellResult, session: Session, reference: ModelReference, runs: Mapping[Request, Trace]
) -> CellResult:
    first = result.leader
    if first.verdict == "error":
        return result
    says_so = first.decision.reason is not None and first.decision.reason.kind == "off_the_grid"
    leader = first.adding(note(_in_the_floor(reference, says_so)))
    if first.verdict in ("drift", "inconclusive") and not result.names_a_cause and not quantized(reference):
        leader = leader.adding(note(_reported(result.provenance["server"], reference.weights.size.total)))
    if reference.cell.quant.source:
        leader = leader.adding(*_of_conversion(leader.decision, session, reference, runs))
    return replace(
        result, requests=[replace(leader, examined=True) if one is first else one for one in result.requests]
    )


def _of_conversion(
    live: Decision, session: Session, reference: ModelReference, runs: Mapping[Request, Trace]
) -> Iterator[Finding]:
    try:
        conversion, cost = _against_source(session, reference, runs)
    except (RouteError, MemoryError) as error:
        yield failure(error)
        return
    yield note(conversion.summary, cost)
    for fault in conversion.faults[:1]:
        said = (conversion.finding, state("conversion.live", verdict=live.verdict), *live.said)
        cause = Diagnosis("conversion", fault.found)
        yield Finding("drift", said[0], said, stage="conversion", cause=cause, operator=fault.module)


def _reported(server: Mapping[str, str], parameters: int) -> Statement | None:
    """What a server says of its own quantization. Its grid may be one that no search can repeat, as a K-quant's is."""
    name, size = server.get("quantization", ""), server.get("weight_bytes", "")
    if name.upper() not in ("", "F32", "F16", "BF16", "NONE", "UNKNOWN"):
        return state("note.server_quantized", name=name[:40], bits=None)
    bits = 8 * int(size) / parameters if size.isdecimal() else 16
    return state("note.server_quantized", name=None, bits=bits) if bits < _FEWEST_BITS else None


def _in_the_floor(reference: ModelReference, is_off_the_grid: bool) -> Statement | None:
    claim, keys = reference.weights.claim, quantized(reference)
    wide = [f"quant.{key}={keys[key]}" for key in ("weights", "kv", "activations") if key in keys]
    settled = claim.settled and not is_off_the_grid and wide[0]
    return state("note.quantized", keys=wide[claim.settled :], settled=settled) if claim else None


def _against_source(
    session: Session, reference: ModelReference, runs: Mapping[Request, Trace]
) -> tuple[Conversion, Statement]:
    cell, device = reference.cell, reference.cell.reference_device
    source = session.once(("source", cell.quant.source), lambda: Weights(source_of(cell)))
    texts = [(*request.ids, *(trace.tokens or ())) for request, trace in islice(runs.items(), _REQUESTS)]
    limit = getattr(reference.oracle_model().config, "max_position_embeddings", None)
    texts = [text[:limit] for text in texts]
    conversion = session.once(
        ("conversion", cell.quant.source),
        lambda: compare_with_source(session.weights.adapted(None), source, texts[0], device),
    )
    claim = reference.weights.claim
    ours = reference.weights.under(replace(claim, settled=bool(claim.weights)))
    models = [weights.oracle(reference.oracle_dtype, device) for weights in (source.adapted(ours.adapter), ours)]
    pairs = ([run_pass(model, text, keep=min(len(text), _POSITIONS))[0] for model in models] for text in texts)
    return conversion, cost_of(((truth, logits) for truth, logits in pairs), reference.tokenizer.size)
