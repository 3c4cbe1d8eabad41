"""Classifies exceptions for retrying."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ._errors import BackendTransportError, Interrupt, NodeTimeoutError, Throttled, TidegateError, invalid
from ._native import RetryClass

RetryOn: TypeAlias = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]
Filter: TypeAlias = Callable[[Exception], bool]

# Programming errors, which a retry cannot fix.
BUGS = (NameError, SyntaxError, ImportError, NotImplementedError, RecursionError, MemoryError)
# Exceptions that other libraries raise to pause or cancel. They are looked up only if already imported.
_CONTROL_FLOW = [("langgraph.errors", "GraphBubbleUp"), ("concurrent.futures", "CancelledError")]


def as_filter(retry_on: RetryOn | None) -> Filter | None:
    if isinstance(retry_on, type | tuple):
        kinds = retry_on if isinstance(retry_on, tuple) else (retry_on,)
        if all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            return lambda error: isinstance(error, kinds)
    elif retry_on is None or callable(retry_on):
        return retry_on
    raise invalid("retry_on", "must be an exception class, a tuple of them, or a function")


def with_causes(error: BaseException) -> Iterator[BaseException]:
    """Yields the error, its chain of causes, and the members of exception groups."""
    stack, seen = [error], set()
    while stack:
        error = stack.pop()
        if id(error) not in seen:
            seen.add(id(error))
            yield error
            members = getattr(error, "exceptions", None)
            inner = [*(members if isinstance(members, tuple) else ()), error.__cause__]
            stack += [cause for cause in inner if isinstance(cause, BaseException)]


def is_control_flow(error: Exception) -> bool:
    third_party = (getattr(sys.modules.get(module), name, Interrupt) for module, name in _CONTROL_FLOW)
    kinds = (Interrupt, *third_party)
    return any(isinstance(cause, kinds) for cause in with_causes(error))


def mark_final(error: Exception) -> None:
    """Stops enclosing retry layers from retrying `error`.

    The mark is a timestamp, so it does not affect a later attempt that raises the same exception object.
    """
    vars(error)["_tidegate_marked_final_at"] = time.monotonic_ns()


def _classify_http_error(error: BaseException) -> RetryClass | None:
    """Reads the errors of httpx, requests, aiohttp, urllib and the providers' SDKs."""
    response: Any = getattr(error, "response", None)
    candidates = [(response, "status_code"), (error, "status_code"), (error, "status"), (error, "code")]
    statuses = (getattr(holder, name, None) for holder, name in candidates)
    status = next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), None)
    if status is None:
        return None
    headers, body = [], b""
    with contextlib.suppress(Exception):
        raw_headers = getattr(response, "headers", None) or getattr(error, "headers", {})
        headers = [(str(name), str(value)) for name, value in raw_headers.items()]
        body = bytes(response.content)
    return RetryClass.from_reply(status, headers, body)


def _classify_known(error: BaseException, started_ns: int) -> RetryClass | None:
    if vars(error).get("_tidegate_marked_final_at", -1) >= started_ns:  # See `mark_final`.
        return RetryClass.FINAL
    if isinstance(error, NodeTimeoutError):
        return RetryClass.TIMED_OUT
    if isinstance(error, BackendTransportError) and error.final:
        return RetryClass.from_exhausted(error.kind, getattr(error, "retry_after", None))
    if isinstance(error, TidegateError):
        return RetryClass.FINAL if error.final else RetryClass.UNKNOWN
    if isinstance(error, Throttled):
        return RetryClass.throttled(error.retry_after)
    return _classify_http_error(error)


def classify(
    error: Exception, started_ns: int, retry_filter: Filter | None, non_retryable: tuple[type[Exception], ...]
) -> RetryClass:
    """Classifies `error` for an attempt that began at `started_ns`.

    A final error is never retried. `retry_filter` chooses among the rest; without it, `non_retryable` types are final.
    """
    known = [retry_class for cause in with_causes(error) if (retry_class := _classify_known(cause, started_ns))]
    if final := next((retry_class for retry_class in known if retry_class.is_final), None):
        return final
    if retry_filter and not retry_filter(error):
        return RetryClass.FINAL
    if known:
        return known[0]
    return RetryClass.FINAL if not retry_filter and isinstance(error, non_retryable) else RetryClass.UNKNOWN
