"""Named rate limits, circuit breakers and retry policies for tools and other APIs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import iscoroutine
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from . import _native
from ._errors import TidegateError, invalid
from ._functions import F, wrap_like
from ._policy import RetryPolicy, native_policy
from ._process import start_log_forwarding
from ._retry_class import BUGS, RetryOn, as_filter, classify, is_control_flow, mark_final
from ._scope import SCOPE, reset_var
from ._waiting import sleep_sync, wait, wait_sync

if TYPE_CHECKING:
    from datetime import timedelta

Effect: TypeAlias = Literal["none", "idempotent", "at_most_once"]

# These come from the tool's code or its arguments, not from the API, so a retry would raise them again.
_NON_RETRYABLE = (*BUGS, TypeError, ValueError, LookupError, AttributeError, AssertionError, ArithmeticError)
_IDEMPOTENCY_KEY: ContextVar[str] = ContextVar("tidegate.idempotency_key")


def idempotency_key() -> str:
    """Returns the idempotency key for the running tool to send to its API. All attempts of one call share it."""
    try:
        return _IDEMPOTENCY_KEY.get()
    except LookupError:
        raise TidegateError("idempotency_key() is for use inside a tool") from None


@contextmanager
def _caused_by(error: Exception) -> Iterator[None]:
    """Makes `error` the cause of any Tidegate error raised in the block."""
    try:
        yield
    except TidegateError as refusal:
        raise refusal from error


class Service:
    """An API that tools call. Services with the same name share rate limits and a circuit breaker.

    `rpm` and `rpd` limit the attempts in any minute and any 24 hours. With `burst`, attempts are spread evenly over
    the minute, and at most `burst` seconds' worth of them start at once. After `failures` consecutive failures, the
    breaker opens for `cooldown`.
    """

    def __init__(
        self,
        name: str,
        *,
        rpm: int | None = None,
        rpd: int | None = None,
        burst: float | timedelta | None = None,
        concurrency: int | None = None,
        failures: int | None = None,
        cooldown: float | timedelta | None = None,
        retry: RetryPolicy | None = None,
        max_wait: float | timedelta | None = None,
    ) -> None:
        self.name = name
        limits = {"rpm": rpm, "rpd": rpd, "burst": burst, "concurrency": concurrency, "max_wait": max_wait}
        policy = None if retry is None else native_policy(retry)
        self._native = _native.Service(
            limits | {"name": name, "failures": failures, "cooldown": cooldown, "retry": policy}
        )

    def __repr__(self) -> str:
        return f"Service({self.name!r})"

    def tool(
        self, *, effect: Effect, key: Callable[..., str] | None = None, retry_on: RetryOn | None = None
    ) -> Callable[[F], F]:
        """Decorates an async or blocking function so that it runs once the limits and the breaker allow it.

        `effect` determines whether the function is safe to retry. With `none`, it is retried. With `idempotent`, all
        attempts share one `idempotency_key()`, which is random unless `key` computes it from the arguments. With
        `at_most_once`, it is never retried. Raising `Throttled`, or an HTTP client's error for a 429, makes every call
        to the service wait. Errors are always raised, never returned in place of a result.
        """
        if effect not in get_args(Effect):
            raise invalid("effect", 'must be "none", "idempotent" or "at_most_once"')
        if key is not None and (effect != "idempotent" or not callable(key)):
            raise invalid("key", 'must be a function of the tool\'s arguments, and needs effect="idempotent"')
        retry_filter = as_filter(retry_on)

        def begin(arguments: Any, keywords: Any) -> _native.Pending[_native.ToolRun]:
            start_log_forwarding()
            caller_key = key(*arguments, **keywords) if key else None
            if key and not isinstance(caller_key, str):
                raise invalid("key", "must return a string")
            return self._native.begin(effect, caller_key, SCOPE.get())

        def next_attempt(
            run: _native.ToolRun, error: Exception, started_ns: int
        ) -> _native.Pending[_native.ToolRun | None]:
            retry_class = classify(error, started_ns, retry_filter, _NON_RETRYABLE)
            # An outer `with_retry` may retry what the tool never retries, since it may pass other arguments.
            if not retry_class.is_final:
                mark_final(error)
            return run.failed(retry_class)

        def decorate(function: F) -> F:
            async def async_wrapper(*arguments: Any, **keywords: Any) -> Any:
                run = await wait(begin(arguments, keywords))
                token = _IDEMPOTENCY_KEY.set(run.idempotency_key)
                try:
                    while True:
                        started_ns = monotonic_ns()
                        try:
                            result = await function(*arguments, **keywords)
                        except Exception as error:
                            if is_control_flow(error):
                                raise
                            with _caused_by(error):
                                next_run = await wait(next_attempt(run, error, started_ns))
                            if not next_run:
                                raise
                            run = next_run
                        else:
                            run.succeeded()
                            return result
                finally:
                    run.close()
                    reset_var(_IDEMPOTENCY_KEY, token)

            def sync_wrapper(*arguments: Any, **keywords: Any) -> Any:
                run = wait_sync(begin(arguments, keywords))
                token = _IDEMPOTENCY_KEY.set(run.idempotency_key)
                try:
                    while True:
                        # Raises if the caller timed out while this attempt was being admitted.
                        sleep_sync(0)
                        started_ns = monotonic_ns()
                        try:
                            result = function(*arguments, **keywords)
                        except Exception as error:
                            if is_control_flow(error):
                                raise
                            with _caused_by(error):
                                next_run = wait_sync(next_attempt(run, error, started_ns))
                            if not next_run:
                                raise
                            run = next_run
                        else:
                            if iscoroutine(result):
                                result.close()
                                raise invalid("function", "returns a coroutine; define it with `async def`")
                            run.succeeded()
                            return result
                finally:
                    run.close()
                    reset_var(_IDEMPOTENCY_KEY, token)

            return wrap_like(function, "function", async_wrapper, sync_wrapper)

        return decorate
