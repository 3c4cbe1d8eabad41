"""`Context`, through which a task's code runs steps, sleeps, asks questions and waits for events."""

from __future__ import annotations

import functools
import sys
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from .. import _native
from .._errors import invalid
from .._native import ContextCall
from .definitions import Out, P, Step, Task
from .values import PLAIN, Codec, encode_any

if TYPE_CHECKING:
    from datetime import timedelta

    from .execution import Execution

T = TypeVar("T")


class _Callee(Protocol[P, Out]):
    """A step or a task, typed so that a type checker infers the call's remaining arguments from it."""

    def _call_arguments(self, *args: P.args, **kwargs: P.kwargs) -> Out: ...


@functools.lru_cache(maxsize=256)
def _answer_codec(answer: Any) -> Codec:
    return Codec(lambda: answer)


class _CheckedCodec(Codec):
    """Checks even plain JSON against its type. Unlike an answer, an event has not been checked before it is stored."""

    _start_chars = None


@functools.lru_cache(maxsize=256)
def _event_codec(value: Any) -> Codec:
    return PLAIN if value in (Any, object) else _CheckedCodec(lambda: value)


class Context:
    """A task's handle to its own run. Each call to its methods must be awaited, and have a name unique within the run.

    Use `asyncio.gather` to overlap calls. A call can be cancelled, but a side effect that has started runs to
    its end.
    """

    def __init__(self, execution: Execution, id: str) -> None:
        self.id = id
        self._execution = execution
        self._program = execution.host.program
        self._event_waits: dict[str, int] = {}

    def _undo_options(self, undo: Step[Any, Any], input: str) -> _native.StepOptions:
        options = self._program.register_step("undo", undo)
        undo._input.check("undo", input)
        return options

    @overload
    def step(
        self, name: str, step: Step[None, Out], *, undo: Step[None, Any] | None = None
    ) -> Coroutine[Any, Any, Out]: ...
    @overload
    def step(self, name: str, step: _Callee[P, Out], *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, Out]: ...
    def step(self, name: str, step: Any, input: Any = None, *, undo: Any = None) -> Any:  # type: ignore[misc]
        """Runs `step` with `input`, or returns its recorded result on replay. May raise `StepFailed`.

        `undo` is the step that reverses this one if the run fails or is cancelled. It gets the same `input`.
        """

        def request() -> Any:
            options, text = self._program.register_step("step", step), step._input.encode_input(input)
            self._execution.step(name, options, text, None if undo is None else self._undo_options(undo, text))
            return step._result

        return ContextCall(self._execution, "ctx.step", name, sys._getframe(1), request)

    @overload
    def child(
        self, name: str, task: Task[None, Out], *, undo: Step[None, Any] | None = None
    ) -> Coroutine[Any, Any, Out]: ...
    @overload
    def child(
        self, name: str, task: _Callee[P, Out], *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, Out]: ...
    def child(self, name: str, task: Any, input: Any = None, *, undo: Any = None) -> Any:  # type: ignore[misc]
        """Runs `task` as a child run with the id `<this run's id>/<name>`. May raise `StepFailed`.

        The child is cancelled if this run ends first.
        """

        def request() -> Codec:
            if not isinstance(task, Task) or task.name not in self._program.tasks:
                raise invalid("task", "must be among those given to `Tasks`")
            options, text = task._run_options, task._input.encode_input(input)
            self._execution.child(name, options, text, None if undo is None else self._undo_options(undo, text))
            return task._result

        return ContextCall(self._execution, "ctx.child", name, sys._getframe(1), request)

    def sleep(self, name: str, seconds: float | timedelta) -> Coroutine[Any, Any, None]:
        """Sleeps durably, across restarts. During a long sleep, the run is unloaded from memory."""

        def request() -> Codec:
            self._execution.sleep(name, _native.seconds("seconds", seconds))
            return PLAIN

        return ContextCall(self._execution, "ctx.sleep", name, sys._getframe(1), request)

    @overload
    def ask(
        self, name: str, question: Any = None, *, timeout: float | timedelta | None = None
    ) -> Coroutine[Any, Any, bool]: ...
    @overload
    def ask(
        self, name: str, question: Any = None, *, answer: type[T], timeout: float | timedelta | None = None
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def ask(
        self, name: str, question: Any = None, *, answer: object, timeout: float | timedelta | None = None
    ) -> Coroutine[Any, Any, Any]: ...
    def ask(
        self, name: str, question: Any = None, *, answer: object = bool, timeout: float | timedelta | None = None
    ) -> Any:
        """Puts `question` in the inbox, and returns a person's answer. Raises `Unanswered` after `timeout`.

        The answer is a `bool`, unless `answer` gives another type. The inbox rejects an answer of the wrong type.
        """

        def request() -> Codec:
            within, codec = None if timeout is None else _native.seconds("timeout", timeout), _answer_codec(answer)
            self._execution.ask(name, encode_any("question", question), within, codec.schema)
            return codec

        return ContextCall(self._execution, "ctx.ask", name, sys._getframe(1), request)

    @overload
    def event(
        self, name: str, *, value: type[T], timeout: float | timedelta | None = None
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def event(
        self, name: str, *, value: object = Any, timeout: float | timedelta | None = None
    ) -> Coroutine[Any, Any, Any]: ...
    def event(self, name: str, *, value: object = Any, timeout: float | timedelta | None = None) -> Any:
        """Waits for the next event called `name`, and returns its value. Raises `Unanswered` after `timeout`.

        A program sends the event with `Run.send`, before or during the wait. `value` is the type to decode it to.
        Unlike other calls, it can use the same name again: the waits are recorded as `name#1`, `name#2` and so on.
        """
        count = self._event_waits[name] = self._event_waits.get(name, 0) + 1

        def request() -> Codec:
            if not isinstance(name, str):
                raise invalid("name", "must be a string")
            self._execution.event(
                f"{name}#{count}", name, None if timeout is None else _native.seconds("timeout", timeout)
            )
            return _event_codec(value)

        return ContextCall(self._execution, "ctx.event", f"{name}#{count}", sys._getframe(1), request)
