"""Waiting for the engine, on an event loop or by blocking a thread."""

from __future__ import annotations

import itertools
import math
import os
import time
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary, ref

from . import _native

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

# Seconds between chances for signal handlers to run.
_WAIT_SLICE_SECS = 0.05
UNWIND_TIMEOUT_SECS = 1.0
"""Seconds that an abandoned blocking function gets to unwind."""


class Abandoned(BaseException):
    """Unwinds a blocking function whose caller has stopped waiting for it."""


class Deadline:
    """When the caller of a blocking function stops waiting for it."""

    def __init__(self, at: float, outer: Deadline | None) -> None:
        self.at = at
        self.outer = outer
        self.in_tidegate = False

    def left(self) -> float:
        return min(self.at - time.monotonic(), self.outer.left() if self.outer else math.inf)


DEADLINE: ContextVar[Deadline | None] = ContextVar("tidegate.deadline", default=None)


def _next_slice(deadline: Deadline | None) -> float:
    if deadline is None:
        return _WAIT_SLICE_SECS
    deadline.in_tidegate = True
    left = deadline.left()
    if left <= 0:
        raise Abandoned
    return min(left, _WAIT_SLICE_SECS)


def block(pending: _native.Pending[T]) -> T:
    deadline = DEADLINE.get()
    try:
        while (value := pending.wait(_next_slice(deadline))) is ...:
            pass
    except BaseException:
        pending.close()
        raise
    if deadline:
        deadline.in_tidegate = False
    return value


def pause(seconds: float) -> None:
    """Sleeps, unless the caller stops waiting first."""
    deadline, end = DEADLINE.get(), time.monotonic() + seconds
    while (wait := min(_next_slice(deadline), end - time.monotonic())) > 0:
        time.sleep(wait)
    if deadline:
        deadline.in_tidegate = False


class _LoopWaiters:
    """Wakes the waits of one event loop."""

    def __init__(self) -> None:
        self.ready_queue = _native.ReadyQueue()
        self.waits: dict[int, asyncio.Future[None]] = {}

    def wake_ready(self) -> None:
        for token in self.ready_queue.rung():
            future = self.waits.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_waiters_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, ref[_LoopWaiters]] = WeakKeyDictionary()
_tokens = itertools.count()
os.register_at_fork(after_in_child=_waiters_by_loop.clear)


def _raise_if_abandoned(deadline: Deadline | None) -> None:
    """Checks the deadline in async code too, since a blocking function may run its own event loop."""
    if deadline and deadline.left() <= 0:
        raise Abandoned


async def wait(pending: _native.Pending[T]) -> T:
    # Importing asyncio takes longer than all the rest of the package.
    import asyncio

    loop = asyncio.get_running_loop()
    known = _waiters_by_loop.get(loop)
    waiters = known() if known else None
    if waiters is None:
        waiters = _LoopWaiters()
        # Only the loop holds a strong reference, so both are freed together even if a wait is left over.
        loop.add_reader(waiters.ready_queue.fileno(), waiters.wake_ready)
        _waiters_by_loop[loop] = ref(waiters)
    token, deadline = next(_tokens), DEADLINE.get()
    try:
        _raise_if_abandoned(deadline)
        while (value := pending.poll(waiters.ready_queue, token)) is ...:
            future = waiters.waits[token] = loop.create_future()
            await future
            _raise_if_abandoned(deadline)
    except BaseException:
        pending.close()
        raise
    finally:
        waiters.waits.pop(token, None)
    return value
