"""Ends open streams when the process is told to stop.

A web server waits for its open responses before it shuts the program down. A run's stream can stay open for days, and
meanwhile the program's worker would go on starting steps, until it is killed in the middle of one.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator

from . import signals


async def until_stopped(pieces: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    """Yields the pieces until SIGTERM or Ctrl-C."""
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    with signals.observe(lambda: loop.call_soon_threadsafe(stopped.set)):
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
