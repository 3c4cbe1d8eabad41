"""The events of one answer."""

from __future__ import annotations

from collections import deque

from . import _native
from ._errors import TidegateError
from ._replies import End, Event, Reply, Text
from ._scope import DualContextManager
from ._waiting import wait, wait_sync


class Chat(DualContextManager["Chat"]):
    """A stream of events, for `async for` or `for`. It always ends with `End` or an error.

    The call starts on the first iteration. Dropping or closing the stream cancels it.
    """

    def __init__(self, pending: _native.Pending[list[str] | Reply]) -> None:
        self._pending = pending
        self._ready: deque[Event] = deque()
        self._has_ended = False
        # Why no more events can be fetched, or `None` if they can.
        self._read_error: str | None = None

    def _begin_fetch(self) -> bool:
        """Marks the stream as being read. Returns `False` if it has ended."""
        if self._has_ended:
            return False
        if self._read_error:
            raise TidegateError(self._read_error)
        self._read_error = "this stream is being read elsewhere, or has failed or been cancelled"
        return True

    def _buffer(self, received: list[str] | Reply) -> None:
        self._read_error = None
        if isinstance(received, list):
            self._ready.extend(map(Text, received))
        else:
            self._ready.extend([*received.tool_calls, End(received.usage, received)])
            self._has_ended = True

    def __aiter__(self) -> Chat:
        return self

    async def __anext__(self) -> Event:
        if not self._ready:
            if not self._begin_fetch():
                raise StopAsyncIteration
            self._buffer(await wait(self._pending))
        return self._ready.popleft()

    def __iter__(self) -> Chat:
        return self

    def __next__(self) -> Event:
        if not self._ready:
            if not self._begin_fetch():
                raise StopIteration
            self._buffer(wait_sync(self._pending))
        return self._ready.popleft()

    def close(self) -> None:
        """Cancels the call, unless it has ended."""
        self._read_error = "this stream was closed before its end"
        self._pending.close()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Chat:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
