"""Starts and stops task code and step attempts on the program's event loop, as the Rust worker commands."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging

from .. import _native
from .attempts import attempt
from .closures import CLOSURE, STEP_PREFIX, Closures
from .definitions import Program
from .execution import Execution
from .frameworks import guard_frameworks
from .loop import CodeLoop
from .mistakes import describe
from .replay import Replay
from .unawaited import install_unawaited_hook

_log = logging.getLogger("tidegate")
_INTERRUPTED = _native.AttemptReport.interrupted(False)


class Host:
    def __init__(
        self, worker: _native.Worker, program: Program, backend: _native.TaskBackend, *, is_distributed: bool
    ) -> None:
        self.worker, self.program, self.backend = worker, program, backend
        self.is_distributed = is_distributed
        """Whether an attempt may be given to another worker than the one that runs the task's code."""
        self.loop = asyncio.get_running_loop()
        self.closures = Closures(self.loop)
        self.context_vars = contextvars.copy_context()
        install_unawaited_hook()
        self.code_loop = CodeLoop(self.loop)
        self.code_loop.default_execution = Execution(self, 0)
        self.executions: dict[int, Execution] = {}
        self._attempts: dict[tuple[int, int], asyncio.Task[None]] = {}
        self.shutdown: asyncio.Future[None] = self.loop.create_future()
        self._shutdown_task = asyncio.Task(self._stop_on_shutdown(), loop=self.loop)
        self.loop.add_reader(worker.fileno(), worker.execute_commands, self)
        worker.execute_commands(self)

    async def _stop_on_shutdown(self) -> None:
        try:
            await self.shutdown
        finally:
            self.worker.stop()
            for slot in list(self.executions):
                self.drop_run(slot)

    async def close(self) -> None:
        self.worker.stop()
        self.worker.execute_commands(self)
        if not self.shutdown.done():
            self.shutdown.set_result(None)
        try:
            await asyncio.wait([self._shutdown_task, *self._attempts.values()], timeout=1)
        finally:
            self.closures.close()
            self.loop.remove_reader(self.worker.fileno())

    # The worker calls the methods below to execute its commands.

    def start_run(self, slot: int, run: str, task: str, input: str) -> None:
        guard_frameworks()
        execution = self.executions[slot] = Execution(self, slot)
        self.context_vars.copy().run(execution.start, run, self.program.find_task(task), input)

    def drop_run(self, slot: int) -> None:
        if execution := self.executions.pop(slot, None):
            execution.drop()

    def start_attempt(self, id: tuple[int, int], job: _native.Job) -> None:
        # Bypass the task factory: an eager one would run the task in the middle of a batch of commands.
        self._attempts[id] = self.context_vars.run(asyncio.Task, self._run_attempt(id, job), loop=self.loop)

    async def _run_attempt(self, id: tuple[int, int], job: _native.Job) -> None:
        report = _INTERRUPTED
        try:
            has_closure = job.call()[1].startswith(STEP_PREFIX)
            report = await (self._attempt_closure(job) if has_closure else attempt(self.program, job))
        except BaseException:
            # An exception such as KeyboardInterrupt is about to end the event loop.
            self.worker.stop()
            raise
        finally:
            del self._attempts[id]
            self.worker.report_attempt(self, job, report)

    async def _attempt_closure(self, job: _native.Job) -> _native.AttemptReport:
        """Runs a closure step. If the task's code is not running here, replays it to get the closure."""
        _, _, run, name, _, _ = job.info()
        with contextlib.ExitStack() as stack:
            try:
                closure = self.closures.get((run, name))
                if closure is None:
                    replay = Replay(self, 0)
                    stack.callback(replay.drop)
                    closure = await replay.find_closure(run, name, job.call()[3])
            except (Exception, asyncio.CancelledError) as error:
                return _native.AttemptReport.not_started(f"this worker could not replay up to it: {describe(error)}")
            CLOSURE.set(closure)
            return await attempt(self.program, job)

    def interrupt_attempt(self, id: tuple[int, int]) -> None:
        if task := self._attempts.get(id):
            # Cancel later, since a task cancelled before it starts could not report its outcome.
            self.loop.call_soon(task.cancel)

    def warn(self, text: str) -> None:
        _log.warning("%s", text)
