"""Lets the decorators wrap both async and blocking functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ._errors import invalid

F = TypeVar("F", bound=Callable[..., Any])


def wrap(function: F, field: str, awaiting: Callable[..., Any], blocking: Callable[..., Any]) -> F:
    """Picks `awaiting` or `blocking` to match `function`, and gives it that function's name and signature."""
    if not callable(function):
        raise invalid(field, "must be a function")
    bodies = (function, type(function).__call__)
    if any(inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body) for body in bodies):
        raise invalid(field, "is a generator, whose output cannot be taken back; wrap the function that consumes it")
    is_async = any(map(inspect.iscoroutinefunction, bodies))
    return cast(F, functools.wraps(function)(awaiting if is_async else blocking))
