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

# A blocking wait returns to Python this often, so that signal handlers can run.
_WAIT_SLICE_SECS = 0.05
UNWIND_TIMEOUT_SECS = 1.0
"""Seconds that a blocking function gets to exit after its caller has stopped waiting for it."""


class DeadlineExpired(BaseException):
    """Unwinds a blocking function whose caller has stopped waiting for it."""


class Deadline:
    """When the caller of a blocking function stops waiting for it."""

    def __init__(self, at: float, outer: Deadline | None) -> None:
        self.at = at
        self.outer = outer
        self.is_waiting_in_tidegate = False

    def remaining(self) -> float:
        return min(self.at - time.monotonic(), self.outer.remaining() if self.outer else math.inf)


DEADLINE: ContextVar[Deadline | None] = ContextVar("tidegate.deadline", default=None)


def _begin_wait_slice(deadline: Deadline | None) -> float:
    """Marks the thread as waiting, and returns how many seconds it may block. Raises if the deadline has passed."""
    if deadline is None:
        return _WAIT_SLICE_SECS
    deadline.is_waiting_in_tidegate = True
    remaining = deadline.remaining()
    if remaining <= 0:
        raise DeadlineExpired
    return min(remaining, _WAIT_SLICE_SECS)


def wait_sync(pending: _native.Pending[T]) -> T:
    deadline = DEADLINE.get()
    try:
        while (value := pending.wait(_begin_wait_slice(deadline))) is ...:
            pass
    except BaseException:
        pending.close()
        raise
    if deadline:
        deadline.is_waiting_in_tidegate = False
    return value


def sleep_sync(seconds: float) -> None:
    """Sleeps. Raises `DeadlineExpired` if the current deadline passes first."""
    deadline, end = DEADLINE.get(), time.monotonic() + seconds
    while (wait := min(_begin_wait_slice(deadline), end - time.monotonic())) > 0:
        time.sleep(wait)
    if deadline:
        deadline.is_waiting_in_tidegate = False


class _LoopWaiters:
    """The futures that wait for the engine on one event loop."""

    def __init__(self) -> None:
        self.ready_queue = _native.ReadyQueue()
        self.futures: dict[int, asyncio.Future[None]] = {}

    def wake_ready(self) -> None:
        for token in self.ready_queue.take_ready():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_waiters_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, ref[_LoopWaiters]] = WeakKeyDictionary()
_tokens = itertools.count()
os.register_at_fork(after_in_child=_waiters_by_loop.clear)


def _raise_if_expired(deadline: Deadline | None) -> None:
    """Checks the deadline in async code too, since a blocking function may run its own event loop."""
    if deadline and deadline.remaining() <= 0:
        raise DeadlineExpired


async def wait(pending: _native.Pending[T]) -> T:
    # Imported here, because asyncio takes longer to import than all the rest of the package.
    import asyncio

    loop = asyncio.get_running_loop()
    waiters_ref = _waiters_by_loop.get(loop)
    waiters = waiters_ref() if waiters_ref else None
    if waiters is None:
        waiters = _LoopWaiters()
        # Only the loop holds a strong reference, so `waiters` is freed with it even if a wait never finished.
        loop.add_reader(waiters.ready_queue.fileno(), waiters.wake_ready)
        _waiters_by_loop[loop] = ref(waiters)
    token, deadline = next(_tokens), DEADLINE.get()
    try:
        _raise_if_expired(deadline)
        while (value := pending.poll(waiters.ready_queue, token)) is ...:
            future = waiters.futures[token] = loop.create_future()
            await future
            _raise_if_expired(deadline)
    except BaseException:
        pending.close()
        raise
    finally:
        waiters.futures.pop(token, None)
    return value
