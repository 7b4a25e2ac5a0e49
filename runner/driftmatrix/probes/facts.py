"""All that is known about one request, as plain data. Probes add to it, and `stages` reads it."""

from dataclasses import dataclass
from typing import Literal

from driftmatrix.verdict import Verdict


@dataclass(frozen=True)
class Control:
    """One rerun with one thing changed."""

    label: str
    changed_bits: bool
    """Against what it was changed from. If not, it is no evidence."""
    gives: Literal["live", "reference", "both", "neither"]
    """Whose tokens, up to and including the first difference."""
    drifts: bool = False
    live_cache: bool = False
    """Its cache is live's, bit for bit."""
    live_logits: bool = False
    """So are its logits."""


@dataclass(frozen=True)
class Facts:
    """None means not known."""

    verdict: Verdict
    reason: str = ""
    precision: str = "bf16"
    first_difference: int | None = None
    before_eos: bool | None = None
    """None where neither output has an end token."""
    margin_steps: float | None = None
    """The narrower of the two sides' leads at the first difference."""
    oracle_prefers: Literal["live", "reference", "neither"] | None = None

    # Seen in live's own trace.
    hidden: bool = False
    """A server: nothing between prompt and output can be seen."""
    prompt_changed: bool = False
    not_greedy: bool = False
    reshaped: bool = False
    """Live's prefill has pieces, pads or a batch that the reference's has not, or the reverse."""
    cache_differs: bool = False
    cache_drifts: bool = False
    handover_rounds: bool = False
    handover_fails: bool = False
    decoded_differs: bool = False
    """The decoder's own K and V, before the first difference."""
    decoded_drifts: bool = False
    unsteady: bool = False
    """Two runs of live differ in some bit."""
    erratic: bool = False
    """They differ by more than the floor."""

    # From probes.
    probed: frozenset[str] = frozenset()
    """Those that ran, or do not apply."""
    steady: bool = False
    """A rerun was bit-equal."""
    own_shape: Control | None = None
    """The reference, prefilled in live's pieces."""
    reference_shape: str = "a whole-prompt prefill"
    padded: Control | None = None
    unshaped: Control | None = None
    """Live's producer at the reference's shape, compared with the reference."""
    travels: Control | None = None
    """Live's cache in the reference's decoder."""
    stays: Control | None = None
    """The reference's cache in live's decoder."""
    stays_in_head: bool = False
    """There, the decoder's own K and V were the reference's."""
    solo: Control | None = None
