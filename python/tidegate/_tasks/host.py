"""Executes a worker's commands on the event loop."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from .. import _native
from .attempts import attempt
from .calls import install_unawaited_hook
from .definitions import Program
from .execution import Execution
from .loop import CodeLoop

_log = logging.getLogger("tidegate")


class Host:
    def __init__(self, worker: _native.Worker, program: Program) -> None:
        self.worker, self.program = worker, program
        self.loop = asyncio.get_running_loop()
        self.context_vars = contextvars.copy_context()
        install_unawaited_hook()
        self.code_loop = CodeLoop(self.loop)
        self._executions: dict[int, Execution] = {}
        self._jobs: dict[tuple[int, int], asyncio.Task[None]] = {}
        self._handlers: dict[str, Callable[..., None]] = {
            "start": self._start,
            "resolve": self._resolve,
            "probe": self._probe,
            "drop": self._drop,
            "execute": self._execute,
            "interrupt": self._interrupt,
            "warn": lambda text: _log.warning("%s", text),
        }
        self._shutdown: asyncio.Future[None] = self.loop.create_future()
        self._shutdown_task = self._spawn(self._stop_on_shutdown())
        self.loop.add_reader(worker.fileno(), self._poll_commands)
        self._poll_commands()

    async def _stop_on_shutdown(self) -> None:
        try:
            await self._shutdown
        finally:
            self.worker.stop()
            for slot in list(self._executions):
                self._drop(slot)

    def stop_if_shutting_down(self) -> bool:
        """Returns whether the host is shutting down.

        If all the loop's tasks are being cancelled, as when `asyncio.run` ends, it stops the worker so no run fails.
        """
        if self._shutdown.cancelled():
            self.worker.stop()
        return self._shutdown.done()

    async def close(self) -> None:
        self.worker.stop()
        self._poll_commands()
        if not self._shutdown.done():
            self._shutdown.set_result(None)
        try:
            await asyncio.wait([self._shutdown_task, *self._jobs.values()], timeout=1)
        finally:
            self.loop.remove_reader(self.worker.fileno())

    def _poll_commands(self) -> None:
        self.handle_commands(self.worker.take_commands())

    def handle_commands(self, commands: list[tuple[Any, ...]]) -> None:
        for command in commands:
            self._handlers[command[0]](*command[1:])

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Bypass the task factory: an eager one would run the task in the middle of a batch of commands.
        return self.context_vars.run(asyncio.Task, work, loop=self.loop)

    def _start(self, slot: int, run: str, task: str, input: str) -> None:
        self._executions[slot] = Execution(self, slot, run, self.program.find_task(task), input)

    def _resolve(self, slot: int, name: str, status: str, text: str) -> None:
        if execution := self._executions.get(slot):
            execution.resolve(name, status, text)

    def _drop(self, slot: int) -> None:
        if execution := self._executions.pop(slot, None):
            execution.drop()

    def _probe(self, slot: int, probe: int) -> None:
        if execution := self._executions.get(slot):
            execution.probe(probe)
        else:
            self.handle_commands(self.worker.report_idle(slot, probe))

    def _execute(self, slot: int, job: _native.Job) -> None:
        self._jobs[slot, job.entry] = self._spawn(self._run_job(slot, job))

    async def _run_job(self, slot: int, job: _native.Job) -> None:
        report = _native.AttemptReport.interrupted(False)
        try:
            report = await attempt(self.program, job)
        except BaseException:
            # An exception such as KeyboardInterrupt is about to end the event loop.
            self.worker.stop()
            raise
        finally:
            del self._jobs[slot, job.entry]
            self.stop_if_shutting_down()
            self.handle_commands(self.worker.report_attempt(slot, job, report))

    def _interrupt(self, slot: int, entry: int) -> None:
        if job := self._jobs.get((slot, entry)):
            # Cancel later, since a task cancelled before it starts could not report its outcome.
            self.loop.call_soon(job.cancel)
