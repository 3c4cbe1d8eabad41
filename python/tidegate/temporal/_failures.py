"""Converts Tidegate's errors for use in your own Temporal activities."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from temporalio.exceptions import ApplicationError

from .._errors import Throttled, TidegateError
from .._retry_class import classify


def as_failure(error: TidegateError | Throttled) -> ApplicationError:
    """Converts a Tidegate error to a Temporal failure, whose type is the error's `kind`, such as `throttled`.

    Temporal does not retry an error that cannot succeed or that has used up its retries. It retries a rate limit or an
    outage after the stated wait.
    """
    may_succeed, wait = classify(error, 0, None, ()).retry_advice()
    return ApplicationError(
        str(error), type=getattr(error, "kind", "tidegate"), non_retryable=not may_succeed, next_retry_delay=wait
    )


@contextmanager
def failures() -> Iterator[None]:
    """Converts Tidegate errors raised inside the `with` block, as `as_failure` does."""
    try:
        yield
    except (TidegateError, Throttled) as error:
        raise as_failure(error) from error
