"""What a task's code calls."""

from __future__ import annotations

import asyncio
import json
from collections import deque
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import StepFailed, Unanswered, invalid
from .._json import encode
from .definitions import In, Out, Step, Task

if TYPE_CHECKING:
    from datetime import timedelta

    from .host import Host

_TURNS_BETWEEN_OUTCOMES = 8


class Context:
    """A run, as its code sees it. Each call needs a name that no other in the run has.

    Calls run side by side under `asyncio.gather`. Cancelling one withdraws it, but a begun effect is seen out.
    """

    def __init__(self, host: Host, slot: int, id: str) -> None:
        self.id = id
        self._host, self._slot = host, slot
        self._waits: dict[str, asyncio.Future[tuple[str, str]]] = {}
        self._outcomes: deque[tuple[str, str, str]] = deque()
        self._pausing = self._dropped = False

    async def step(
        self, name: str, step: Step[In, Out], input: Any = None, *, undo: Step[Any, Any] | None = None
    ) -> Out:
        """Runs `step`, or gives its recorded result. It may raise `StepFailed`.

        `undo` takes it back if the run fails or is cancelled, and gets the same input.
        """
        rules = self._host.program.rules_of("step", step)
        result: Out = await self._call(name, self._host.worker.step, rules, encode("input", input), self._undo(undo))
        return result

    async def child(
        self, name: str, task: Task[In, Out], input: Any = None, *, undo: Step[Any, Any] | None = None
    ) -> Out:
        """Runs `task` as a run of its own, whose id is this run's, a slash and `name`. It may raise `StepFailed`.

        It is cancelled if this run ends first.
        """
        if not isinstance(task, Task) or task.name not in self._host.program.tasks:
            raise invalid("task", "must be among those given to `Tasks`")
        result: Out = await self._call(
            name, self._host.worker.child, task._origin, encode("input", input), self._undo(undo)
        )
        return result

    async def sleep(self, name: str, seconds: float | timedelta) -> None:
        """Waits, across restarts, and holds no memory if it is for long."""
        await self._call(name, self._host.worker.sleep, _native.seconds("seconds", seconds))

    async def ask(self, name: str, question: Any = None, *, timeout: float | timedelta | None = None) -> Any:
        """Puts `question` in the inbox, and returns a person's answer. It raises `Unanswered` after `timeout`."""
        within = None if timeout is None else _native.seconds("timeout", timeout)
        return await self._call(name, self._host.worker.ask, encode("question", question), within)

    def _undo(self, undo: Step[Any, Any] | None) -> _native.Rules | None:
        return None if undo is None else self._host.program.rules_of("undo", undo)

    async def _call(self, name: str, request: Any, *arguments: object) -> Any:
        host = self._host
        if not isinstance(name, str):
            raise invalid("name", "must be a string")
        # Whatever the code does while it is being stopped, as in a `finally`, is not part of the run.
        if self._dropped or host.is_dying():
            raise asyncio.CancelledError
        orders = request(self._slot, name, *arguments)
        outcome = self._waits[name] = host.loop.create_future()
        host.carry_out(orders)
        try:
            how, text = await outcome
        except asyncio.CancelledError:
            if self._waits.pop(name, None) and not self._dropped and not host.is_dying():
                host.carry_out(host.worker.abandon(self._slot, name))
            raise
        if how == "done":
            return json.loads(text)
        if how == "failed":
            raise StepFailed(text, step=name)
        raise Unanswered(f"the question {name!r} was not answered in time")

    def _resolve(self, name: str, how: str, text: str) -> None:
        self._outcomes.append((name, how, text))
        if not self._pausing:
            self._hand_over(0)

    def _hand_over(self, turns: int) -> None:
        """The code gets to act on each outcome before the next, so that a race always has one winner."""
        if not turns and self._outcomes:
            name, how, text = self._outcomes.popleft()
            outcome = self._waits.pop(name, None)
            if outcome is not None and not outcome.done():
                outcome.set_result((how, text))
            turns = _TURNS_BETWEEN_OUTCOMES if self._waits or self._outcomes else 0
        self._pausing = turns > 0
        if turns:
            self._host.loop.call_soon(self._hand_over, turns - 1)

    def _drop(self) -> None:
        self._dropped = True
        for outcome in self._waits.values():
            outcome.cancel()
