"""Finds out whether a program is ending, and why, which decides whether its run goes on at the next start."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .._retry_class import with_causes
from .._tasks import signals

_raised: list[tuple[BaseException, Callable[[], None]]] = []


class _ExceptHook:
    def __init__(self) -> None:
        self._previous = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        self._previous(kind, error, traceback)
        # A program may call the hook itself, and an interactive session goes on after it.
        if getattr(sys, "last_value", None) is error and not hasattr(sys, "ps1"):
            causes = set(map(id, with_causes(error)))
            actions = [action for raised, action in _raised if id(raised) in causes]
            _raised.clear()
            for action in actions:
                action()


def if_unhandled(error: BaseException, action: Callable[[], None]) -> None:
    """Calls `action` if `error`, or an exception that is raised `from` it, ends the program."""
    _raised.append((error, action))
    if not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook()


def mark_handled() -> None:
    """Says that the program has gone on after its exceptions so far, even if it raises one of them again later."""
    _raised.clear()


@contextlib.contextmanager
def watch_signals() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether Ctrl-C or SIGTERM has come since the block began."""
    came = threading.Event()
    with signals.observe(came.set):
        yield lambda: bool(signals._caught_signals) or came.is_set()
