"""Runs an agent durably: as part of the calling task, or as a run of its own if there is no such task."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar, get_args

from .._errors import InvalidInputError, invalid
from .._scope import reset_var
from .._service import Effect
from .._tasks.client import Tasks
from .._tasks.definitions import EXECUTION
from .._tasks.frameworks import IS_ADAPTED
from .._tasks.replay import Replay
from ._calls import ATTEMPT, Names, Recorder
from ._objects import for_people
from ._script import LEAVE, Script
from ._steps import SETTINGS, Settings, blocking, current_recorder

T = TypeVar("T")

_log = logging.getLogger("tidegate")
_thread = threading.local()
_reported_names: set[str] = set()


def _run_blocking(awaitable: Awaitable[T]) -> T:
    """Every call uses the same loop, since the SDKs' connections belong to the loop that opened them."""
    if not hasattr(_thread, "loop"):
        _thread.loop = asyncio.new_event_loop()
    loop: asyncio.AbstractEventLoop = _thread.loop
    if asyncio._get_running_loop() is None:
        return loop.run_until_complete(awaitable)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # A notebook's thread already runs a loop.
        return pool.submit(contextvars.copy_context().run, loop.run_until_complete, awaitable).result()


class Adapter:
    """The base of every adapter. It holds the arguments of `durable`.

    `effects` gives the effects of tools, by name. `on_failure` says whether a failed model call is raised in the
    framework, or retried by Tidegate and then sent to the inbox. Outside a task, each call is a run of its own: `id`
    names it, and the remaining arguments are those of `Tasks`.
    """

    def __init__(
        self,
        *,
        id: str | None = None,
        effects: Mapping[str, Effect] | None = None,
        on_failure: Literal["ask", "raise"] = "raise",
        **store: Any,
    ) -> None:
        if any(effect not in get_args(Effect) for effect in (effects or {}).values()):
            raise invalid("effects", 'must map names to "none", "idempotent" or "at_most_once"')
        if on_failure not in ("ask", "raise"):
            raise invalid("on_failure", 'must be "ask" or "raise"')
        Tasks(**store)  # Raises for a misspelt argument.
        self._id, self._store, self._run_ids = id, store, Names()
        self._settings = Settings(dict(effects or {}), on_failure, set(effects or ()))

    @staticmethod
    def _is_in_run() -> bool:
        return bool(current_recorder() or ATTEMPT.get())

    @contextlib.contextmanager
    def _adapted(self) -> Iterator[None]:
        outer, own = SETTINGS.get(), self._settings
        unmatched = outer.unmatched | own.unmatched
        settings = Settings({**outer.effects, **own.effects}, own.on_failure, unmatched)
        tokens = SETTINGS.set(settings), IS_ADAPTED.set(True)
        try:
            yield
        finally:
            reset_var(SETTINGS, tokens[0])
            reset_var(IS_ADAPTED, tokens[1])
            outer.unmatched.intersection_update(unmatched)
            own.unmatched.intersection_update(unmatched)
        # A replay does not run the steps, so it misses the names that they use.
        if not isinstance(EXECUTION.get(), Replay):
            for name in sorted(own.unmatched - _reported_names):
                _reported_names.add(name)
                _log.warning("`effects` has %r, but this call met no tool, node or function with that name", name)

    async def call(self, function: Callable[[], Awaitable[T]], input: object = None, **identity: object) -> T:
        """Runs `function`, which calls the framework, as a task's code.

        In a script, `input` and `identity`, such as a user's id, are stored, and must be the same when the run resumes.
        """

        async def adapted() -> T:
            with self._adapted():
                return await function()

        if self._is_in_run():
            return await adapted()
        if self._id is None:
            raise InvalidInputError('outside a task, name the run so that it can resume: `durable(..., id="order-17")`')
        stored = for_people({"input": input} | {name: it for name, it in identity.items() if it is not None})
        return await Script(self._run_ids.unique(self._id), adapted, stored, self._store).call()

    def call_sync(self, function: Callable[[], Awaitable[T]], input: object = None, **identity: object) -> T:
        """The blocking form of `call`."""
        return self._block(lambda: self.call(function, input, **identity))

    def _block(self, call: Callable[[], Awaitable[T]]) -> T:
        return blocking(call) if current_recorder() else _run_blocking(call())

    async def stream(
        self, function: Callable[[], AsyncIterable[T]], input: object = None, **identity: object
    ) -> AsyncGenerator[T, None]:
        """Like `call`, for a function that yields events."""
        events: asyncio.Queue[tuple[T] | None] = asyncio.Queue()
        is_alone, sent_until = not self._is_in_run(), -1

        async def forward() -> None:
            nonlocal sent_until
            # The caller of a run that is unloaded and replayed has seen the events up to that point.
            recorder, seen = Recorder.current() if is_alone else None, sent_until
            async for event in function():
                if recorder is None or recorder.outcome_count > seen:
                    sent_until = recorder.outcome_count if recorder else -1
                    events.put_nowait((event,))

        producer = asyncio.ensure_future(self.call(forward, input, **identity))
        producer.add_done_callback(lambda _: events.put_nowait(None))
        message: str | None = LEAVE  # A stream is also closed when its reader crashes.
        try:
            while event := await events.get():
                yield event[0]
            await producer
        except asyncio.CancelledError:
            message = None
            raise
        finally:
            if producer.cancel(message) and is_alone:
                await asyncio.wait([producer])

    def _stream_sync(self, events: AsyncGenerator[T, None]) -> Iterator[T]:
        try:
            while True:
                yield self._block(events.__anext__)
        except StopAsyncIteration:
            pass
        finally:
            self._block(events.aclose)
