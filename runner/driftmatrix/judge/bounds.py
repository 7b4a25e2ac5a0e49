"""How many times the floor a healthy route may be."""

from typing import Literal, NamedTuple

RatioName = Literal["logits", "position", "choice", "layer", "slot", "state"]
BoundName = RatioName | Literal["module", "module_token"]

# Beside each is the largest ratio in 320 healthy requests of `benchmarks/calibrate.py`, which set the bounds, and then
# in 134 of `benchmarks/false_alarms.py`, which checked them. benchmarks/README.md has the runs.
BOUNDS: dict[BoundName, float] = {
    "logits": 2.5,  # 1.5, or 2.4 for a single position; 2.5
    "position": 5.0,  # 2.8; 3.0
    "choice": 6.0,  # 3.9; 3.5
    "layer": 3.0,  # 2.4; 2.8
    "slot": 6.0,  # 5.1; 3.8
    "state": 6.0,  # as for a slot, which is also one position; benchmarks/README.md has the healthy runs
    # One module on live's own inputs, at the median token and at any one token. Beside each is the largest ratio in the
    # healthy runs of `benchmarks/module_bounds.py`, which benchmarks/README.md has.
    "module": 2.0,  # 1.2
    "module_token": 8.0,  # 3.1
}


def allowance_for(requests: int) -> float:
    """The factor on the bounds for each of so many requests, since the worst of more draws is worse.

    The bounds were set on about 300 requests. In a healthy log the largest ratios grew by 1.4 to 1.9 times for each
    tenfold, and from 300 requests to 5,000 by 1.8 and 3.3 times. benchmarks/README.md has the run.
    """
    return float(max(1, requests / 300) ** 0.25)


class _Projection(NamedTuple):
    from_ratio: float = 0.25
    """Under the bounds of a stated precision, faults are tried only where the error of the logits is over this many
    times the floor."""
    fall: float = 1.5
    """The factor by which a fault must cut live's error. The most in 48 healthy requests of `benchmarks/projection.py`
    was 0.83."""
    again: float = 1.2
    """The factor by which the fault must cut the error of the cell's other requests, to which it was not fitted."""
    decisive: float = 4.0
    """A fault that cuts it this far ends the search."""
    resemblance: float = 0.55
    """The least cosine between a drift and the change that a grid makes, where live cannot meet the grid exactly. On
    tiny models in BF16 an FP8 cache had 0.68 to 0.89 with its own grid, and no other fault had over 0.44 with any."""


PROJECTION = _Projection()


class _Pooled(NamedTuple):
    """For evidence that is added up over many requests. `benchmarks/rollouts.py` measures both on healthy runs."""

    sigmas: float = 5.0
    """Standard errors by which live's error must point towards other weights. Healthy ones reached 1.9."""
    against: float = 3.0
    """Standard errors by which a hypothesis must make the error larger to be given up early."""
    ratio: float = 2.0
    """The bound on the mean error of a batch of rollouts, in times the floor's. Healthy ones reached 1.31."""


POOLED = _Pooled()


class _Pointing(NamedTuple):
    """How steadily the error must lean along one module's gain, in standard errors. None of these decides a verdict."""

    leans: float = 3.8
    """On one request of a cell that passes, before the others get a backward pass too."""
    clear: float = 5.0
    """For suspects to be searched, and to be reported in a drift."""
    in_a_pass: float = 6.5
    """For suspects to be reported though no ratio is over its bound."""


POINTING = _Pointing()


class _Fineness(NamedTuple):
    """Errors as a share of the BF16 reference's. FP16 has an eighth of that, and FP32 about 0.0001."""

    fp16: float = 0.2
    fp32: float = 0.005
    least_floor: float = 1e-3
    """Nats. Logprobs in which BF16 itself is no further off say nothing about a precision."""


FINENESS = _Fineness()

USUAL_ROUNDING = {"bf16": 0.12, "head_fp32": 0.12, "fp16": 0.015, "fp32": 1e-4}
"""Nats, RMS over the 20 best logprobs: about what each precision costs, where no oracle measures it. On SmolLM2,
transformers in BF16 was 0.08 from the oracle over 928 steps, and two healthy F16 llama.cpp servers up to 0.01 from each
other."""

BETWEEN_SERVERS = 1.6
"""The factor on the bounds where the floor is a trusted server's own variation, which makes the bound on logprobs 4.
Another healthy kernel reached 2.9 times that variation in `benchmarks/trusted.py`."""

ENOUGH = 16
"""This many positions with logits are always enough for a verdict.

With fewer, the whole range must be within bounds.
"""

MAGNIFIED = 3.0
"""The allowance at a position that magnifies rounding, where one draw of the floor says little. In healthy requests
the first token reached 10.8 x the floor, about three times what other positions did at that precision."""

IMPROVEMENT = 1.5
"""An explanation must cut the error over the floor by this factor. Else any small change, or another draw of the same
rounding, could carry a near miss under its bound."""

SUDDEN = 3.0
"""An error sets in suddenly if it is this many times that of the positions before it. This places a drift, and never
decides a verdict."""
CEILING = 0.25
"""The most that a floor may be, as a share of the values themselves. Beyond it, all zeros would not be clear drift.
Healthy BF16 references reach 0.04 in the logits of SmolLM2 and distilgpt2, and 0.013 in their median KV head."""

CEILING_FP32 = 0.005
"""The ceiling for FP32, whose references reach 0.0002 (the logits of pythia-70m)."""

CEILING_HEAD = 0.9
"""The ceiling for any one head, where zeros would be 1. In BF16, pythia-70m with eager attention reaches 0.58."""

CEILING_STEP = 0.5
"""The ceiling for the logits of any one step. SmolLM2's reach 0.09 in BF16, and another position's logits give 0.8."""
