"""Lets running steps finish when a signal would end the process.

A signal is caught only if the program has no handler of its own. Its default action happens once every worker has
closed, or on a second signal. From Python 3.11 on, `asyncio.run` handles Ctrl-C itself, by leaving `async with`.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._process import close

# Seconds that a program may keep running after `serve` has returned on SIGTERM.
_EXIT_GRACE_SECS = 5
_DEFAULT_HANDLERS: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}


@dataclass(eq=False)
class Listener:
    """An open worker. `drain` starts to close it, and `is_serving` is set once `Tasks.serve` is called."""

    loop: asyncio.AbstractEventLoop
    drain: Callable[[], None]
    is_serving: bool = False


_listeners: set[Listener] = set()
_caught_signals: list[int] = []
_observers: list[Callable[[], object]] = []


def _restore_handlers() -> None:
    if threading.current_thread() is threading.main_thread():
        for signum, default in _DEFAULT_HANDLERS.items():
            if signal.getsignal(signum) is _handle:
                signal.signal(signum, default)


def _run_default_action(signum: int) -> None:
    _restore_handlers()
    os.kill(os.getpid(), signum)


def _notify_observers() -> None:
    for observer in list(_observers):
        observer()


def _handle(signum: int, _: object) -> None:
    _notify_observers()
    running = [listener for listener in _listeners if listener.loop.is_running()]
    if _caught_signals or not running:
        return _run_default_action(signum)
    _caught_signals.append(signum)
    _listeners.intersection_update(running)
    for listener in running:
        listener.loop.call_soon_threadsafe(listener.drain)


def add(listener: Listener) -> None:
    _listeners.add(listener)
    if threading.current_thread() is threading.main_thread():
        for signum, default in _DEFAULT_HANDLERS.items():
            # In a notebook, Ctrl-C should interrupt only the current cell.
            if signal.getsignal(signum) == default and not (signum == signal.SIGINT and "ipykernel" in sys.modules):
                signal.signal(signum, _handle)


def remove(listener: Listener) -> None:
    """Unregisters a closed worker. After the last one, a caught signal gets its default action."""
    if listener not in _listeners:
        return
    _listeners.remove(listener)
    if _listeners:
        return
    _restore_handlers()
    signum = _caught_signals.pop() if _caught_signals else None
    if signum == signal.SIGTERM and listener.is_serving:
        listener.loop.call_later(_EXIT_GRACE_SECS, _run_default_action, signum)
    elif signum:
        close()
        _run_default_action(signum)


@dataclass
class _ObservedHandler:
    """Wraps a program's own handler, such as that of a web server or of `asyncio.run`."""

    handler: Callable[..., object]

    def __call__(self, *arguments: object) -> None:
        _notify_observers()
        self.handler(*arguments)


@contextlib.contextmanager
def observe(observer: Callable[[], object]) -> Iterator[None]:
    """Calls `observer` when a worker or the program handles SIGTERM or Ctrl-C during the block."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    for signum, default in _DEFAULT_HANDLERS.items() if is_main_thread else ():
        handler = signal.getsignal(signum)
        if callable(handler) and handler not in (default, _handle) and not isinstance(handler, _ObservedHandler):
            signal.signal(signum, _ObservedHandler(handler))
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
        for signum in _DEFAULT_HANDLERS if is_main_thread and not _observers else ():
            if isinstance(handler := signal.getsignal(signum), _ObservedHandler):
                signal.signal(signum, handler.handler)


def _reset_after_fork() -> None:
    _listeners.clear()
    _caught_signals.clear()
    _restore_handlers()


os.register_at_fork(after_in_child=_reset_after_fork)
