"""Steps and tasks: named functions whose input and output are stored as JSON."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, ParamSpec, TypeVar, overload

from .. import _native
from .._errors import InvalidInputError, invalid
from .._policy import RetryPolicy, native_policy
from .annotations import local_names, resolve
from .values import PLAIN, Codec

if TYPE_CHECKING:
    from datetime import timedelta

    from .._service import Effect
    from .context import Context
    from .loop import Runner

In = TypeVar("In", contravariant=True)
Out = TypeVar("Out", covariant=True)
P = ParamSpec("P")

RUNNER: ContextVar[Runner | None] = ContextVar("tidegate.runner", default=None)
"""Set in a task's code."""


@dataclass(frozen=True, slots=True)
class StepInfo:
    """What a step is told of the attempt that it is in."""

    idempotency_key: str
    """The same for every attempt, in any process. It comes from the run's id and the step's name."""
    attempt: int
    """Counted from 1, across restarts."""
    run: str
    name: str
    undone_key: str | None = None
    """In an undo: the key of the step that it takes back."""
    undone_result: Any = None
    """In an undo: that step's result. It is `None` if it is not known whether the step took effect."""


@dataclass(frozen=True, slots=True)
class Happened:
    """From `reconcile`: the step took effect, with this result."""

    result: Any = None


@dataclass(frozen=True, slots=True)
class NotHappened:
    """From `reconcile`: the step did not take effect, and can be run again."""


def _name_of(function: object, name: str | None) -> object:
    if not callable(function):
        raise invalid("function", "must be a function")
    return getattr(function, "__qualname__", None) if name is None else name


def _codecs(field: str, function: Callable[..., Any], parameters: str) -> tuple[Codec, Codec]:
    """For its input and its result. A wrong signature is refused now, before a run depends on it."""
    try:
        called = inspect.signature(function, follow_wrapped=False)
    except (ValueError, NameError):
        return PLAIN, PLAIN
    try:
        called.bind(None, None)
    except TypeError as error:
        hint = "; for a method, pass the bound method" if "self" in called.parameters else ""
        raise invalid(field, f"must take two arguments, {parameters}: {error}{hint}") from None
    signature, names = inspect.signature(function), local_names()
    declared = [parameter for parameter in signature.parameters.values() if parameter.kind < parameter.VAR_POSITIONAL]

    def input_hint() -> Any:
        hint = resolve(declared[1].annotation, function, names) if len(declared) > 1 else Any
        return hint | None if len(declared) > 1 and declared[1].default is None and hint is not Any else hint

    return Codec(input_hint), Codec(lambda: resolve(signature.return_annotation, function, names))


# The latest step of each name in each module. An undo may be due when its task's code is not running.
_DEFINED: dict[str, dict[str, Step[Any, Any]]] = {}


class Step(Generic[In, Out]):
    """What `step` makes of a function. Calling it calls the function, which suits a unit test."""

    def __init__(
        self, function: Callable[..., Any], reconcile: Callable[..., Any] | None, fields: dict[str, Any]
    ) -> None:
        if reconcile is not None and not callable(reconcile):
            raise invalid("reconcile", "must be a function")
        functools.update_wrapper(self, function, updated=())
        self.function, self.reconcile = function, reconcile
        self.name = str(name := _name_of(function, fields["name"]))
        self._rules = _native.StepOptions(fields | {"name": name, "reconcile": reconcile is not None})
        self._input, self._result = _codecs("function", function, "`step` and one input")
        if reconcile is not None:
            _codecs("reconcile", reconcile, "`step` and the step's input")
        _DEFINED.setdefault(self.name, {})[self.__module__] = self

    if TYPE_CHECKING:

        def __call__(self, step: StepInfo, input: In, /) -> Any: ...
        def _call_arguments(self, input: In, *, undo: Step[In, Any] | None = None) -> Out: ...

    else:

        def __call__(self, *arguments: object) -> Any:
            if RUNNER.get():
                raise InvalidInputError(f'to have it recorded, write `await ctx.step("name", {self.name}, input)`')
            return self.function(*arguments)

    def __repr__(self) -> str:
        return f"<step {self.name}>"


class Task(Generic[In, Out]):
    """What `task` makes of a function."""

    def __init__(self, function: Callable[[Context, In], Awaitable[Out]], fields: dict[str, Any]) -> None:
        self.name = str(name := _name_of(function, fields["name"]))
        if not inspect.iscoroutinefunction(function):
            raise invalid("function", "must be defined with `async def`")
        self.__doc__, self.__module__ = function.__doc__, function.__module__
        self.function = function
        self._origin = _native.RunOptions(fields | {"name": name})
        self._input, self._result = _codecs("function", function, "`ctx` and one input")

    if TYPE_CHECKING:

        def _call_arguments(self, input: In, *, undo: Step[In, Any] | None = None) -> Out: ...
        def _start_arguments(self, input: In, *, id: str | None = None) -> Out: ...

    else:

        def __call__(self, *_: object) -> NoReturn:
            way = 'ctx.child("name", ' if RUNNER.get() else "tasks.start("
            raise InvalidInputError(f"to run a task, write `await {way}{self.name}, input)`")

    def __repr__(self) -> str:
        return f"<task {self.name}>"


class _StepMaker:
    def __init__(self, reconcile: Callable[..., Any] | None, fields: dict[str, Any]) -> None:
        self._reconcile, self._fields = reconcile, fields

    @overload
    def __call__(self, function: Callable[[StepInfo, In], Awaitable[Out]], /) -> Step[In, Out]: ...
    @overload
    def __call__(self, function: Callable[[StepInfo, In], Out], /) -> Step[In, Out]: ...
    def __call__(self, function: Callable[..., Any], /) -> Step[Any, Any]:
        return Step(function, self._reconcile, self._fields)


def step(
    *,
    effect: Effect,
    name: str | None = None,
    retry: RetryPolicy | None = None,
    timeout: float | timedelta | None = None,
    key_ttl: float | timedelta | None = None,
    reconcile: Callable[[StepInfo, Any], Any] | None = None,
    on_failure: Literal["ask", "raise"] = "ask",
    approve_undo: bool | None = None,
) -> _StepMaker:
    """Makes a step of a function, async or blocking, that takes a `StepInfo` and one input.

    `effect` says what running it twice would do. After a crash or a timeout, a `none` or `idempotent` step runs again
    with the same key. An `at_most_once` step is then in doubt, as it is after any exception but `StepFailed`:
    `reconcile` returns `Happened(result)` or `NotHappened()`, or else a person decides.

    When its retries are spent a person is asked, or with `on_failure="raise"` its task gets `StepFailed`. `name` is the
    function's own unless given, and has to stay the same for as long as runs use it.
    """
    fields = {"effect": effect, "name": name, "timeout": timeout, "key_ttl": key_ttl, "on_failure": on_failure}
    policy = None if retry is None else native_policy(retry)
    return _StepMaker(reconcile, fields | {"retry": policy, "approve_undo": approve_undo})


@overload
def task(function: Callable[[Context, In], Awaitable[Out]], /) -> Task[In, Out]: ...
@overload
def task(
    *,
    name: str | None = None,
    calls: int | None = None,
    tokens: int | None = None,
    answer_within: float | timedelta | None = None,
) -> Callable[[Callable[[Context, In], Awaitable[Out]]], Task[In, Out]]: ...
def task(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    calls: int | None = None,
    tokens: int | None = None,
    answer_within: float | timedelta | None = None,
) -> Any:
    """Makes a durable task of an async function that takes a `Context` and one input.

    It is run again from its beginning after a restart or a long wait, and gets the recorded results. So it awaits
    nothing but its context, and leaves clocks, randomness and all I/O to steps. An exception that it raises fails the
    run, after its steps have been undone. A programming error parks the run until the code is fixed.

    `calls` and `tokens` are reserved by its first model call. `answer_within` is the deadline of its inbox items.
    """
    fields = {"name": name, "calls": calls, "tokens": tokens, "answer_within": answer_within}
    return (lambda function: Task(function, fields)) if function is None else Task(function, fields)


class Program:
    """The tasks that a worker takes up, and the steps that it has come across."""

    def __init__(self, definitions: Iterable[Task[Any, Any] | Step[Any, Any]]) -> None:
        self.tasks: dict[str, Task[Any, Any]] = {}
        self._steps: dict[str, Step[Any, Any]] = {}
        if not isinstance(definitions, Iterable):
            raise invalid("tasks", "must be a list")
        for definition in definitions:
            if isinstance(definition, Step):
                self.rules_of("tasks", definition)
            elif not isinstance(definition, Task):
                raise invalid("tasks", "must hold functions under @tidegate.task")
            elif self.tasks.setdefault(definition.name, definition) is not definition:
                raise invalid("tasks", f"two tasks are named {definition.name!r}; give each a `name=`")

    def rules_of(self, field: str, step: Step[Any, Any]) -> _native.StepOptions:
        if not isinstance(step, Step):
            raise invalid(field, "must be a function under @tidegate.step")
        known = self._steps.setdefault(step.name, step)
        if known is not step:
            # A notebook's cell may be run again, but two closures would be mixed up.
            if known.__module__ != step.__module__ or getattr(step.function, "__closure__", True):
                raise invalid(field, f"two steps are named {step.name!r}; define each once, with a `name=` of its own")
            self._steps[step.name] = step
        return step._rules

    def task_named(self, name: str) -> Task[Any, Any]:
        """One that its module has defined anew, as when a notebook's cell is run again, replaces the old one."""
        function = inspect.unwrap(self.tasks[name].function)
        latest = getattr(function, "__globals__", {}).get(getattr(function, "__qualname__", None))
        if isinstance(latest, Task) and latest.name == name:
            self.tasks[name] = latest
        return self.tasks[name]

    def adopt(self, task: Task[Any, Any]) -> None:
        """For a task that is being started. Its run must not get other code of the same name."""
        if task.name in self.tasks:
            self.tasks[task.name] = task

    def result_codec(self, function: str | None, task: str) -> Codec:
        """For the result of a step or a child of `task`."""
        found = function and (self.step_named(function, task) or self.tasks.get(function))
        return found._result if found else PLAIN

    def step_named(self, name: str, task: str) -> Step[Any, Any] | None:
        defined = _DEFINED.get(name, {})
        only = next(iter(defined.values())) if len(defined) == 1 else None
        return self._steps.get(name) or only or defined.get(self.tasks[task].__module__)
