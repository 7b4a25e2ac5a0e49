"""How figures are written, in findings and in every format of the audit alike. None has an exponent."""

import math
from decimal import Decimal

_LARGEST = 10**6


def ratio_text(ratio: float) -> str:
    if not math.isfinite(ratio):
        return "NaN"
    return f"{ratio:.1f}" if ratio < 99.95 else f"{ratio:,.0f}" if ratio <= _LARGEST else f"over {_LARGEST:,}"


def digits(value: float, count: int = 3) -> str:
    """The value to this many significant digits."""
    return f"{Decimal(f'{value:.{count}g}'):,f}"


def percent(share: float) -> str:
    return f"{digits(100 * share, 2)} %" if share < 0.1 else f"{100 * min(share, 1e12):,.0f} %"
