"""Timeouts for async and blocking functions."""

from __future__ import annotations

import contextvars
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, overload

from . import _native
from ._errors import NodeTimeoutError, invalid
from ._functions import F, wrap_like
from ._waiting import DEADLINE, UNWIND_TIMEOUT_SECS, Deadline, DeadlineExpired

if TYPE_CHECKING:
    from datetime import timedelta


async def _cancel_after(limit: float, work: Awaitable[Any], message: str) -> Any:
    import asyncio

    if sys.version_info >= (3, 11):
        from asyncio import timeout
    else:
        from async_timeout import timeout

    cancelled = False
    try:
        async with timeout(limit):
            try:
                return await work
            except asyncio.CancelledError:
                cancelled = True
                raise
    except asyncio.TimeoutError:
        # A timeout raised by the function itself passes through unchanged.
        if cancelled:
            raise NodeTimeoutError(message) from None
        raise


def _run_on_thread(limit: float, work: Callable[[], Any], message: str) -> Any:
    deadline = Deadline(time.monotonic() + limit, DEADLINE.get())
    results: list[Any] = []
    errors: list[BaseException] = []

    def run() -> None:
        DEADLINE.set(deadline)
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="tidegate-node", daemon=True)
    thread.start()
    try:
        thread.join(limit)
    finally:
        deadline.at = 0  # Expire it, so that the thread stops at its next call to Tidegate.
    thread.join(UNWIND_TIMEOUT_SECS if deadline.is_waiting_in_tidegate else 0)
    if results:
        return results[0]
    if errors and not isinstance(errors[0], DeadlineExpired):
        raise errors.pop()
    raise NodeTimeoutError(message)


@overload
def with_timeout(seconds: float | timedelta) -> Callable[[F], F]: ...
@overload
def with_timeout(node: F, /, seconds: float | timedelta) -> F: ...
def with_timeout(node: Any = None, /, seconds: float | timedelta | None = None) -> Any:  # type: ignore[misc]
    """Raises `NodeTimeoutError` if a function takes longer than `seconds`.

    An async function is cancelled. A blocking one runs on its own thread, which cannot be cancelled: it keeps running
    in the background, and is stopped at its next call to a backend or a tool.
    """
    is_decorator = not callable(node) and (node is None or seconds is None)
    limit = _native.seconds("seconds", node if is_decorator and node is not None else seconds)
    if limit == 0:
        raise invalid("seconds", "must be above zero")
    if is_decorator:
        return lambda function: with_timeout(function, limit)
    message = f"{getattr(node, '__name__', 'the function')} timed out after {limit:g} s"

    async def async_wrapper(*arguments: Any, **keywords: Any) -> Any:
        return await _cancel_after(limit, node(*arguments, **keywords), message)

    def sync_wrapper(*arguments: Any, **keywords: Any) -> Any:
        result = _run_on_thread(limit, lambda: node(*arguments, **keywords), message)
        # A sync function may return an awaitable, as a lambda around an async function does.
        return _cancel_after(limit, result, message) if isawaitable(result) else result

    return wrap_like(node, "node", async_wrapper, sync_wrapper)
