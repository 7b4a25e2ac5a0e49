"""Runs several forward passes in step, so that each weight is fetched once and multiplies the rows of all of them.

Each pass has a thread, but only one runs at a time. It runs until it needs a weight, and then waits for the others.
No request is padded or masked, so this suits any architecture.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


@dataclass(frozen=True)
class Need:
    key: Hashable
    """Passes whose needs have the same key are served together."""
    given: Any
    serve: Callable[[list[Any]], Sequence[Any]]
    """Takes what each of the waiting passes gave, and returns what each of them gets."""
    must_read: Callable[[], bool]
    """Whether serving it now would read another layer's weights, and let go of those at hand."""


class _Pass(threading.Thread):
    def __init__(self, work: Callable[[], Any], paused: threading.Semaphore) -> None:
        super().__init__(daemon=True)
        self._work, self._paused, self._resumed = work, paused, threading.Semaphore(0)
        self._context = copy_context()
        self._default_dtype = torch.get_default_dtype()  # the FP64 oracle changes it, and it is not per thread
        self.need: Need | None = None
        self.outcome: Any = None
        self.turns = 0

    def run(self) -> None:
        self._resumed.acquire()
        try:
            self.outcome = self._context.run(self._work)
        except BaseException as error:
            self.outcome = error
        self.need = None
        self._paused.release()

    def wait_for(self, need: Need) -> Any:
        self.need = need
        self._paused.release()
        self._resumed.acquire()
        outcome, self.outcome = self.outcome, None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def take_turn(self, outcome: Any) -> None:
        own, self.outcome, self.turns = torch.get_default_dtype(), outcome, self.turns + 1
        torch.set_default_dtype(self._default_dtype)
        self._resumed.release()
        self._paused.acquire()
        self._default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(own)


def in_step() -> bool:
    """Whether the caller is one of the passes of `together`."""
    return isinstance(threading.current_thread(), _Pass)


def wait_for(need: Need) -> Any:
    own = threading.current_thread()
    assert isinstance(own, _Pass)
    return own.wait_for(need)


def together(works: Sequence[Callable[[], Result]], alone: bool = False) -> list[Result | Exception]:
    """What each of `works` returned or raised. With `alone`, each ends before the next one starts."""
    if alone:
        return [outcome for work in works for outcome in together([work])]
    paused = threading.Semaphore(0)
    passes = [_Pass(work, paused) for work in works]
    for one in passes:
        one.start()
        one.take_turn(None)
    while waiting := [(one, one.need) for one in passes if one.need]:
        _, first = min(waiting, key=lambda pair: (pair[1].must_read(), pair[0].turns))
        served = [(one, need.given) for one, need in waiting if need.key == first.key]
        del waiting
        try:
            with torch.inference_mode():
                outcomes = first.serve([given for _, given in served])
        except Exception as error:
            outcomes = [error] * len(served)
        for (one, _), outcome in zip(served, outcomes, strict=True):
            one.take_turn(outcome)
    return [one.outcome for one in passes]
