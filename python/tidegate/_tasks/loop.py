"""The event loop that task code runs on.

It queues each run's callbacks separately, so it knows exactly when a run's code is idle. Only then does the code get
its next outcome, so the journal's order decides every race. The program's own loop drives this one.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import itertools
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from .._errors import InvalidInputError
from .definitions import RUNNER

# How many callbacks one run may execute before yielding to the program's loop.
_MAX_CALLBACKS = 1000


class Timer(asyncio.TimerHandle):
    """A timer in task code. `Execution` backs it with either a real timer or a durable sleep."""

    runner: Runner
    underlying: asyncio.TimerHandle | asyncio.Future[Any] | None = None

    def fire(self) -> None:
        self.runner.timers.pop(id(self), None)
        self.runner.add(self)

    def cancel(self) -> None:
        super().cancel()
        self.runner.timers.pop(id(self), None)
        if self.underlying:
            self.underlying.cancel()


class _Task(asyncio.Task[Any]):
    """A task with a stable hash, so the sets that `asyncio.wait` returns have the same order on replay."""

    def __init__(self, coroutine: Any, number: int, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


class Runner:
    """One run's callback queue. `on_idle` is called when it is empty, and returns whether it did anything."""

    def __init__(
        self, loop: CodeLoop, run: str, on_idle: Callable[[], bool], on_error: Callable[[BaseException], None]
    ) -> None:
        self.timers: dict[int, Timer] = {}
        self.task_numbers = itertools.count(zlib.crc32(run.encode()))
        self.tasks: set[asyncio.Task[Any]] = set()
        self._loop, self._on_idle, self._on_error = loop, on_idle, on_error
        self._ready: deque[asyncio.Handle] = deque()
        self._is_scheduled = False

    def add(self, handle: asyncio.Handle) -> None:
        self._ready.append(handle)
        self.wake()

    def wake(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.schedule(self)

    def task_ended(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)

    def run(self) -> None:
        ready, is_idle = self._ready, False
        try:
            for _ in range(_MAX_CALLBACKS):
                if ready:
                    if not (handle := ready.popleft()).cancelled():
                        handle._run()
                elif not self._on_idle():
                    is_idle = True
                    break
        finally:
            self._is_scheduled = False
            if not is_idle:
                self.wake()


def _reject_io(*_: object, **__: object) -> NoReturn:
    raise InvalidInputError("a task's code is run again on replay, so it cannot do I/O; do that in a step")


class _Unsupported(asyncio.AbstractEventLoop):
    """Makes every loop method that `CodeLoop` does not define raise an error that explains why."""


for _name in dir(asyncio.AbstractEventLoop):
    if not _name.startswith("_"):
        setattr(_Unsupported, _name, _reject_io)

_Base: Any = _Unsupported


class CodeLoop(_Base):  # type: ignore[misc]
    """The loop for task code. All runs of a worker share one, so that they can share a lock or a semaphore."""

    def __init__(self, outer: asyncio.AbstractEventLoop) -> None:
        self.outer = outer
        self.running: Runner | None = None
        self._scheduled: deque[Runner] = deque()
        self._has_callback = False
        self._fallback_runner = Runner(self, "", lambda: False, lambda _: None)
        self.time, self.is_running, self.is_closed = outer.time, outer.is_running, outer.is_closed
        self.call_exception_handler = outer.call_exception_handler

    def _runner(self, context: contextvars.Context | None) -> Runner:
        return (RUNNER.get() if context is None else context.get(RUNNER)) or self.running or self._fallback_runner

    def schedule(self, runner: Runner) -> None:
        self._scheduled.append(runner)
        self._request_callback()

    def _request_callback(self) -> None:
        if self._scheduled and not self._has_callback and not self.outer.is_closed():
            self._has_callback = True
            self.outer.call_soon(self._run_scheduled)

    def _run_scheduled(self) -> None:
        """Runs all scheduled runs in one callback of the program's loop, which costs less than a callback each."""
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(self._scheduled)):
                self.running = self._scheduled.popleft()
                self.running.run()
        finally:
            asyncio._set_running_loop(self.outer)
            self.running, self._has_callback = None, False
            self._request_callback()

    def get_debug(self) -> bool:
        return False

    def get_task_factory(self) -> None:
        return None

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        pass

    def call_soon(self, callback: Any, *args: object, context: contextvars.Context | None = None) -> asyncio.Handle:
        self._runner(context).add(handle := asyncio.Handle(callback, args, self, context))
        return handle

    def call_soon_threadsafe(self, callback: Any, *args: object, context: contextvars.Context | None = None) -> Any:
        return self.outer.call_soon_threadsafe(functools.partial(self.call_soon, callback, *args, context=context))

    def call_later(self, delay: float, callback: Any, *args: object, context: Any = None) -> Timer:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: object, context: Any = None) -> Timer:
        timer = Timer(when, callback, args, self, context)
        timer.runner = self._runner(context)
        timer.runner.timers[id(timer)] = timer
        timer.runner.wake()
        return timer

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        given = {name: value for name, value in options.items() if value is not None}
        runner = self._runner(None)
        task = _Task(coroutine, next(runner.task_numbers), loop=self, **given)
        runner.tasks.add(task)
        task.add_done_callback(runner.task_ended)
        return task

    def run_in_executor(self, executor: Any, function: Callable[..., Any], *args: object) -> asyncio.Future[Any]:
        future = self.create_future()

        def copy_outcome(done: asyncio.Future[Any]) -> None:
            if done.cancelled() or future.done():
                future.cancel()
            elif error := done.exception():
                future.set_exception(error)
            else:
                future.set_result(done.result())

        self.outer.run_in_executor(executor, function, *args).add_done_callback(copy_outcome)
        return future
