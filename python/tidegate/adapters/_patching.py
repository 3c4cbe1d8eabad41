"""Redirects a framework's functions while they are called through an adapter. Other callers are not affected."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from ._steps import is_recording

F = TypeVar("F", bound=Callable[..., Any])


def intercept(owner: object, name: str) -> Callable[[F], F]:
    """Decorates a replacement for `owner.name`. It gets the original function, and then the call's arguments."""

    def decorate(replacement: F) -> F:
        original = getattr(owner, name)
        if getattr(original, "_tidegate_intercepts", None) is original:
            return replacement

        def dispatch(*arguments: Any, **keywords: Any) -> Any:
            if is_recording():
                return replacement(original, *arguments, **keywords)
            return original(*arguments, **keywords)

        async def dispatch_async(*arguments: Any, **keywords: Any) -> Any:
            return await dispatch(*arguments, **keywords)

        patched = functools.wraps(original)(dispatch_async if inspect.iscoroutinefunction(original) else dispatch)
        vars(patched)["_tidegate_intercepts"] = patched
        setattr(owner, name, patched)
        return replacement

    return decorate
