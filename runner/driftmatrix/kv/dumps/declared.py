"""What the user says about a dump."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Declared:
    """The config's `kv.*` keys."""

    layout: str | None = None
    rope: str | None = None
    """`adjacent` reorders K into transformers' order; `halves` leaves it as stored."""
    length: int | None = None
    """How many leading tokens are valid."""
    ids: str | None = None
    """The path of a file of token ids."""
    blocks: str | tuple[int, ...] | None = None
    """The block table, or a flat layout's slot mapping: the numbers, or a file's path."""
    row: int | None = None
    """Which request of a batch."""
    dtype: str | None = None
    """What raw 16-bit values are: `bf16` or `fp16`."""
