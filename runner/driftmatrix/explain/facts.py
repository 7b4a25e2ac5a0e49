"""All that is known about one request, as plain data. Probes add to it, and `stages` reads it."""

from dataclasses import dataclass, field
from typing import Literal

from driftmatrix.statement import Statement, state
from driftmatrix.verdict import Verdict


@dataclass(frozen=True)
class Control:
    """One rerun with one thing changed."""

    changed_bits: bool
    """Whether the change altered any bit. A control that altered none is no evidence."""
    gives: Literal["live", "reference", "both", "neither"]
    """Whose tokens, up to and including the first difference."""
    verdict: Verdict = "noise"
    live_cache: bool = False
    """The control's cache is live's, bit for bit."""
    live_logits: bool = False
    """The control's logits are live's, bit for bit."""
    first_difference: int | None = None
    """The first token at which the control's output is not the reference's."""
    label: Statement | None = None
    """The shape of the control's prefill, in words."""

    @property
    def drifts(self) -> bool:
        return self.verdict == "drift"

    @property
    def outcome(self) -> Statement:
        return state("outcome", changed=self.changed_bits, gives=self.gives, drifts=self.drifts)


@dataclass(frozen=True)
class Facts:
    """What is known about one request. A field is None where it is not known."""

    verdict: Verdict
    reason: Statement | None = None
    route: str = "the route"
    precision: str = "bf16"
    first_difference: int | None = None
    before_eos: bool | None = None
    """Whether the first difference comes before the end token; None where neither output has one."""
    margin_steps: float | None = None
    """The narrower of the two sides' leads at the first difference."""
    oracle_prefers: Literal["live", "reference", "neither"] | None = None

    # Seen in live's own trace.
    hidden: bool = False
    """Nothing between prompt and output can be seen."""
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
    grows_gradually: bool = False
    """The error has no sudden rise after the prompt, so a prompt under its bound may have the same fault."""
    decoded_hidden: bool = False
    """Live shows the prompt's K and V, but not those that its decoder wrote."""
    first_step_drifts: bool | None = None
    """Whether the logits that the prefill gave are off."""
    unsteady: bool = False
    """Two runs of live differ in some bit."""
    erratic: bool = False
    """Two runs of live differ by more than the floor."""

    # From probes.
    probed: frozenset[str] = frozenset()
    """The probes that ran, or do not apply."""
    steady: bool = False
    """A rerun was bit-equal."""
    own_shape: Control | None = None
    """The reference, prefilled in live's pieces."""
    reference_shape: Statement = field(default_factory=lambda: state("shape", width=None))
    padded: Control | None = None
    unshaped: Control | None = None
    """Live's producer at the reference's shape, compared with the reference."""
    travels: Control | None = None
    """Live's cache in the reference's decoder."""
    stays: Control | None = None
    """The reference's cache in live's decoder."""
    stays_in_head: bool = False
    """In the control `stays`, the K and V that the decoder wrote were the reference's, so only the head differs."""
    solo: Control | None = None
