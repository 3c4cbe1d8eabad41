"""Starts and stops task code and step attempts on the program's event loop, as the Rust worker commands."""

from __future__ import annotations

import asyncio
import contextvars
import logging

from .. import _native
from .attempts import attempt
from .definitions import Program
from .execution import Execution
from .loop import CodeLoop
from .unawaited import install_unawaited_hook

_log = logging.getLogger("tidegate")
_INTERRUPTED = _native.AttemptReport.interrupted(False)


class Host:
    def __init__(self, worker: _native.Worker, program: Program) -> None:
        self.worker, self.program = worker, program
        self.loop = asyncio.get_running_loop()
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
            self.loop.remove_reader(self.worker.fileno())

    # The worker calls the methods below to execute its commands.

    def start_run(self, slot: int, run: str, task: str, input: str) -> None:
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
            report = await attempt(self.program, job)
        except BaseException:
            # An exception such as KeyboardInterrupt is about to end the event loop.
            self.worker.stop()
            raise
        finally:
            del self._attempts[id]
            self.worker.report_attempt(self, job, report)

    def interrupt_attempt(self, id: tuple[int, int]) -> None:
        if task := self._attempts.get(id):
            # Cancel later, since a task cancelled before it starts could not report its outcome.
            self.loop.call_soon(task.cancel)

    def warn(self, text: str) -> None:
        _log.warning("%s", text)
