"""One execution of a run's code, from its beginning until it ends or is dropped."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from .._errors import InvalidInputError, StepFailed, Unanswered, invalid
from .calls import ON_UNAWAITED, CallSite, UnawaitedCalls
from .context import Context
from .definitions import RUNNER, Task
from .loop import Runner, Timer
from .mistakes import describe, format_traceback, is_always_bug, is_deliberate_failure
from .values import PLAIN, Codec

if TYPE_CHECKING:
    from .host import Host

Request: TypeAlias = tuple[Callable[..., list[tuple[Any, ...]]], tuple[object, ...], Codec]
"""The worker method to call, its arguments after the name, and the codec for the result."""

_log = logging.getLogger("tidegate")


class Execution:
    def __init__(self, host: Host, slot: int, run: str, task: Task[Any, Any], input: str) -> None:
        self.host, self._slot = host, slot
        self.unawaited = UnawaitedCalls(self._park_call)
        self._runner = Runner(host.code_loop, run, self._on_idle, self._park_if_bug)
        self._waiters: dict[str, asyncio.Future[tuple[str, str]]] = {}
        self._outcomes: deque[tuple[str, str, str]] = deque()
        self._probe: int | None = None
        self._is_dropped = False
        # The names of the calls started since the last outcome was delivered.
        self._new_call_names: list[str] = []
        self._timer_counts: Counter[str] = Counter()
        context_vars = host.context_vars.copy()
        context_vars.run(RUNNER.set, self._runner)
        context_vars.run(ON_UNAWAITED.set, self.unawaited.record_dropped)
        context_vars.run(host.code_loop.create_task, self._run(Context(self, run), task, input))

    def resolve(self, name: str, status: str, text: str) -> None:
        self._outcomes.append((name, status, text))
        self._runner.wake()

    def probe(self, probe: int) -> None:
        self._probe = probe
        self._runner.wake()

    def drop(self) -> None:
        self._is_dropped = True
        for task in list(self._runner.tasks):
            task.cancel()

    def _report(self, method: Callable[..., list[tuple[Any, ...]]], *arguments: object) -> None:
        """Reports to the worker, unless the code is being stopped: what it does in a `finally` is not recorded."""
        if not self._is_dropped and not self.host.stop_if_shutting_down():
            self.host.handle_commands(method(self._slot, *arguments))

    def _on_idle(self) -> bool:
        """Called when the code is idle. Returns whether it did anything.

        Delivers the next outcome. If there is none, answers the worker's probe, which asks whether the code is idle.
        """
        if self._runner.timers and self._start_timers():
            return True
        if self._outcomes:
            self._new_call_names.clear()
            name, status, text = self._outcomes.popleft()
            outcome = self._waiters.pop(name, None)
            if outcome is not None and not outcome.done():
                outcome.set_result((status, text))
            return True
        if self._probe is None or self.host.stop_if_shutting_down():
            return False
        probe, self._probe = self._probe, None
        self.host.handle_commands(self.host.worker.report_idle(self._slot, probe))
        return True

    def _start_timers(self) -> bool:
        """Starts asyncio timers, such as `asyncio.timeout`'s. Returns whether it recorded any as durable sleeps.

        A timer must be recorded while the run waits for a call, since the run may then be unloaded from memory.
        """
        loop, timers = self.host.code_loop, list(self._runner.timers.values())
        if self._is_dropped or not self._waiters:
            for timer in timers:
                timer.underlying = timer.underlying or loop.outer.call_at(timer.when(), timer.fire)
            return False
        self._runner.timers.clear()
        # The timer's name must not depend on the order in which the calls started.
        prefix = min(self._new_call_names or self._waiters)[:40]
        for timer in timers:
            if timer.underlying:
                timer.underlying.cancel()
            self._timer_counts[prefix] += 1
            timer.underlying = loop.create_task(
                self._sleep_until(timer, f"{prefix}:timer-{self._timer_counts[prefix]}")
            )
        return True

    async def _sleep_until(self, timer: Timer, name: str) -> None:
        seconds = max(timer.when() - self.host.code_loop.time(), 0)
        await self._request(name, (self.host.worker.sleep, (seconds,), PLAIN))
        timer.fire()

    def _park(self, message: str, traceback: str) -> None:
        self._report(self.host.worker.park, message, traceback)
        self.drop()

    def _park_call(self, site: CallSite, problem: str) -> NoReturn:
        """Parks the run and cancels its code, which could catch an ordinary error and turn it into a failure."""
        self._park(*site.describe(problem))
        raise asyncio.CancelledError

    def _park_if_bug(self, error: BaseException | None) -> None:
        """Parks the run for a bug that the code caught, or that ended one of its asyncio tasks."""
        if error and is_always_bug(error):
            self._park(describe(error), format_traceback(error))

    async def _run(self, context: Context, task: Task[Any, Any], input: str) -> None:
        worker = self.host.worker
        try:
            result = await task.function(context, task._input.decode("input", input))
            self.unawaited.check(has_ended=True)
            self._report(worker.finish, task._result.encode("result", result))
        except (Exception, asyncio.CancelledError) as error:
            if self._is_dropped:
                return
            if not is_deliberate_failure(error):
                return self._park(describe(error), format_traceback(error))
            with contextlib.suppress(asyncio.CancelledError):
                self.unawaited.check(has_ended=True)
                _log.warning("the run %r of %s fails: %s", context.id, task.name, describe(error))
                _log.info("its traceback is:\n%s", format_traceback(error))
                self._report(worker.fail, describe(error))

    async def call(self, site: CallSite, prepare: Callable[[], Request]) -> Any:
        self._park_if_bug(sys.exc_info()[1])
        self.unawaited.check(has_ended=False)
        try:
            if not isinstance(site.name, str):
                raise invalid("name", "must be a string, and comes first")
            self._new_call_names.append(site.name)
            was_ignoring = self.unawaited.ignores_dropped
            result = await self._request(site.name, prepare())
            self.unawaited.ignores_dropped &= not was_ignoring
            return result
        except InvalidInputError as error:
            self._park_call(site, f": {error}")
        except (StepFailed, Unanswered, asyncio.CancelledError):
            self.unawaited.reset_after_failure()
            raise

    async def _request(self, name: str, request: Request) -> Any:
        method, arguments, codec = request
        self._report(method, name, *arguments)
        while not self._is_dropped:
            outcome = self._waiters[name] = self.host.code_loop.create_future()
            try:
                status, text = await outcome
            except asyncio.CancelledError:
                if self._waiters.pop(name, None):
                    self._report(self.host.worker.cancel_call, name)
                raise
            if status == "failed":
                raise StepFailed(text, step=name)
            if status == "unanswered":
                raise Unanswered(f"the question {name!r} was not answered in time")
            try:
                return codec.decode("result", text)
            except InvalidInputError as error:
                # The result does not have the expected type. If a person supplied it, they are asked again.
                self._report(self.host.worker.reject_result, name, str(error))
        raise asyncio.CancelledError
