"""Tidegate's errors in activities of the program's own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from temporalio.exceptions import ApplicationError

from .._errors import Throttled, TidegateError
from .._retry_class import trouble_of


def as_failure(error: TidegateError | Throttled) -> ApplicationError:
    """What cannot succeed, or has had its retries, is not retried by Temporal. A limit or an outage is, once its stated
    wait is over. The failure's type is the error's class, such as `throttled`.
    """
    may_succeed, wait = trouble_of(error, 0, None, ()).outlook()
    return ApplicationError(
        str(error), type=getattr(error, "kind", "tidegate"), non_retryable=not may_succeed, next_retry_delay=wait
    )


@contextmanager
def failures() -> Iterator[None]:
    """Turns Tidegate's errors into Temporal's, as `as_failure` does, for the length of a `with` block."""
    try:
        yield
    except (TidegateError, Throttled) as error:
        raise as_failure(error) from error
