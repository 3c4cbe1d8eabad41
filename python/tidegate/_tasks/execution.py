"""One execution of a run's code, until it ends or is dropped (stopped, with nothing more recorded)."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
import logging
import sys
import zlib
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, NoReturn

from .._errors import InvalidInputError, StepFailed, Unanswered
from .._native import Runner
from .context import Context
from .definitions import EXECUTION, Task
from .loop import Timer
from .mistakes import describe, format_traceback, is_always_bug, is_deliberate_failure, is_from_library
from .unawaited import ON_UNAWAITED, CallSite

if TYPE_CHECKING:
    from .._native import _Site
    from .closures import Closure
    from .host import Host

_log = logging.getLogger("tidegate")
_ABANDONED_CLOSURE_SECS = 60


class Execution(Runner):
    def __init__(self, host: Host, slot: int) -> None:
        self.tasks: dict[int, asyncio.Task[Any]] = {}
        self.task_numbers = itertools.count()
        self._loop = host.code_loop
        self._timer_counts: dict[str, int] = {}
        self.skipped_secs = 0.0
        """How far this code's clock is ahead, because recorded timers ended at once."""
        self.adapter_state: dict[object, Any] = {}
        """What framework adapters keep for as long as this execution lasts."""
        self.unrecorded_count = 0

    def start(self, run: str, task: Task[Any, Any], input: str) -> None:
        """Starts the task's code. Call this in a new `contextvars` context, since it sets variables for the run."""
        self.task_numbers = itertools.count(zlib.crc32(run.encode()))
        EXECUTION.set(self)
        ON_UNAWAITED.set(self.record_dropped_coroutine)
        self.run_id = run
        self._loop.create_task(self._run_code(Context(self, run), task, input))

    def offer_closure(self, name: str, input: str, closure: Closure) -> None:
        """Makes `closure` available to the attempts at the step `name`."""
        self.host.closures.put((self.run_id, name), closure)

    def release_closure(self, name: str, *, has_finished: bool) -> None:
        # An attempt may still start after the code has stopped waiting for it.
        self.host.closures.expire((self.run_id, name), 0 if has_finished else _ABANDONED_CLOSURE_SECS)

    async def run_unrecorded(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Lets the task's code do I/O that is not a step. Every replay does it again, so it must be idempotent."""
        future = contextvars.Context().run(asyncio.run_coroutine_threadsafe, function(), self.host.loop)
        self.unrecorded_count += 1
        try:
            await asyncio.wrap_future(future)
        finally:
            self.unrecorded_count -= 1

    def drop(self) -> None:
        self.mark_dropped()
        for task in list(self.tasks.values()):
            task.cancel()

    def task_ended(self, task: asyncio.Task[Any]) -> None:
        del self.tasks[id(task)]
        if not task.cancelled():
            self._park_if_bug(task.exception())

    def start_timers(self) -> bool:
        """Starts asyncio timers, such as `asyncio.timeout`'s. Returns whether it recorded any as durable sleeps.

        If the run is waiting for a call, it may be unloaded from memory, so its timers must be durable.
        """
        timers = list(self.timers.values())
        if self.is_dropped or not self.waiters:
            for timer in timers:
                when = timer.when() - self.skipped_secs
                timer.underlying = timer.underlying or self._loop.outer.call_at(when, timer.fire)
            return False
        self.timers.clear()
        # The timer's name must not depend on the order in which the calls started.
        prefix = min(self.new_call_names or self.waiters)[:40]
        for timer in timers:
            if timer.underlying:
                timer.underlying.cancel()
            count = self._timer_counts[prefix] = self._timer_counts.get(prefix, 0) + 1
            timer.underlying = self._loop.create_task(self._sleep_until(timer, f"{prefix}:timer-{count}"))
        return True

    async def _sleep_until(self, timer: Timer, name: str) -> None:
        self.sleep(name, max(timer.when() - self._loop.time(), 0))
        try:
            await self.new_waiter(name)
        except asyncio.CancelledError:
            self._stop_waiting(name)
            raise
        # AnyIO checks the clock when its timer fires, and would wait again.
        self.skipped_secs += max(timer.when() - self._loop.time(), 0)
        timer.fire()

    def _park_and_drop(self, message: str, traceback: str) -> None:
        self.park(message, traceback)
        self.drop()

    def park_at(self, site: _Site, problem: str) -> NoReturn:
        """Parks the run and cancels its code, which could catch an ordinary error and turn it into a failure."""
        self._park_and_drop(*CallSite(*site).describe(problem))
        raise asyncio.CancelledError

    def _park_if_bug(self, error: BaseException | None) -> None:
        """Parks the run for a bug that the code caught, or that ended one of its asyncio tasks."""
        # A framework may raise and catch such errors on purpose.
        if error and is_always_bug(error) and not (self.adapter_state and is_from_library(error)):
            self._park_and_drop(describe(error), format_traceback(error))

    def _park_if_unawaited(self, *, has_ended: bool) -> None:
        """Parks the run if a call was never awaited, so that the code cannot go on as if the call had finished."""
        if site := self.find_unawaited(has_ended):
            self.park_at(site, " is never awaited")

    async def _run_code(self, context: Context, task: Task[Any, Any], input: str) -> None:
        try:
            result = await task.function(context, task._input.decode("input", input))
            self._park_if_unawaited(has_ended=True)
            self.finish(task._result.encode("result", result))
        except (Exception, asyncio.CancelledError) as error:
            if self.is_dropped:
                return
            if not is_deliberate_failure(error):
                return self._park_and_drop(describe(error), format_traceback(error))
            with contextlib.suppress(asyncio.CancelledError):
                self._park_if_unawaited(has_ended=True)
                _log.warning("the run %r of %s fails: %s", context.id, task.name, describe(error))
                _log.info("its traceback is:\n%s", format_traceback(error))
                self.fail(describe(error))

    def _stop_waiting(self, name: str) -> None:
        if self.waiters.pop(name, None):
            self.cancel_call(name)

    # `Runner` and `ContextCall` call the methods below when a call does not simply succeed.

    def park_if_mistaken(self) -> None:
        self._park_if_bug(sys.exc_info()[1])
        self._park_if_unawaited(has_ended=False)

    def deliver_failure(self, waiter: asyncio.Future[str], name: str, error: str | None) -> None:
        unanswered = f"{name!r} was not answered in time"
        waiter.set_exception(Unanswered(unanswered) if error is None else StepFailed(error, step=name))

    def on_undecodable(self, name: str, error: BaseException) -> None:
        """Rejects a result that does not have the expected type. If a person supplied it, they are asked again."""
        if not isinstance(error, InvalidInputError):
            raise error
        self.reject_result(name, str(error))

    def on_call_error(self, site: _Site, error: BaseException) -> None:
        if isinstance(error, InvalidInputError):
            self.park_at(site, f": {error}")
        if isinstance(error, asyncio.CancelledError):
            self._stop_waiting(str(site[1]))
        if isinstance(error, StepFailed | Unanswered | asyncio.CancelledError):
            self.forget_unawaited()
