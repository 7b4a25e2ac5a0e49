"""How many times the floor a healthy route may be."""

from typing import Literal

RatioName = Literal["logits", "position", "choice", "layer", "slot"]

# Beside each is the largest ratio in 320 healthy requests of `benchmarks/calibrate.py`; docs/verdict.md has the runs.
BOUNDS: dict[RatioName, float] = {
    "logits": 2.5,  # 1.5; 2.4 for a single position
    "position": 5.0,  # 2.8
    "choice": 6.0,  # 3.9
    "layer": 3.0,  # 2.4
    "slot": 6.0,  # 5.1
}

ENOUGH = 16
"""Positions with logits that are always enough for a verdict. With fewer, the whole interval must be within bounds."""

MAGNIFIED = 3.0
"""The allowance at a position that magnifies rounding, where one draw of the floor says little. In the same requests
the first token reached 10.8 x the floor, about three times what other positions did at that precision."""
