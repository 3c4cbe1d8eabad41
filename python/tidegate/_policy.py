"""Retry counts and backoff."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import _native
from ._errors import invalid

if TYPE_CHECKING:
    from datetime import timedelta


@dataclass(frozen=True)
class RetryPolicy:
    """The delay before retry N is `min(backoff * factor ** (N - 1), max_backoff)`, plus up to `jitter`, in seconds.

    A wait stated by the provider replaces this delay and is not capped, unless `respect_retry_after` is false.
    """

    max_retries: int = 2
    backoff: float | timedelta = 0.5
    factor: float = 2.0
    max_backoff: float | timedelta = 30.0
    jitter: float | timedelta = 0.25
    respect_retry_after: bool = True

    def __post_init__(self) -> None:
        _native.Policy(vars(self))  # Raises if a field is invalid.


def native_policy(policy: object, field: str = "retry") -> _native.Policy:
    if not isinstance(policy, RetryPolicy):
        raise invalid(field, "must be a RetryPolicy")
    return _native.Policy(vars(policy))
