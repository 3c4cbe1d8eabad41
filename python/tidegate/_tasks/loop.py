"""The event loop that task code runs on.

It queues each run's callbacks separately, so it knows exactly when a run's code is idle. Only then does the code get
the next call's outcome, so races end the same way on replay. The program's own loop (`outer`) drives this one.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from .._errors import InvalidInputError
from .definitions import EXECUTION
from .frameworks import IS_ADAPTED, reject_framework_on_stack

if TYPE_CHECKING:
    from .._native import Handle
    from .execution import Execution


class Timer(asyncio.TimerHandle):
    """A timer in task code. `Execution` backs it with either a real timer or a durable sleep."""

    execution: Execution
    underlying: asyncio.TimerHandle | asyncio.Future[Any] | None = None

    def fire(self) -> None:
        self.execution.timers.pop(id(self), None)
        self.execution.add_callback(contextvars.Context(), (self._run_unless_cancelled,))

    def _run_unless_cancelled(self) -> None:
        if not self.cancelled():
            self._run()

    def cancel(self) -> None:
        super().cancel()
        self.execution.timers.pop(id(self), None)
        if self.underlying:
            self.underlying.cancel()


class _Task(asyncio.Task[Any]):
    """A task with a stable hash, so the sets that `asyncio.wait` returns have the same order on replay."""

    def __init__(self, coroutine: Any, number: int, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


def _reject_io(*_: object, **__: object) -> NoReturn:
    reject_framework_on_stack()
    raise InvalidInputError("a task's code is run again on replay, so it cannot do I/O; do that in a step")


class _Unsupported(asyncio.AbstractEventLoop):
    """Makes every loop method that `CodeLoop` does not define raise an error that explains why."""


for _name in dir(asyncio.AbstractEventLoop):
    if not _name.startswith("_"):
        setattr(_Unsupported, _name, _reject_io)

_Base: Any = _Unsupported


class CodeLoop(_Base):  # type: ignore[misc]
    """The loop for task code. All runs of a worker share one, so that they can share a lock or a semaphore."""

    get_debug = bool  # `bool()` returns `False`, and is faster than a method.

    def __init__(self, outer: asyncio.AbstractEventLoop) -> None:
        self.outer = outer
        self.current_execution: Execution | None = None
        self.default_execution: Execution
        """Runs the callbacks that belong to no run."""
        self._scheduled: deque[Execution] = deque()
        self._is_callback_requested = False
        self.is_running, self.is_closed = outer.is_running, outer.is_closed
        self.create_future = functools.partial(asyncio.Future, loop=self)
        self.call_exception_handler = outer.call_exception_handler

    def time(self) -> float:
        return self.outer.time() + (self.current_execution.skipped_secs if self.current_execution else 0)

    def schedule(self, execution: Execution) -> None:
        self._scheduled.append(execution)
        if not self._is_callback_requested:
            self._request_callback()

    def _request_callback(self) -> None:
        if self._scheduled and not self.outer.is_closed():
            self._is_callback_requested = True
            self.outer.call_soon(self._run_scheduled)

    def _run_scheduled(self) -> None:
        """Advances all scheduled executions in one callback of the program's loop, which is faster than one each."""
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(self._scheduled)):
                self.current_execution = self._scheduled.popleft()
                self.current_execution.run()
        finally:
            asyncio._set_running_loop(self.outer)
            self.current_execution, self._is_callback_requested = None, False
            self._request_callback()

    def report_callback_error(self, error: BaseException) -> None:
        self.call_exception_handler({"message": "Exception in a callback of a task's code", "exception": error})

    def get_task_factory(self) -> None:
        return None

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        pass

    def call_soon(self, callback: Any, *args: object, context: contextvars.Context | None = None) -> Handle:
        context = contextvars.copy_context() if context is None else context
        execution = context.get(EXECUTION) or self.current_execution or self.default_execution
        return execution.add_callback(context, (callback, *args))

    def call_soon_threadsafe(self, callback: Any, *args: object, context: contextvars.Context | None = None) -> Any:
        # A detour through the outer loop would let a replay run ahead of the callback.
        if asyncio._get_running_loop() is self:
            return self.call_soon(callback, *args, context=context)
        return self.outer.call_soon_threadsafe(functools.partial(self.call_soon, callback, *args, context=context))

    def call_later(self, delay: float, callback: Any, *args: object, context: Any = None) -> Timer:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: object, context: Any = None) -> Timer:
        context = contextvars.copy_context() if context is None else context
        timer = Timer(when, callback, args, self, context)
        timer.execution = context.get(EXECUTION) or self.current_execution or self.default_execution
        timer.execution.timers[id(timer)] = timer
        timer.execution.wake()
        return timer

    def create_task(self, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        given = options and {name: value for name, value in options.items() if value is not None}
        execution = EXECUTION.get() or self.current_execution or self.default_execution
        task = _Task(coroutine, next(execution.task_numbers), loop=self, **given)
        execution.tasks[id(task)] = task
        task.add_done_callback(execution.task_ended)
        return task

    def run_in_executor(self, executor: Any, function: Callable[..., Any], *args: object) -> asyncio.Future[Any]:
        future: asyncio.Future[Any] = self.create_future()
        if IS_ADAPTED.get():
            # Frameworks run even trivial callbacks on threads, whose timing would differ on replay.
            try:
                future.set_result(function(*args))
            except Exception as error:
                future.set_exception(error)
            return future

        def copy_outcome(done: asyncio.Future[Any]) -> None:
            if done.cancelled() or future.done():
                future.cancel()
            elif error := done.exception():
                future.set_exception(error)
            else:
                future.set_result(done.result())

        self.outer.run_in_executor(executor, function, *args).add_done_callback(copy_outcome)
        return future
