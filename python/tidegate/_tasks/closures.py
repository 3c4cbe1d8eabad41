"""Steps whose function is a closure that the task's code supplies, instead of a function defined in advance."""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from .._native import ContextCall
from .definitions import Step, StepInfo, step
from .values import PLAIN, Codec

if TYPE_CHECKING:
    from .execution import Execution

Closure: TypeAlias = Callable[[StepInfo], Awaitable[Any]]
Kind: TypeAlias = Literal["none", "idempotent", "at_most_once", "request"]

STEP_PREFIX = "tidegate:"
FINISHED_AT = "finished_at"
"""The key under which a closure's result says when it was produced. A result that a person gave does not have it."""
CLOSURE: ContextVar[Closure] = ContextVar("tidegate.closure")


async def _call_closure(info: StepInfo, input: Any) -> Any:
    return await CLOSURE.get()(info)


_KINDS: tuple[Kind, ...] = ("none", "idempotent", "at_most_once", "request")
_STEPS: dict[Kind, Step[Any, Any]] = {
    kind: step(name=STEP_PREFIX + kind, effect="none" if kind == "request" else kind)(_call_closure) for kind in _KINDS
}


async def run_closure(execution: Execution, name: str, kind: Kind, input: object, closure: Closure) -> Any:
    """Runs `closure` as a step, or returns its recorded result. The input and the result are plain JSON."""

    def request() -> Codec:
        text = PLAIN.encode("input", input)
        execution.offer_closure(name, text, closure)
        execution.step(name, _STEPS[kind]._step_options, text, None)
        return PLAIN

    has_finished = False
    try:
        result = await ContextCall(execution, "step", name, sys._getframe(), request)
        has_finished = True
        return result
    finally:
        execution.release_closure(name, has_finished=has_finished)


def is_recorded(result: object) -> bool:
    return isinstance(result, dict) and FINISHED_AT in result


def is_same_json(left: str, right: str) -> bool:
    return bool(json.loads(left) == json.loads(right))


class Closures:
    """A worker's closures and paused functions, by run and step. They can outlive the execution that made them."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._held: dict[tuple[str, ...], Any] = {}
        self._timers: dict[tuple[str, ...], asyncio.TimerHandle] = {}
        self.get = self._held.get

    def put(self, key: tuple[str, ...], value: object) -> None:
        self._discard(key)
        self._held[key] = value

    def keep(self, key: tuple[str, ...]) -> None:
        """Undoes `expire`."""
        if timer := self._timers.pop(key, None):
            timer.cancel()

    def take(self, key: tuple[str, ...]) -> Any:
        self.keep(key)
        return self._held.pop(key, None)

    def expire(self, key: tuple[str, ...], seconds: float) -> None:
        if seconds == 0 or self._loop.is_closed():
            self._discard(key)
        elif key in self._held and key not in self._timers:
            self._timers[key] = self._loop.call_later(seconds, self._discard, key)

    def _discard(self, key: tuple[str, ...]) -> None:
        if cancel := getattr(self.take(key), "cancel", None):
            cancel()

    def close(self) -> None:
        for key in list(self._held):
            self._discard(key)
