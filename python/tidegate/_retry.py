"""Retries for any function. Nested retry layers do not multiply attempts."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from inspect import isawaitable
from time import monotonic_ns
from typing import Any, overload

from . import _native
from ._functions import F, wrap
from ._policy import RetryPolicy, native_policy
from ._retry_class import BUGS, RetryOn, as_filter, classify, is_control_flow, mark_final
from ._scope import SCOPE, restore
from ._waiting import pause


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
    effect that has no caller-supplied idempotency key. `Interrupt`, LangGraph's interrupt and cancellation pass through
    unchanged. `retry_on` narrows what is retried.
    """
    if node is None or isinstance(node, RetryPolicy):
        as_filter(retry_on)
        return lambda function: with_retry(function, node or policy, retry_on=retry_on)
    begin = native_policy(RetryPolicy() if policy is None else policy, "policy").begin
    retry_filter = as_filter(retry_on)

    def delay_after(error: Exception, retries: _native.NodeRetries, since: int) -> float | None:
        if is_control_flow(error):
            return None
        retry_class = classify(error, since, retry_filter, BUGS)
        delay = retries.after(retry_class)
        # Only mark errors that this layer would have retried. An outer layer may still retry the others.
        if delay is None and not retry_class.is_final:
            mark_final(error)
        return delay

    async def run(retries: _native.NodeRetries, first: Awaitable[Any] | None, arguments: Any, keywords: Any) -> Any:
        while True:
            since, token = monotonic_ns(), SCOPE.set(retries.scope())
            try:
                result = await (node(*arguments, **keywords) if first is None else first)
                retries.finish()
                return result
            except Exception as error:
                if (delay := delay_after(error, retries, since)) is None:
                    raise
            finally:
                restore(SCOPE, token)
            import asyncio

            first = None
            await asyncio.sleep(delay)

    async def awaiting(*arguments: Any, **keywords: Any) -> Any:
        return await run(begin(SCOPE.get()), None, arguments, keywords)

    def blocking(*arguments: Any, **keywords: Any) -> Any:
        retries = begin(SCOPE.get())
        while True:
            since, token = monotonic_ns(), SCOPE.set(retries.scope())
            try:
                result = node(*arguments, **keywords)
                # Such as a lambda around an async function.
                if isawaitable(result):
                    return run(retries, result, arguments, keywords)
                retries.finish()
                return result
            except Exception as error:
                if (delay := delay_after(error, retries, since)) is None:
                    raise
            finally:
                restore(SCOPE, token)
            pause(delay)

    return wrap(node, "node", awaiting, blocking)
