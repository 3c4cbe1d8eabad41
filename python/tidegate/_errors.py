"""What can go wrong, as types."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    from datetime import timedelta

    from ._replies import Reply


class Headers(Mapping[str, str]):
    """HTTP headers, whose names match in any case."""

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
    """Whether `with_retry` leaves it alone."""


class InvalidInputError(TidegateError, ValueError):
    """A setting or a message is malformed. Nothing was sent."""

    def __init__(self, message: str, *, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class NodeTimeoutError(TidegateError, TimeoutError):
    """The time given to `with_timeout` ran out."""

    final = False


class BackendTransportError(TidegateError):
    """A call failed, and its retry policy is done with it.

    `status` is the provider's, or what a gateway would answer if the provider gave none. `kind` is the class of the
    failure, such as `auth` or `context_length`. `body` is the provider's error, with any key blanked out.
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


class _ComeBackLater(BackendTransportError):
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
        """Seconds until trying again makes sense, if that is known."""


class BackendRateLimitError(_ComeBackLater):
    """A rate limit outlived the retry policy, or the call's wait."""


class QuotaExhaustedError(_ComeBackLater):
    """The credit or the day's quota is used up."""


class CircuitOpenError(_ComeBackLater):
    """The provider has been failing, and was not called."""


class GuardError(_ComeBackLater):
    """A guard has stopped the agent or the task."""


class BudgetError(_ComeBackLater):
    """A budget cannot cover the call or its task."""


class StreamBrokenError(BackendTransportError):
    """The answer began and did not end well. `partial` is what had arrived."""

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
    """Raised by a step: it has definitely not taken effect, and trying again will not help.

    A task's code gets it, with the name in `step`, for a step or a child that has failed for good.
    """

    def __init__(self, message: object = "", *, step: str | None = None) -> None:
        super().__init__(message)
        self.step = step


class Unanswered(TidegateError, TimeoutError):
    """A question's deadline has passed."""


class RunFailed(TidegateError):
    """A run has failed or been cancelled, or in a batch, needs a person."""

    def __init__(self, message: str = "", *, id: str = "", state: str = "failed") -> None:
        super().__init__(message)
        self.id = id
        self.state = state


class NoSuchRunError(TidegateError, LookupError):
    """No run has this id."""


class ConflictError(TidegateError):
    """A run's id is taken by another input, or the run is not in a state to take a command."""


class StoreError(TidegateError):
    """The store of runs is out of reach, full or damaged. What it has taken is safe."""


class Interrupt(Exception):
    """Raised by a node that needs a person. Nothing retries it or counts it as a failure."""

    def __init__(self, value: object = None) -> None:
        super().__init__(value)
        self.value = value


class Throttled(Exception):
    """Raised by a tool or a node whose API has asked it to slow down, for `retry_after` if it said how long."""

    def __init__(self, retry_after: float | timedelta | None = None) -> None:
        super().__init__(retry_after)
        self.retry_after = None if retry_after is None else _native.seconds("retry_after", retry_after)


def invalid(field: str, problem: str) -> InvalidInputError:
    return InvalidInputError(f"`{field}`: {problem}", field=field)
