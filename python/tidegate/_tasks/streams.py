"""Ends open streams when the process is told to stop.

A web server waits for its open responses before it shuts the program down. A run's stream can stay open for days, and
meanwhile the program's worker would go on starting steps, until it is killed in the middle of one.
"""

from __future__ import annotations

import asyncio
import contextlib
import signal
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_stop_callbacks: set[Callable[[], object]] = set()
_server_handlers: dict[int, Callable[[int, Any], object]] = {}


def _handle(signum: int, frame: object) -> None:
    for stop in list(_stop_callbacks):
        stop()
    _server_handlers[signum](signum, frame)


@contextlib.contextmanager
def _on_signal(stop: Callable[[], object]) -> Iterator[None]:
    """Also calls `stop` when the server's own handler gets a signal. Only the main thread can handle signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    for signum in _SIGNALS:
        if callable(handler := signal.getsignal(signum)) and handler is not _handle:
            _server_handlers[signum] = handler
            signal.signal(signum, _handle)
    _stop_callbacks.add(stop)
    try:
        yield
    finally:
        _stop_callbacks.remove(stop)
        for signum in _SIGNALS:
            if not _stop_callbacks and signal.getsignal(signum) is _handle:
                signal.signal(signum, _server_handlers[signum])


async def until_stopped(pieces: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    """Yields the pieces until SIGTERM or Ctrl-C."""
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    with _on_signal(lambda: loop.call_soon_threadsafe(stopped.set)):
        stopping, piece = asyncio.ensure_future(stopped.wait()), asyncio.ensure_future(anext(pieces, None))
        try:
            while not stopped.is_set():
                await asyncio.wait([piece, stopping], return_when=asyncio.FIRST_COMPLETED)
                if not piece.done() or (text := piece.result()) is None:
                    return
                yield text
                piece = asyncio.ensure_future(anext(pieces, None))
        finally:
            piece.cancel()
            stopping.cancel()
