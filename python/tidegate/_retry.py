"""Retries for any function. Nested retry layers do not multiply attempts."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from inspect import isawaitable
from time import monotonic_ns
from typing import Any, overload

from . import _native
from ._functions import F, wrap_like
from ._policy import RetryPolicy, native_policy
from ._retry_class import BUGS, RetryOn, as_filter, classify, is_control_flow, mark_final
from ._scope import SCOPE, reset_var
from ._waiting import sleep_sync


@overload
def with_retry(policy: RetryPolicy | None = None, *, retry_on: RetryOn | None = None) -> Callable[[F], F]: ...
@overload
def with_retry(node: F, /, policy: RetryPolicy | None = None, *, retry_on: RetryOn | None = None) -> F: ...
def with_retry(  # type: ignore[misc]
    node: Any = None, /, policy: RetryPolicy | None = None, *, retry_on: RetryOn | None = None
) -> Any:
    """Retries an async or blocking function until it succeeds or `policy` runs out, then raises its last error.

    Final errors are not retried: those that a backend, a gateway, a tool or an inner `with_retry` has given up on, and
    HTTP errors that a retry cannot fix. If a stream breaks, the whole function runs again, unless it has started a side
    effect that has no caller-supplied idempotency key. Cancellation, `Interrupt` and LangGraph's interrupt pass through
    unchanged. `retry_on` limits retries to an exception class, a tuple of them, or the errors that a predicate accepts.
    """
    if node is None or isinstance(node, RetryPolicy):
        as_filter(retry_on)  # Raises if it is invalid.
        return lambda function: with_retry(function, node or policy, retry_on=retry_on)
    new_retries = native_policy(RetryPolicy() if policy is None else policy, "policy").begin
    retry_filter = as_filter(retry_on)

    def delay_after(error: Exception, retries: _native.NodeRetries, started_ns: int) -> float | None:
        if is_control_flow(error):
            return None
        retry_class = classify(error, started_ns, retry_filter, BUGS)
        delay = retries.next_delay(retry_class)
        # Stop outer layers from retrying what this one gave up on. They may still retry errors that it never retries.
        if delay is None and not retry_class.is_final:
            mark_final(error)
        return delay

    async def retry_async(
        retries: _native.NodeRetries, first_attempt: Awaitable[Any] | None, arguments: Any, keywords: Any
    ) -> Any:
        while True:
            started_ns, token = monotonic_ns(), SCOPE.set(retries.scope())
            try:
                result = await (node(*arguments, **keywords) if first_attempt is None else first_attempt)
                retries.finish()
                return result
            except Exception as error:
                if (delay := delay_after(error, retries, started_ns)) is None:
                    raise
            finally:
                reset_var(SCOPE, token)
            import asyncio

            first_attempt = None
            await asyncio.sleep(delay)

    async def async_wrapper(*arguments: Any, **keywords: Any) -> Any:
        return await retry_async(new_retries(SCOPE.get()), None, arguments, keywords)

    def sync_wrapper(*arguments: Any, **keywords: Any) -> Any:
        retries = new_retries(SCOPE.get())
        while True:
            started_ns, token = monotonic_ns(), SCOPE.set(retries.scope())
            try:
                result = node(*arguments, **keywords)
                # A sync function may return an awaitable, as a lambda around an async function does.
                if isawaitable(result):
                    return retry_async(retries, result, arguments, keywords)
                retries.finish()
                return result
            except Exception as error:
                if (delay := delay_after(error, retries, started_ns)) is None:
                    raise
            finally:
                reset_var(SCOPE, token)
            sleep_sync(delay)

    return wrap_like(node, "node", async_wrapper, sync_wrapper)
