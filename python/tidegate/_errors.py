"""The package's exception types."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    from datetime import timedelta

    from ._replies import Reply


class Headers(Mapping[str, str]):
    """HTTP headers with case-insensitive names."""

    def __init__(self, lower_case: dict[str, str]) -> None:
        self._values = lower_case

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class TidegateError(Exception):
    """The base of every error that Tidegate raises."""

    final: bool = True
    """If true, `with_retry` does not retry this error."""


class InvalidInputError(TidegateError, ValueError):
    """A setting or a message is malformed. Nothing was sent."""

    def __init__(self, message: str, *, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class NodeTimeoutError(TidegateError, TimeoutError):
    """The time given to `with_timeout` ran out."""

    final = False


class BackendTransportError(TidegateError):
    """A call failed, and either a retry cannot help or its retry policy allows no more attempts.

    `status` is the provider's HTTP status, or the one that a gateway would send if the provider gave none. `kind` is
    the class of the failure, such as `auth` or `context_length`. `body` is the provider's error body, with any API key
    redacted.
    """

    def __init__(
        self,
        message: str = "",
        *,
        status: int = 502,
        headers: Mapping[str, str] | None = None,
        kind: str = "server_error",
        body: bytes = b"",
        attempts: int = 0,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = Headers({name.lower(): value for name, value in (headers or {}).items()})
        self.kind = kind
        self.body = body
        self.attempts = attempts


class _RetryAfterError(BackendTransportError):
    def __init__(
        self,
        message: str = "",
        *,
        retry_after: float | None = None,
        status: int = 429,
        headers: Mapping[str, str] | None = None,
        kind: str = "throttled",
        body: bytes = b"",
        attempts: int = 0,
    ) -> None:
        super().__init__(message, status=status, headers=headers, kind=kind, body=body, attempts=attempts)
        self.retry_after = retry_after
        """Seconds to wait before retrying, if known."""


class BackendRateLimitError(_RetryAfterError):
    """The call was still rate-limited when its retries or its maximum wait ran out."""


class QuotaExhaustedError(_RetryAfterError):
    """The account's credit or daily quota is used up."""


class CircuitOpenError(_RetryAfterError):
    """The provider's circuit breaker is open after repeated failures, so the call was not sent."""


class GuardError(_RetryAfterError):
    """A guard against runaway agents, such as loop detection, has stopped the agent or the task."""


class BudgetError(_RetryAfterError):
    """A budget has too little left for the call, or for its task's reservation."""


class StreamBrokenError(BackendTransportError):
    """The answer started to arrive, then failed before its end. `partial` is the part that arrived."""

    def __init__(
        self,
        message: str = "",
        *,
        partial: Reply | None = None,
        final: bool = False,
        status: int = 502,
        headers: Mapping[str, str] | None = None,
        kind: str = "server_error",
        body: bytes = b"",
        attempts: int = 0,
    ) -> None:
        super().__init__(message, status=status, headers=headers, kind=kind, body=body, attempts=attempts)
        self.partial = partial
        self.final = final


class StepFailed(TidegateError):
    """Raise this from a step that definitely had no effect and should not be retried.

    A task's code receives this exception when a step or child task has failed permanently. `step` names that call.
    """

    def __init__(self, message: object = "", *, step: str | None = None) -> None:
        super().__init__(message)
        self.step = step


class Unanswered(TidegateError, TimeoutError):
    """A question was not answered, or an event did not come, before its deadline."""


class RunFailed(TidegateError):
    """A run failed or was cancelled. A batch also reports this for a run that is waiting for a person."""

    def __init__(self, message: str = "", *, id: str = "", state: str = "failed") -> None:
        super().__init__(message)
        self.id = id
        self.state = state


class NoSuchRunError(TidegateError, LookupError):
    """No run has this id."""


class ConflictError(TidegateError):
    """A run with this id exists with a different input, or the run's state does not allow the command."""


class StoreError(TidegateError):
    """The task store is unreachable, full or damaged. Writes that it has already accepted are safe."""


class Interrupt(Exception):
    """Raise this to leave `with_retry` or a tool for a person's input. It is not retried or counted as a failure."""

    def __init__(self, value: object = None) -> None:
        super().__init__(value)
        self.value = value


class Throttled(Exception):
    """Raise this from a tool or under `with_retry` when an API rate-limits you. `retry_after` is its stated wait."""

    def __init__(self, retry_after: float | timedelta | None = None) -> None:
        super().__init__(retry_after)
        self.retry_after = None if retry_after is None else _native.seconds("retry_after", retry_after)


def invalid(field: str, problem: str) -> InvalidInputError:
    return InvalidInputError(f"`{field}`: {problem}", field=field)
