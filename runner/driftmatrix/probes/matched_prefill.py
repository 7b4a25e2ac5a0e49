"""The reference, prefilled in other shapes. Which give live's tokens, and which the reference's?

Live's own producer also runs at the reference's shape, which tells a fault of the shape from one of the producer.
"""

from dataclasses import replace

from driftmatrix.probes.subject import Answer, DoesNotApplyError, Subject, Tried, shape_label
from driftmatrix.records.types import Scalar
from driftmatrix.routes.live import LiveRoute
from driftmatrix.verdict import worst


def probe(subject: Subject) -> Answer:
    cell, ids = subject.cell, subject.request.ids
    if cell.hidden and not cell.probe_widths:
        raise DoesNotApplyError("Live's piece size is not known. List sizes to try in probe.widths.")
    shapes = {shape_label(width, len(ids)): width for width in (cell.width, None, *cell.probe_widths)}
    tried = {label: subject.replayed(label, subject.baseline.prefilled(ids, width)) for label, width in shapes.items()}
    sentences = [f"With {label}, the reference {one.outcome}." for label, one in tried.items()]
    facts = {} if cell.hidden else {"own_shape": tried[shape_label(cell.width, len(ids))].control}
    rows = list(tried.values())
    if unshaped := _unshaped(subject):
        outcome = unshaped.outcome if unshaped.control.changed_bits else "is bit-equal to the reference"
        sentences.append(f"At the reference's shape, live's producer {outcome}.")
        facts["unshaped"] = unshaped.control
        rows.append(unshaped)
    table: list[list[Scalar]] = [["prefill", "changed bits", "tokens of", "live's cache", "verdict"]]
    table += [[r.control.label, r.control.changed_bits, r.control.gives, r.control.live_cache, r.verdict] for r in rows]
    first = min((row.first_difference for row in rows if row.first_difference is not None), default=None)
    changed = any(row.control.changed_bits for row in rows)
    return Answer(" ".join(sentences), worst(row.verdict for row in rows), changed, first, table, facts=facts)


def _unshaped(subject: Subject) -> Tried | None:
    cell, tokens = subject.cell, len(subject.request.ids)
    if not isinstance(subject.route, LiveRoute):
        return None
    plain = replace(cell.alone(), width=cell.reference_width, padding="none", input=tokens)
    if cell.batch == 1 and cell.width in (tokens, None) and plain.width is None:
        return None  # it already is
    (prefilled,) = subject.route.varied(plain).prefill([subject.request])
    return subject.replayed("live's producer, at the reference's shape", prefilled)
