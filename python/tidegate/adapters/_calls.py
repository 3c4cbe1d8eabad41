"""Turns calls into steps, including the calls that a step's own function makes.

Only a task's code can start a step. So when a function makes a call, the function is paused and its step ends, with
the call as the result. The task's code makes the call, and then continues the function in a further step, or "part".
"""

from __future__ import annotations

import asyncio
import contextvars
import hashlib
import itertools
import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from .._errors import StepFailed, TidegateError
from .._scope import SCOPE
from .._service import _IDEMPOTENCY_KEY
from .._tasks.closures import CLOSURE, FINISHED_AT, Kind, is_recorded, run_closure
from .._tasks.context import Context
from .._tasks.definitions import EXECUTION, StepInfo
from .._tasks.execution import Execution
from .._tasks.unawaited import ON_UNAWAITED

Outcome: TypeAlias = dict[str, Any]
"""What a call came to, as JSON. It has one of the keys `value`, `error`, `answer`, `failed` and `lost`."""

_MAX_NAME_BYTES = 180
# How long a paused function is kept once its run has left memory, as it does while it waits for a person.
_PAUSED_SECS = 3600
# How long a function gets to make further calls, so that calls from concurrent tasks or threads overlap.
_GATHER_SECS = 0.002

ATTEMPT: ContextVar[StepInfo | None] = ContextVar("tidegate.attempt", default=None)
CALLER: ContextVar[Frame | None] = ContextVar("tidegate.caller", default=None)
"""The running function whose calls are steps of their own."""
_ATTEMPT_VARIABLES = (EXECUTION, SCOPE, ON_UNAWAITED, CLOSURE, ATTEMPT, CALLER, _IDEMPOTENCY_KEY)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


@dataclass
class Call:
    name: str
    kind: Kind | Literal["approval", "question"]
    input: Any
    key: str = ""
    """Identifies the call within its run, even if the function that makes it runs again."""
    body: Callable[[], Awaitable[Outcome]] | None = None
    """Missing from a call whose caller is no longer in memory."""
    context: contextvars.Context = field(default_factory=contextvars.copy_context)

    async def run(self, step: StepInfo, frame: Frame | None) -> Outcome:
        if self.body is None:
            return {"lost": True}
        for variable, value in self.context.items():
            if variable not in _ATTEMPT_VARIABLES:
                variable.set(value)
        ATTEMPT.set(step)
        CALLER.set(frame)
        _IDEMPOTENCY_KEY.set(f"tidegate-{digest([step.run, self.key])}")
        return await self.body()


class Names:
    """Numbers the repeats of a name."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def unique(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"


class Frame(Names):
    """A running function, and the calls that it is waiting for."""

    def __init__(self, call: Call, step: StepInfo, finished: dict[str, Outcome]) -> None:
        super().__init__()
        self.loop, self.key = asyncio.get_running_loop(), call.key
        self.calls: dict[str, tuple[Call, asyncio.Future[Outcome]]] = {}
        self._finished, self._has_news = finished, asyncio.Event()
        # The calls with side effects that this function made before it was run again.
        self._to_repeat = {key for key, it in finished.items() if it.get("effect_of") == self.key}
        self.task = asyncio.create_task(call.run(step, self))
        self.task.add_done_callback(lambda _: self._has_news.set())

    async def perform(self, call: Call) -> Outcome:
        if asyncio.get_running_loop() is not self.loop:  # A blocking function has started a loop of its own.
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.perform(call), self.loop))
        if self.task.done():
            raise TidegateError("the step that started this code has ended, so its calls cannot be recorded")
        if call.key in self._finished:
            self._to_repeat.discard(call.key)
            return self._finished[call.key]
        self.calls[call.key] = call, self.loop.create_future()
        self._has_news.set()
        try:
            return await self.calls[call.key][1]
        finally:
            del self.calls[call.key]

    def _waiting(self) -> list[Call]:
        return [call for call, outcome in self.calls.values() if not outcome.done()]

    async def advance(self, outcomes: dict[str, Outcome]) -> Outcome:
        """Gives the function its calls' outcomes, and waits until it ends or makes more calls."""
        for key, outcome in outcomes.items():
            if key in self.calls and not self.calls[key][1].done():
                self.calls[key][1].set_result(outcome)
        try:
            while not self.task.done() and not self._waiting():
                self._has_news.clear()
                await self._has_news.wait()
                if not self.task.done():
                    await asyncio.sleep(_GATHER_SECS)
        except asyncio.CancelledError:
            self.cancel()
            return await self.task
        if self.task.done():
            self.cancel()
            return self.task.result()
        if self._to_repeat and any(call.kind in ("idempotent", "at_most_once") for call in self._waiting()):
            self.cancel()
            raise TidegateError("when it was run again it made other calls than before, which could repeat an effect")
        return {"calls": [[call.name, call.kind, call.input, call.key] for call in self._waiting()]}

    def cancel(self) -> None:
        self.task.cancel()
        for _, outcome in self.calls.values():
            outcome.cancel()


class Recorder(Names):
    """Makes the steps of one execution."""

    def __init__(self, execution: Execution) -> None:
        super().__init__()
        self.execution, self._host = execution, execution.host
        self.outcome_count = 0
        self.time: float | None = None
        """When the latest step ended: a clock that reads the same on replay."""
        self.on_cancel: list[Callable[[], Awaitable[None]]] = []
        """What to do if a script's caller cancels the run, since its code is then dropped and cannot clean up."""
        self._step_names = Names()
        self._finished: dict[str, Outcome] = {}
        """The outcomes of the calls that functions have made, for when a function runs again."""

    @staticmethod
    def current() -> Recorder | None:
        if (execution := EXECUTION.get()) is None:
            return None
        if Recorder not in execution.adapter_state:
            execution.adapter_state[Recorder] = Recorder(execution)
        return execution.adapter_state[Recorder]  # type: ignore[no-any-return]

    def _step_name(self, name: str) -> str:
        if len(name.encode()) > _MAX_NAME_BYTES:
            name = f"{digest(name)}~{name.encode()[-_MAX_NAME_BYTES + 40 :].decode(errors='ignore')}"
        return self._step_names.unique(name)

    async def perform(self, call: Call) -> Outcome:
        name = self._step_name(call.name)
        if call.kind == "approval" or call.kind == "question":
            answer = bool if call.kind == "approval" else object
            context = Context(self.execution, self.execution.run_id)
            outcome = {"answer": await context.ask(name, call.input, answer=answer)}
            self.outcome_count += 1
            return outcome
        if call.kind == "request" or self._host.is_distributed:
            # A function cannot be paused if its next part may go to another worker.
            return await self._step(name, call.kind, call.input, lambda step: call.run(step, None))
        return await self._perform_in_parts(name, call.kind, call)

    async def _step(self, name: str, kind: Kind, input: Any, run: Callable[[StepInfo], Awaitable[Outcome]]) -> Outcome:
        async def closure(step: StepInfo) -> Outcome:
            return await run(step) | {FINISHED_AT: time.time()}

        try:
            result = await run_closure(self.execution, name, kind, input, closure)
        except StepFailed as failure:
            result = {"failed": str(failure), FINISHED_AT: None}
        self.outcome_count += 1
        if not is_recorded(result):
            return {"answer": result}
        self.time = result[FINISHED_AT] or self.time
        return dict(result)

    async def _perform_in_parts(self, name: str, kind: Kind, call: Call) -> Outcome:
        frames, run = self._host.closures, self.execution.run_id
        part, paused_as = name, None
        outcomes: dict[str, Outcome] = {}

        async def advance(step: StepInfo) -> Outcome:
            frame = paused_as and frames.take(paused_as)
            if not frame and paused_as and kind == "at_most_once" and step.attempt == 1:
                raise TidegateError(
                    "it was cut off while it waited for a call. `retry` runs it from its start, and does not repeat"
                    ' the calls that have finished. If that is always safe, give it the effect "none"'
                )
            frame = frame or Frame(call, step, self._finished)
            outcome: Outcome = await frame.advance(outcomes)
            if "calls" in outcome:
                frames.put(key := (run, step.name, "paused"), frame)
                frames.expire(key, _PAUSED_SECS)
            return outcome

        try:
            for number in itertools.count(2):
                outcome = await self._step(part, kind, call.input, advance)
                if "calls" not in outcome:
                    break
                paused_as = run, part, "paused"
                inner = [self._inner_call(part, paused_as, *stored) for stored in outcome["calls"]]
                results = await asyncio.gather(*map(self.perform, inner))
                outcomes = {it.key: result for it, result in zip(inner, results, strict=True) if "lost" not in result}
                for it in inner:
                    if it.key in outcomes and "failed" not in outcomes[it.key]:
                        has_effect = it.kind in ("idempotent", "at_most_once")
                        self._finished[it.key] = outcomes[it.key] | ({"effect_of": call.key} if has_effect else {})
                part = self._step_name(f"{name}:{number}")
            return outcome
        finally:
            if paused_as:
                frames.expire(paused_as, _PAUSED_SECS if self.execution.is_dropped else 0)

    def _inner_call(self, part: str, paused_as: tuple[str, ...], name: str, kind: Any, input: Any, key: str) -> Call:
        call = Call(f"{part}/{name}", kind, input, key)
        frame = self._host.closures.get(paused_as)
        if frame and key in frame.calls:
            self._host.closures.keep(paused_as)
            original = frame.calls[key][0]
            call.body, call.context = original.body, original.context
        return call
