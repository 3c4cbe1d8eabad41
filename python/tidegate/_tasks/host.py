"""Carries out a worker's orders on the event loop."""

from __future__ import annotations

import asyncio
import contextvars
import json
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from .. import _native
from .._errors import InvalidInputError
from .._json import encode
from .attempts import attempt, describe
from .context import Context
from .definitions import Program

# Turns of the event loop after which code counts as waiting. Each level of `gather` takes about two.
_TURNS_TO_SETTLE = 40

_log = logging.getLogger("tidegate")


class Host:
    def __init__(self, worker: _native.Worker, program: Program) -> None:
        self.worker, self.program = worker, program
        self.loop = asyncio.get_running_loop()
        self._variables = contextvars.copy_context()
        self._codes: dict[int, tuple[Context, asyncio.Task[None]]] = {}
        self._jobs: dict[tuple[int, int], asyncio.Task[None]] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._probes: list[tuple[int, int]] = []
        self._handlers: dict[str, Callable[..., None]] = {
            "start": self._start,
            "resolve": self._resolve,
            "probe": self._probe,
            "drop": self._drop,
            "execute": self._execute,
            "interrupt": self._interrupt,
            "warn": lambda text: _log.warning("%s", text),
        }
        self._alive: asyncio.Future[None] = self.loop.create_future()
        self._spawn(self._keep_watch())
        self.loop.add_reader(worker.fileno(), self._take_orders)
        self._take_orders()

    async def _keep_watch(self) -> None:
        try:
            await self._alive
        finally:
            self.worker.stop()

    def is_dying(self) -> bool:
        """Whether all of the loop's tasks are being cancelled, as at the end of `asyncio.run`. No run is to blame."""
        if self._alive.cancelled():
            self.worker.stop()
        return self._alive.done()

    async def close(self) -> None:
        self.worker.stop()
        self._take_orders()
        if not self._alive.done():
            self._alive.set_result(None)
        try:
            await asyncio.wait(self._running or [self._alive], timeout=1)
        finally:
            self.loop.remove_reader(self.worker.fileno())

    def _take_orders(self) -> None:
        self.carry_out(self.worker.orders())

    def carry_out(self, orders: list[tuple[Any, ...]]) -> None:
        for order in orders:
            self._handlers[order[0]](*order[1:])

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Made directly, because an eager task factory would run it in the middle of the orders.
        task = self._variables.run(asyncio.Task, work, loop=self.loop)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def _start(self, slot: int, run: str, task: str, input: str) -> None:
        context = Context(self, slot, run)
        self._codes[slot] = context, self._spawn(self._run_code(context, slot, task, input))

    async def _run_code(self, context: Context, slot: int, task: str, input: str) -> None:
        try:
            result = await self.program.tasks[task].function(context, json.loads(input))
        except (Exception, asyncio.CancelledError) as error:
            if not context._dropped and not self.is_dying():
                _log.info("the code of the run %r raised", context.id, exc_info=True)
                self.carry_out(self.worker.fail(slot, describe(error)))
            return
        if not self.is_dying():
            try:
                self.carry_out(self.worker.finish(slot, encode("result", result)))
            except InvalidInputError as error:
                self.carry_out(self.worker.stall(slot, str(error)))

    def _resolve(self, slot: int, name: str, how: str, text: str) -> None:
        if code := self._codes.get(slot):
            code[0]._resolve(name, how, text)

    def _drop(self, slot: int) -> None:
        if code := self._codes.pop(slot, None):
            code[0]._drop()
            code[1].cancel()

    def _probe(self, slot: int, probe: int) -> None:
        if not self._probes:
            self.loop.call_soon(self._gather_probes)
        self._probes.append((slot, probe))

    def _gather_probes(self) -> None:
        probes, self._probes = self._probes, []
        self._settle(probes, _TURNS_TO_SETTLE)

    def _settle(self, probes: list[tuple[int, int]], turns: int) -> None:
        if turns:
            self.loop.call_soon(self._settle, probes, turns - 1)
        elif not self.is_dying():
            for slot, probe in probes:
                if (code := self._codes.get(slot)) and code[0]._pausing:
                    self._probe(slot, probe)
                else:
                    self.carry_out(self.worker.settle(slot, probe))

    def _execute(self, slot: int, job: _native.Job) -> None:
        self._jobs[slot, job.entry] = self._spawn(self._run_job(slot, job))

    async def _run_job(self, slot: int, job: _native.Job) -> None:
        ending = _native.Ending.cut(False)
        try:
            ending = await attempt(self.program, job)
        except BaseException:
            # Such as KeyboardInterrupt, which is about to end the loop.
            self.worker.stop()
            raise
        finally:
            del self._jobs[slot, job.entry]
            self.is_dying()
            self.carry_out(self.worker.ended(slot, job, ending))

    def _interrupt(self, slot: int, entry: int) -> None:
        if job := self._jobs.get((slot, entry)):
            # One that has not begun could not report its end.
            self.loop.call_soon(job.cancel)
