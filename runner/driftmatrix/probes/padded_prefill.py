"""The reference, its prefill padded to live's width. Does padding reproduce live, the reference, or neither?"""

from driftmatrix.probes.subject import Answer, DoesNotApplyError, Subject, same_prefill
from driftmatrix.routes.producers.transformers import TransformersProducer


def probe(subject: Subject) -> Answer:
    cell, ids = subject.built_in.cell, subject.request.ids
    pads = 0 if cell.width is None or cell.padding == "none" else -len(ids) % cell.width
    if not pads:
        raise DoesNotApplyError("Live's prefill of this prompt has no pads.")
    producer = TransformersProducer(subject.baseline.reference().model, cell.width, cell.padding, cell.precision)
    (padded,) = producer.prefill([ids])
    label = f"{cell.padding} padding to {cell.width}"
    if same_prefill(padded, subject.baseline.prefilled(ids, cell.width)):  # the same pieces, unpadded
        return Answer(f"{label.capitalize()} changes no bit, which is no evidence.", "exact", False)
    tried = subject.replayed(label, padded)
    exactly = " Its cache is live's, bit for bit." if tried.control.live_cache else ""
    return tried.answer(f"{label.capitalize()} {tried.outcome}.{exactly}", padded=tried.control)
