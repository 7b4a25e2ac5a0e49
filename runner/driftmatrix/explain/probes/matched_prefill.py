"""The reference, prefilled in other shapes. Which give live's tokens, and which the reference's?

Live's own producer also runs at the reference's shape, which tells a fault of the shape from one of the producer.
"""

from dataclasses import replace

from driftmatrix.explain.case import Case, DoesNotApplyError, shape_of
from driftmatrix.explain.facts import Control
from driftmatrix.explain.probes.answer import Answer, Table
from driftmatrix.routes.abilities import Varies
from driftmatrix.statement import state
from driftmatrix.verdict import worst


def probe(case: Case) -> Answer:
    cell, ids, known = case.cell, case.request.ids, case.applies("width")
    if not known and not cell.probe_widths:
        raise DoesNotApplyError(state("matched_prefill.unknown"))
    shapes = [shape_of(width, len(ids)) for width in (cell.width if known else None, None, *cell.probe_widths)]
    distinct = {shape.values["width"]: shape for shape in shapes}
    rows = [case.replayed(case.reference.prefilled(ids, width), shape) for width, shape in distinct.items()]
    tried, unshaped = [(row.label, row.outcome) for row in rows], _unshaped(case)
    facts = {"own_shape": rows[0] if known else None, "unshaped": unshaped}
    rows += [unshaped] if unshaped else []
    table: Table = [["prefill", "changed bits", "tokens of", "live's cache", "verdict"]]
    table += [[row.label, row.changed_bits, row.gives, row.live_cache, row.verdict] for row in rows]
    first = min((row.first_difference for row in rows if row.first_difference is not None), default=None)
    said = state("matched_prefill", shapes=tried, unshaped=unshaped and unshaped.outcome, changed=rows[-1].changed_bits)
    changed = any(row.changed_bits for row in rows)
    return Answer(said, worst(row.verdict for row in rows), changed, first, table, facts=facts)


def _unshaped(case: Case) -> Control | None:
    cell, tokens = case.cell, len(case.request.ids)
    plain = replace(cell.alone(), width=cell.reference_width, padding="none", input=tokens)
    already = cell.batch == 1 and cell.width in (tokens, None) and plain.width is None
    if already or not (route := case.route.offers(Varies)):
        return None
    (prefilled,) = route.varied(plain).prefill([case.request])
    return case.replayed(prefilled, state("shape.unshaped"))
