"""Lets the decorators wrap both async and blocking functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ._errors import invalid

F = TypeVar("F", bound=Callable[..., Any])


def wrap_like(function: F, field: str, async_wrapper: Callable[..., Any], sync_wrapper: Callable[..., Any]) -> F:
    """Returns the async or the sync wrapper, whichever matches `function`, with `function`'s name and signature."""
    if not callable(function):
        raise invalid(field, "must be a function")
    callables = (function, type(function).__call__)
    if any(inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body) for body in callables):
        raise invalid(field, "is a generator, whose output cannot be taken back; wrap the function that consumes it")
    is_async = any(map(inspect.iscoroutinefunction, callables))
    return cast(F, functools.wraps(function)(async_wrapper if is_async else sync_wrapper))
