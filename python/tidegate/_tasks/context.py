"""`Context`, through which a task's code runs steps, sleeps and asks questions."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from .. import _native
from .._errors import invalid
from .calls import Call, CallSite
from .definitions import Out, P, Step, Task
from .values import PLAIN, Codec, encode_any

if TYPE_CHECKING:
    from datetime import timedelta

    from .execution import Execution, Request

T = TypeVar("T")


class _Callee(Protocol[P, Out]):
    """A step or a task, typed so that a type checker infers the call's remaining arguments from it."""

    def _call_arguments(self, *args: P.args, **kwargs: P.kwargs) -> Out: ...


@functools.lru_cache(maxsize=256)
def _answer_codec(answer: Any) -> Codec:
    return Codec(lambda: answer)


class Context:
    """A task's handle to its own run. Each call needs a name that is unique within the run, and must be awaited.

    Calls run concurrently under `asyncio.gather`. A call can be cancelled, but a side effect that has started runs to
    its end.
    """

    def __init__(self, execution: Execution, id: str) -> None:
        self.id = id
        self._execution = execution
        self._program, self._worker = execution.host.program, execution.host.worker

    def _call(self, method: str, name: str, prepare: Callable[[], Request]) -> Call:
        caller, execution = sys._getframe(2), self._execution
        execution.unawaited.scan_frames(caller)
        site = CallSite(f"ctx.{method}", name, caller.f_code, caller.f_lineno)
        return Call(site, lambda: execution.call(site, prepare), execution.unawaited)

    def _arguments(
        self, codec: Codec, input: object, undo: Step[Any, Any] | None
    ) -> tuple[str, _native.StepOptions | None]:
        if isinstance(input, Call):
            raise invalid("input", f"is {input.site.call}({input.site.name!r}) without `await`")
        text = codec.check("input", codec.encode("input", input))
        if undo is None:
            return text, None
        options = self._program.register_step("undo", undo)
        return undo._input.check("undo", text), options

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

        def prepare() -> Request:
            options = self._program.register_step("step", step)
            return self._worker.step, (options, *self._arguments(step._input, input, undo)), step._result

        return self._call("step", name, prepare)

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

        def prepare() -> Request:
            if not isinstance(task, Task) or task.name not in self._program.tasks:
                raise invalid("task", "must be among those given to `Tasks`")
            return self._worker.child, (task._run_options, *self._arguments(task._input, input, undo)), task._result

        return self._call("child", name, prepare)

    def sleep(self, name: str, seconds: float | timedelta) -> Coroutine[Any, Any, None]:
        """Sleeps durably, across restarts. During a long sleep, the run is unloaded from memory."""
        return self._call("sleep", name, lambda: (self._worker.sleep, (_native.seconds("seconds", seconds),), PLAIN))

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

        def prepare() -> Request:
            within, codec = None if timeout is None else _native.seconds("timeout", timeout), _answer_codec(answer)
            return self._worker.ask, (encode_any("question", question), within, codec.schema), codec

        return self._call("ask", name, prepare)
