"""Verdicts, stages, the gate and exit codes."""

from collections.abc import Iterable
from typing import Literal, get_args

Verdict = Literal["drift", "error", "inconclusive", "noise", "exact", "skipped"]
Stage = Literal[
    "conversion",
    "input",
    "image_input",
    "vision_tower",
    "image_placement",
    "prefill_shape",
    "producer",
    "handover",
    "decode",
    "head",
    "parser",
    "nondeterminism",
    "unexplained",
]
Evidence = Literal["kv", "logits", "top_logprobs", "ids", "text"]
Basis = Literal["stated", "given", "reported", "values", "error", "layers", "fault", "assumed"]
"""How live's precision is known. docs/verdict.md describes each."""
Gate = Literal["noise", "tokens", "exact"]

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)  # worst first
STAGES: tuple[Stage, ...] = get_args(Stage)  # in the order that a request meets them
EVIDENCE: tuple[Evidence, ...] = get_args(Evidence)  # strongest first
GATES: tuple[Gate, ...] = get_args(Gate)

HOLDS, FAILS, BAD_INPUT, UNCHECKED = 0, 1, 2, 3
SKIP = 125
"""What `git bisect run` takes for a commit that cannot be tested."""


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The worst of the verdicts. An empty list is never a pass."""
    return min(verdicts, key=VERDICTS.index, default="error")


def fails_gate(gate: Gate, verdict: Verdict, tokens_differ: bool) -> bool:
    """Whether one live row is known to break the gate."""
    if verdict == "drift":
        return True
    if gate == "noise" or verdict == "error":
        return False
    return tokens_differ or (gate == "exact" and verdict == "noise")


def exit_code(gate: Gate, rows: Iterable[tuple[Verdict, bool]]) -> int:
    """The exit code for live rows, each given as its verdict and whether its tokens differ."""
    seen = list(rows)
    if any(fails_gate(gate, verdict, differ) for verdict, differ in seen):
        return FAILS
    return HOLDS if worst(verdict for verdict, _ in seen) in ("noise", "exact") else UNCHECKED
