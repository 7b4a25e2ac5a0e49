"""The Python API. docs/python.md describes it."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from driftmatrix.audit import merge
from driftmatrix.audit.merge import Audit, Row
from driftmatrix.errors import InputError
from driftmatrix.paths import local
from driftmatrix.plan.keys import read_value
from driftmatrix.plan.names import PRECISIONS, Precision
from driftmatrix.plan.shell import literal
from driftmatrix.rollout_log import write_rollouts
from driftmatrix.statement import Statement
from driftmatrix.verdict import BAD_INPUT, Gate, Verdict

__all__ = [
    "Audit",
    "Comparison",
    "InputError",
    "Row",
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


def run_matrix(matrix: PathLike | None = "quick", overrides: Sequence[str] = (), *, out: PathLike) -> Audit:
    """Runs a bundled matrix, a file, or with None just the overrides, which are spelt as in the shell.

    It runs in a process of its own, so the caller's Hydra and torch state are untouched.
    """
    if isinstance(overrides, str):
        raise InputError(f"overrides={overrides!r}: give a list, such as ['width=64', 'precision=bf16,fp32'].")
    words = ["-m" if matrix is None else os.fspath(matrix), *overrides, f"out={literal(os.fspath(out))}"]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "driftmatrix", *words],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if done.returncode == BAD_INPUT:
        raise InputError(done.stderr.rpartition("driftmatrix: ")[2].strip())
    if not done.stdout:  # no audit was printed, so whatever is in `out` is an earlier run's
        raise RuntimeError(f"the run ended with code {done.returncode}: {done.stderr[-2000:]}")
    return load_audit(out)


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
