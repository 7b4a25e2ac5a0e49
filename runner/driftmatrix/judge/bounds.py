"""How many times the floor a healthy route may be."""

from typing import Literal

RatioName = Literal["logits", "position", "choice", "layer", "slot"]

BOUNDS: dict[RatioName, float] = {
    "logits": 2.5,
    "position": 5.0,
    "choice": 6.0,
    "layer": 3.0,
    "slot": 5.0,
}

ENOUGH = 16
"""Positions with logits that are always enough for a verdict. With fewer, the whole interval must be within bounds."""

MAGNIFIED = 3.0
"""How much wider the slot ratio's interval is at a position that magnifies rounding. One draw of the floor says
little there, so an excess is `inconclusive` for longer before it is `drift`."""
