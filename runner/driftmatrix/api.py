"""The Python API. docs/python.md describes it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from driftmatrix.audit import merge
from driftmatrix.audit.merge import Audit, Row
from driftmatrix.cli.spawning import spawned
from driftmatrix.errors import InputError
from driftmatrix.paths import local
from driftmatrix.plan.keys import read_value
from driftmatrix.plan.names import PRECISIONS, Precision
from driftmatrix.rollout_log import write_rollouts
from driftmatrix.statement import Statement
from driftmatrix.verdict import Gate, Verdict

__all__ = [
    "Audit",
    "Comparison",
    "InputError",
    "Row",
    "check",
    "judge_kv",
    "judge_logits",
    "load_audit",
    "run_matrix",
    "write_rollouts",
]

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    finding: str
    ratios: dict[str, float]
    """Live's error over the floor, by name: `logits` and `position`, or `layer` and `slot`."""

    @property
    def passed(self) -> bool:
        return self.verdict in ("noise", "exact")


def check(live: Any, model: PathLike | None = None, *, matrix: PathLike | None = None, **keys: Any) -> Audit:
    """Audits a transformers-style model, a PEFT model or an engine instance, and leaves it as it was.

    `model` is its checkpoint, if it does not know that. `keys` are the config's, with `_` for a dot.
    """
    from driftmatrix.held.hosting import check_held

    return check_held(
        live, None if matrix is None else os.fspath(matrix), keys if model is None else {"model": model, **keys}
    )


def run_matrix(matrix: PathLike | None = "quick", overrides: Sequence[str] = (), *, out: PathLike) -> Audit:
    """Runs a bundled matrix, a file, or with None just the overrides, which are spelt as in the shell.

    It runs in a process of its own, so the caller's Hydra and torch state are untouched.
    """
    if isinstance(overrides, str):
        raise InputError(f"overrides={overrides!r}: give a list, such as ['width=64', 'precision=bf16,fp32'].")
    return spawned(["-m" if matrix is None else os.fspath(matrix), *overrides], os.fspath(out))


def load_audit(*folders: PathLike, gate: Gate | None = None) -> Audit:
    """Merges runs' folders, under `gate` or else the strictest that any of them had."""
    return merge.load_audit([local(os.fspath(folder)) for folder in folders], gate)


def judge_logits(live: Any, reference: Any, oracle: Any, *, precision: str) -> Comparison:
    """Judges live's logits. Each argument is `[steps, vocab]`, and all three were forced along the same tokens."""
    from driftmatrix.judge.tensors import judge_given_logits

    return _comparison(*judge_given_logits(live, reference, oracle, _stated(precision)))


def judge_kv(live: Any, reference: Any, oracle: Any, *, precision: str) -> Comparison:
    """Judges live's cache.

    Each argument is a sequence of layers, each a pair of K and V as `[kv_heads, tokens, head_dim]`.
    """
    from driftmatrix.judge.tensors import judge_given_kv

    return _comparison(*judge_given_kv(live, reference, oracle, _stated(precision)))


def _stated(precision: str) -> Precision:
    stated: Precision | None = read_value("precision", precision)
    if stated not in PRECISIONS:
        raise InputError(f"precision={precision}: give the one that `reference` was computed in, such as bf16.")
    return stated


def _comparison(verdict: Verdict, statements: Sequence[Statement], ratios: dict[str, float]) -> Comparison:
    from driftmatrix.wording import words

    return Comparison(verdict, words(*statements), ratios)
