"""Replays a run's code from its recorded results, and records nothing.

This is how a process that is not executing the run gets what only the code can build, such as a step's closure.
"""

from __future__ import annotations

import asyncio
import json
from typing import TYPE_CHECKING, Any

from .._errors import TidegateError
from .._waiting import wait
from .closures import FINISHED_AT, Closure, is_recorded, is_same_json
from .execution import Execution
from .frameworks import guard_frameworks

if TYPE_CHECKING:
    from .host import Host

# A key in `timers` that is never a timer's. While it is there, `Runner` calls `start_timers` when the code is idle.
_IDLE_PROBE = 0
# Code that waits only for calls without an outcome can still be woken by a thread, so it gets this long.
_STALL_SECS = 2


class Replay(Execution):
    def __init__(self, host: Host, slot: int) -> None:
        super().__init__(host, slot)
        self.stall_secs: float = _STALL_SECS
        self._outcomes: dict[str, dict[str, Any]] = {}
        self._wanted: str | None = None
        self._reached: asyncio.Future[tuple[str, Closure] | None] = host.loop.create_future()
        self._stall_timer: asyncio.TimerHandle | None = None

    async def find_closure(self, run: str, name: str, input: str) -> Closure:
        """Replays until the code asks for the step `name`. The code stays paused there until `drop` is called."""
        self._wanted = name
        found = await self.replay(run)
        if found is None or not is_same_json(found[0], input):
            raise TidegateError("its code does not make this call")
        return found[1]

    async def replay(self, run: str) -> tuple[str, Closure] | None:
        """Replays until the code ends, or reaches the wanted step."""
        shown = json.loads(await wait(self.host.backend.show(run)))
        finished = [step for step in shown["steps"] if step["status"] in ("completed", "failed", "unanswered")]
        # The view lists calls in the order in which they began. Closure steps also say when they ended.
        finished.sort(key=lambda step: step["result"][FINISHED_AT] if is_recorded(step["result"]) else 0)
        self._outcomes = {step["step"]: step | {"order": order} for order, step in enumerate(finished)}
        self.timers[_IDLE_PROBE] = None  # type: ignore[assignment]
        guard_frameworks()
        task = self.host.program.find_task(shown["task"])
        self.host.context_vars.copy().run(self.start, run, task, json.dumps(shown["input"]))
        return await self._reached

    def start_timers(self) -> bool:
        del self.timers[_IDLE_PROBE]
        has_started = bool(self.timers) and super().start_timers()
        self.timers[_IDLE_PROBE] = None  # type: ignore[assignment]
        return has_started or (not self._reached.done() and self._deliver_next())

    def _deliver_next(self) -> bool:
        if self._stall_timer:
            self._stall_timer.cancel()
        ready = [self._outcomes[name] for name in self.waiters if name in self._outcomes]
        if not ready:
            if not self.unrecorded_count:
                self._stall_timer = self.host.loop.call_later(self.stall_secs, self._report_stall)
            return False
        step = min(ready, key=lambda step: step["order"])
        self.new_call_names.clear()
        waiter = self.waiters.pop(step["step"])
        if waiter.done():
            pass
        elif step["status"] == "completed":
            waiter.set_result(json.dumps(step["result"]))
        else:
            self.deliver_failure(waiter, step["step"], step["error"] if step["status"] == "failed" else None)
        return True

    def _report_stall(self) -> None:
        names = ", ".join(map(repr, sorted(self.waiters)))
        cause = f"{names}, for which the run has no result" if names else "something that is not a step"
        self.park(f"its code waits for {cause}; the code, or what it reads, may have changed since the run began", None)

    def offer_closure(self, name: str, input: str, closure: Closure) -> None:
        if name == self._wanted and not self._reached.done():
            self._reached.set_result((input, closure))

    def finish(self, result: str) -> None:
        if not self._reached.done():
            self._reached.set_result(None)

    def fail(self, error: str) -> None:
        self.finish("null")

    def park(self, message: str, traceback: str | None) -> None:
        if not self._reached.done():
            self._reached.set_exception(TidegateError(message))

    def reject_result(self, name: str, error: str) -> None:
        self.park(error, None)

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    step = child = sleep = ask = event = cancel_call = release_closure = _ignore
