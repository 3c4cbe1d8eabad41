"""Gives a script that has no task a run of its own."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from .._errors import ConflictError, InvalidInputError, RunFailed, TidegateError
from .._tasks.client import Tasks
from .._tasks.context import Context
from .._tasks.definitions import task
from .._tasks.mistakes import describe
from .._tasks.replay import Replay
from .._tasks.run import Run
from . import _exits
from ._calls import Recorder, digest
from ._inputs import differences

T = TypeVar("T")

LEAVE = "tidegate: leave the run to the next start"
"""The message of a cancellation that does not cancel the run."""

_log = logging.getLogger("tidegate")
_CANCELLED = "its caller cancelled it after {:.1f} s"
_CANCELLED_PATTERN = re.compile(r"its caller cancelled it after ([\d.]+) s")
# How much longer than the first time a caller gets to cancel again.
_CANCEL_MARGIN_SECS = 5
# The replay of a cancelled run is expected to stall, and its caller's time limit is running.
_CANCELLED_STALL_SECS = 0.05

_returned: set[str] = set()
"""The runs whose results this process has had."""


class AgentError(Exception):
    """Fails a script's run. The script gets the agent's own exception."""


class Script(Generic[T]):
    """One call from a script: starts or resumes the run `id`, and returns or raises what `function` does."""

    def __init__(self, id: str, function: Callable[[], Awaitable[T]], input: dict[str, Any], store: dict[str, Any]):
        self._id, self._function, self._input, self._store = id, function, input, store
        self._started_at, loop = time.monotonic(), asyncio.get_running_loop()
        self._outcome: tuple[T] | Exception | None = None
        self._recorder: Recorder | None = None
        self._mistake: asyncio.Future[InvalidInputError] = loop.create_future()
        self._cancelled_after: asyncio.Future[float] = loop.create_future()
        self._can_resume = False
        self._key = digest([id, repr(sorted(store.items()))])
        self._retry_hint = f"`tidegate tasks retry {id}` lets it go on"

    async def call(self) -> T:
        _exits.mark_handled()
        # A task of its own tells a caller's cancellation from the loop's shutdown, which cancels every task.
        session = asyncio.create_task(self._run())
        with _exits.watch_signals() as has_signal:
            try:
                await asyncio.wait([session])
            except asyncio.CancelledError as cancellation:
                if has_signal() or LEAVE in cancellation.args:
                    session.cancel()
                else:
                    self._cancelled_after.set_result(time.monotonic() - self._started_at)
                await asyncio.wait([session])
                if not session.cancelled() and (error := session.exception()):
                    _log.warning("the run %r may not have been cancelled: %s", self._id, describe(error))
                raise
        session.result()
        if isinstance(self._outcome, Exception):
            if self._can_resume:
                _exits.if_unhandled(self._outcome, self._reopen)
            raise self._outcome
        assert self._outcome is not None
        return self._outcome[0]

    async def _code(self, context: Context) -> None:
        self._recorder = Recorder.current()
        try:
            self._outcome = (await self._function(),)
            return
        except Exception as error:
            if context._execution.is_dropped:
                raise
            if isinstance(error, InvalidInputError) and not self._mistake.done():
                self._mistake.set_result(error)
                raise
            self._outcome, message = error, describe(error)
        raise AgentError(message)

    async def _run(self) -> None:
        # The task has the run's name, so that this worker does not take another script's run.
        @task(name=f"agent:{self._id}")
        async def script(context: Context, input: Any) -> None:
            await self._code(context)

        async with Tasks([script], **self._store) as tasks:
            try:
                run = await tasks.start(script, self._input, id=self._id)
            except ConflictError:
                await self._explain_conflict(tasks.run(self._id), script.name)
                raise
            shown = await run.show()
            if shown["state"] != "failed" and (
                found := _CANCELLED_PATTERN.search(shown["stopping"] or shown["error"] or "")
            ):
                return await self._repeat_cancellation(tasks, float(found[1]))
            for item in shown["items"]:  # The worker logs only the items that it opens itself.
                _log.warning("the run %r waits in `tidegate inbox`: %s: %s", self._id, item["step"], item["message"])
            ending = asyncio.create_task(_wait_for_end(run))
            try:
                stops: list[asyncio.Future[Any]] = [ending, self._mistake, self._cancelled_after]
                await asyncio.wait(stops, return_when=asyncio.FIRST_COMPLETED)
            finally:
                ending.cancel()
            if self._cancelled_after.done():
                return await self._cancel(run)
            if self._mistake.done():
                raise self._mistake.result()
            ending.result()
            if self._outcome is None:
                self._log_repeat(has_failed=shown["state"] == "failed")
                # The run had already ended. Its result is the framework's own object, which only a replay can build.
                await self._replay(tasks)
            if isinstance(self._outcome, Exception):
                self._can_resume = _can_retry_safely(await run.show())
            else:
                _returned.add(self._key)

    async def _explain_conflict(self, run: Run[None], task_name: str) -> None:
        shown = await run.show()
        if shown["task"] == task_name and isinstance(shown["input"], dict):
            names = ", ".join(f"`{name}`" for name in differences(shown["input"], self._input))
            if names:
                raise ConflictError(f"the run {self._id!r} exists, and differs in {names}; use another `id`") from None

    async def _replay(self, tasks: Tasks, stall_secs: float | None = None) -> None:
        assert tasks._open
        replay = Replay(tasks._open[1], 0)
        replay.stall_secs = stall_secs or replay.stall_secs
        try:
            await replay.replay(self._id)
        finally:
            replay.drop()

    def _log_repeat(self, *, has_failed: bool) -> None:
        if has_failed:
            _log.warning("the run %r failed earlier, so its exception is raised again; %s", self._id, self._retry_hint)
        elif self._key in _returned:
            _log.warning(
                "the run %r has ended, so nothing ran and its result is returned again; for a new run, use another"
                " `id`, or call `durable` once and reuse what it returns",
                self._id,
            )

    async def _cancel(self, run: Run[None]) -> None:
        with contextlib.suppress(ConflictError):  # It has just ended.
            await run.cancel(why=_CANCELLED.format(self._cancelled_after.result()))
            for clean_up in self._recorder.on_cancel if self._recorder else ():
                await clean_up()

    async def _repeat_cancellation(self, tasks: Tasks, seconds: float) -> None:
        """Restores what the run had changed, and waits for the caller to cancel again."""
        _log.warning("the run %r does not go on, since its caller cancelled it; %s", self._id, self._retry_hint)
        with contextlib.suppress(TidegateError):
            await self._replay(tasks, _CANCELLED_STALL_SECS)
        await asyncio.wait([self._cancelled_after], timeout=seconds + _CANCEL_MARGIN_SECS)
        self._outcome = asyncio.TimeoutError(f"the run {self._id!r} was cancelled earlier; {self._retry_hint}")

    def _reopen(self) -> None:
        """Leaves the run as a crash would have, so that the next start resumes it."""

        async def retry() -> None:
            async with Tasks(**self._store) as tasks:
                await tasks.run(self._id).retry(why="its exception ended the program")

        try:
            asyncio.run(retry())
        except TidegateError as error:
            _log.warning("the run %r stays failed: %s; %s", self._id, describe(error), self._retry_hint)


async def _wait_for_end(run: Run[None]) -> None:
    try:
        await run.result()
    except RunFailed as failure:
        if failure.state != "failed" or AgentError.__name__ not in str(failure):
            raise


def _can_retry_safely(shown: dict[str, Any]) -> bool:
    effects = [step["effect"] for step in shown["steps"] if step["status"] == "failed"]
    return not shown["retry_refusal"] and "at_most_once" not in effects
