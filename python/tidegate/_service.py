"""A named limit, breaker and retry policy around tools and other APIs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import iscoroutine
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from . import _native
from ._errors import TidegateError, invalid
from ._functions import F, wrap
from ._policy import RetryPolicy, native_policy
from ._process import start_log
from ._retry_class import BUGS, RetryOn, as_filter, is_control_flow, settle, trouble_of
from ._scope import SCOPE, restore
from ._waiting import block, pause, wait

if TYPE_CHECKING:
    from datetime import timedelta

Effect: TypeAlias = Literal["none", "idempotent", "at_most_once"]

# A tool is retried with the same arguments, so what is wrong with those stays wrong, and is no fault of its API's.
_HOPELESS = (*BUGS, TypeError, ValueError, LookupError, AttributeError, AssertionError, ArithmeticError)
_KEY: ContextVar[str] = ContextVar("tidegate.idempotency_key")


def idempotency_key() -> str:
    """Inside a tool: the key to pass on to its API. It is the same for every attempt of one call."""
    try:
        return _KEY.get()
    except LookupError:
        raise TidegateError("idempotency_key() is for use inside a tool") from None


@contextmanager
def _caused_by(error: Exception) -> Iterator[None]:
    try:
        yield
    except TidegateError as refusal:
        raise refusal from error


class Service:
    """An API that tools call. All services of one name share its limits and its breaker.

    `rpm` and `rpd` hold in any minute and any 24 hours. `burst` spreads `rpm` evenly instead, and lets at most that
    many seconds of it go at once. `failures` in a row open the breaker for `cooldown`.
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
        """Runs a function, async or blocking, when the limits and the breaker allow. It returns or raises; an error
        never takes the place of its result.

        `effect` says what running it twice would do. With `none` it is retried. With `idempotent` it is retried under
        one `idempotency_key()`, which is made up unless `key` works it out from the arguments. With `at_most_once` it
        is never run again. Raising `Throttled`, or an HTTP client's error for a 429, makes every call wait.
        """
        if effect not in get_args(Effect):
            raise invalid("effect", 'must be "none", "idempotent" or "at_most_once"')
        if key is not None and (effect != "idempotent" or not callable(key)):
            raise invalid("key", 'must be a function of the tool\'s arguments, and needs effect="idempotent"')
        wanted = as_filter(retry_on)

        def begin(arguments: Any, keywords: Any) -> _native.Pending[_native.ToolRun]:
            start_log()
            own_key = key(*arguments, **keywords) if key else None
            if key and not isinstance(own_key, str):
                raise invalid("key", "must return a string")
            return self._native.begin(effect, own_key, SCOPE.get())

        def next_turn(run: _native.ToolRun, error: Exception, since: int) -> _native.Pending[_native.ToolRun | None]:
            trouble = trouble_of(error, since, wanted, _HOPELESS)
            # A node may yet succeed by giving the tool other arguments.
            if not trouble.is_final:
                settle(error)
            return run.failed(trouble)

        def decorate(function: F) -> F:
            async def awaiting(*arguments: Any, **keywords: Any) -> Any:
                run = await wait(begin(arguments, keywords))
                token = _KEY.set(run.idempotency_key)
                try:
                    while True:
                        since = monotonic_ns()
                        try:
                            result = await function(*arguments, **keywords)
                        except Exception as error:
                            with _caused_by(error):
                                again = None if is_control_flow(error) else await wait(next_turn(run, error, since))
                            if not again:
                                raise
                            run = again
                        else:
                            run.succeeded()
                            return result
                finally:
                    run.close()
                    restore(_KEY, token)

            def blocking(*arguments: Any, **keywords: Any) -> Any:
                run = block(begin(arguments, keywords))
                token = _KEY.set(run.idempotency_key)
                try:
                    while True:
                        # Its caller may have timed out just as its turn came.
                        pause(0)
                        since = monotonic_ns()
                        try:
                            result = function(*arguments, **keywords)
                        except Exception as error:
                            with _caused_by(error):
                                again = None if is_control_flow(error) else block(next_turn(run, error, since))
                            if not again:
                                raise
                            run = again
                        else:
                            if iscoroutine(result):
                                result.close()
                                raise invalid("function", "returns a coroutine; define it with `async def`")
                            run.succeeded()
                            return result
                finally:
                    run.close()
                    restore(_KEY, token)

            return wrap(function, "function", awaiting, blocking)

        return decorate
