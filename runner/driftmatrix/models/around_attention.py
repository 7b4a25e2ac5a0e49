"""Puts functions of ours around the attention kernel that transformers would call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_wrappers: ContextVar[tuple[Callable[..., Any], ...]] = ContextVar("wrappers", default=())
"""The wrappers of this pass, the outermost last. Passes that run in step each have their own."""
_users: list[None] = []


def _wrapped(*args: Any, **named: Any) -> Any:
    kernel = type(ALL_ATTENTION_FUNCTIONS).get_interface(ALL_ATTENTION_FUNCTIONS, *args, **named)
    return reduce(lambda inner, wrapper: partial(wrapper, inner), _wrappers.get(), kernel)


@contextmanager
def around_attention(wrapper: Callable[..., Any], innermost: bool = False) -> Iterator[None]:
    """Calls `wrapper(kernel, module, query, key, value, mask, ...)` in place of each attention kernel.

    A few older models compute attention themselves, and are not reached.
    """
    ALL_ATTENTION_FUNCTIONS.get_interface = _wrapped
    _users.append(None)
    reset = _wrappers.set((wrapper, *_wrappers.get()) if innermost else (*_wrappers.get(), wrapper))
    try:
        yield
    finally:
        _wrappers.reset(reset)
        _users.pop()
        if not _users:
            del ALL_ATTENTION_FUNCTIONS.get_interface
