"""What the frameworks' figures would be for a batch of rollouts if the two sides differed by rounding alone."""

from dataclasses import replace

from driftmatrix.judge.logprobs import Processing
from driftmatrix.judge.mismatch import Mismatch
from driftmatrix.plan.names import Precision
from driftmatrix.reference.reference import ModelReference
from driftmatrix.reference.rollouts import scored_logits
from driftmatrix.routes.abilities import HoldsRollouts
from driftmatrix.sampler import Sampler

_PRECISIONS: tuple[Precision, ...] = ("bf16", "head_fp32", "fp16")


def forecast(route: HoldsRollouts, reference: ModelReference) -> dict[Precision, list[float]]:
    """Each side is taken to round as the reference does, and independently of the other. It takes a sample."""
    matmul = "widened" if reference.cell.reference_device == "cpu" else None  # where FP16's own kernels are very slow
    cells = [reference.cell.but(precision=precision, **{"reference.matmul": matmul}) for precision in _PRECISIONS]
    floors = [replace(reference, cell=cell, weights=reference.weights.claimed_by(cell)).floor_model() for cell in cells]
    mismatches = [Mismatch() for _ in floors]
    for one, logits in scored_logits(reference, [reference.oracle_model(), *floors], route.sample[::2]):
        processing = Processing(Sampler(route.settings[one.declared].taken_after["trainer"].temperature), False, 0)
        true, *rounded = (processing.logprobs(each, one.chosen) for each in logits)
        for mismatch, own in zip(mismatches, rounded, strict=True):
            mismatch.add(true, true + 2**0.5 * (own - true))
    return {precision: one.figures() for precision, one in zip(_PRECISIONS, mismatches, strict=True)}
