"""Is it rounding or a bug, and where? The names in `__all__` are the Python API; all else may change."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from driftmatrix.api import (
        Audit,
        Comparison,
        InputError,
        Row,
        check,
        judge_kv,
        judge_logits,
        load_audit,
        run_matrix,
        write_rollouts,
    )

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


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line does not pay for it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from driftmatrix import api

    return getattr(api, name)
