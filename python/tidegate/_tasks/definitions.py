"""Steps and tasks: named functions whose input and output are stored as JSON."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, ParamSpec, TypeVar, overload

from .. import _native
from .._errors import InvalidInputError, invalid
from .._policy import RetryPolicy, native_policy
from .annotations import caller_locals, resolve
from .values import PLAIN, Codec, encode_any

if TYPE_CHECKING:
    from datetime import timedelta

    from .._service import Effect
    from .context import Context
    from .execution import Execution

In = TypeVar("In", contravariant=True)
Out = TypeVar("Out", covariant=True)
P = ParamSpec("P")

EXECUTION: ContextVar[Execution | None] = ContextVar("tidegate.execution", default=None)
"""The current run's `Execution` while a task's code is running, and `None` elsewhere."""


# Not frozen, since a frozen dataclass takes five times as long to create.
@dataclass(slots=True, unsafe_hash=True)
class StepInfo:
    """Information about the current attempt, passed to a step."""

    idempotency_key: str
    """Derived from `run` (the run's id) and `name` (given to `ctx.step`), so every attempt has the same one."""
    attempt: int
    """The attempt number, starting at 1 and continuing across restarts."""
    run: str
    name: str
    undone_key: str | None = None
    """In an undo: the idempotency key of the step being undone."""
    undone_result: Any = None
    """In an undo: the result of the step being undone. `None` if it is unknown whether that step took effect."""
    _job: _native.Job | None = dataclasses.field(default=None, repr=False, compare=False)

    def emit(self, value: Any) -> None:
        """Adds a value, such as a token or a percentage, to the run's progress, which `Run.events` follows.

        It does not wait for the store, and any thread may call it. The value may have up to 256 KB of JSON.
        """
        if self._job:
            self._job.emit(_native.plain_json(value) or encode_any("value", value))


@dataclass(frozen=True, slots=True)
class Happened:
    """Returned by `reconcile`: the step took effect, with this result."""

    result: Any = None


@dataclass(frozen=True, slots=True)
class NotHappened:
    """Returned by `reconcile`: the step did not take effect, and can run again."""


def _name_of(function: object, name: str | None) -> object:
    if not callable(function):
        raise invalid("function", "must be a function")
    return getattr(function, "__qualname__", None) if name is None else name


def _codecs(field: str, function: Callable[..., Any], parameters: str) -> tuple[Codec, Codec]:
    """Returns the input and result codecs. Rejects a wrong signature up front, before a run depends on it."""
    try:
        outer_signature = inspect.signature(function, follow_wrapped=False)
    except (ValueError, NameError):
        return PLAIN, PLAIN
    try:
        outer_signature.bind(None, None)
    except TypeError as error:
        hint = "; for a method, pass the bound method" if "self" in outer_signature.parameters else ""
        raise invalid(field, f"must take two arguments, {parameters}: {error}{hint}") from None
    signature, names = inspect.signature(function), caller_locals()
    positional = [parameter for parameter in signature.parameters.values() if parameter.kind < parameter.VAR_POSITIONAL]

    def input_hint() -> Any:
        if len(positional) < 2:
            return Any
        hint = resolve(positional[1].annotation, function, names)
        return hint | None if positional[1].default is None and hint is not Any else hint

    return Codec(input_hint), Codec(lambda: resolve(signature.return_annotation, function, names))


# Every defined step, by name and then by module. A worker may have to undo a run without running the task's code, so it
# cannot rely on `ctx.step` to register the undo step.
_STEPS_BY_NAME: dict[str, dict[str, Step[Any, Any]]] = {}


class Step(Generic[In, Out]):
    """A function decorated with `step`. Calling it directly runs the function, which is useful in unit tests."""

    def __init__(
        self, function: Callable[..., Any], reconcile: Callable[..., Any] | None, fields: dict[str, Any]
    ) -> None:
        if reconcile is not None and not callable(reconcile):
            raise invalid("reconcile", "must be a function")
        functools.update_wrapper(self, function, updated=())
        self.function, self.reconcile = function, reconcile
        self.name = str(name := _name_of(function, fields["name"]))
        self._step_options = _native.StepOptions(fields | {"name": name, "reconcile": reconcile is not None})
        self._is_async = inspect.iscoroutinefunction(function)
        self._input, self._result = _codecs("function", function, "`step` and one input")
        if reconcile is not None:
            _codecs("reconcile", reconcile, "`step` and the step's input")
        _STEPS_BY_NAME.setdefault(self.name, {})[self.__module__] = self

    if TYPE_CHECKING:

        def __call__(self, step: StepInfo, input: In, /) -> Any: ...
        def _call_arguments(self, input: In, *, undo: Step[In, Any] | None = None) -> Out: ...

    else:

        def __call__(self, *arguments: object) -> Any:
            if EXECUTION.get():
                raise InvalidInputError(f'to have it recorded, write `await ctx.step("name", {self.name}, input)`')
            return self.function(*arguments)

    def __repr__(self) -> str:
        return f"<step {self.name}>"


class Task(Generic[In, Out]):
    """A function decorated with `task`. Run it with `Tasks.start`, `Tasks.map` or `Context.child`."""

    def __init__(self, function: Callable[[Context, In], Awaitable[Out]], fields: dict[str, Any]) -> None:
        self.name = str(name := _name_of(function, fields["name"]))
        if not inspect.iscoroutinefunction(function):
            raise invalid("function", "must be defined with `async def`")
        self.__doc__, self.__module__ = function.__doc__, function.__module__
        self.function = function
        self._run_options = _native.RunOptions(fields | {"name": name})
        self._input, self._result = _codecs("function", function, "`ctx` and one input")
        inner = inspect.unwrap(function)
        module_variables = getattr(inner, "__globals__", {})
        self._latest_definition = functools.partial(module_variables.get, getattr(inner, "__qualname__", None))

    if TYPE_CHECKING:

        def _call_arguments(self, input: In, *, undo: Step[In, Any] | None = None) -> Out: ...
        def _start_arguments(self, input: In, *, id: str | None = None) -> Out: ...

    else:

        def __call__(self, *_: object) -> NoReturn:
            call_prefix = 'ctx.child("name", ' if EXECUTION.get() else "tasks.start("
            raise InvalidInputError(f"to run a task, write `await {call_prefix}{self.name}, input)`")

    def __repr__(self) -> str:
        return f"<task {self.name}>"


class _StepDecorator:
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
) -> _StepDecorator:
    """Decorates an async or blocking function as a step. The function takes a `StepInfo` and one input.

    `effect` determines whether the step is safe to repeat. After a crash or a timeout, a `none` or `idempotent` step
    runs again with the same idempotency key. An `at_most_once` step is in doubt (it may or may not have taken effect)
    after a crash, a timeout or any exception except `StepFailed`. `reconcile` resolves the doubt by returning
    `Happened(result)` or `NotHappened()`; without it, a person decides.

    When retries run out, a person is asked, or with `on_failure="raise"` the task's code gets `StepFailed`. `name`
    defaults to the function's name, and must not change while any run uses it. `key_ttl` is how long the called service
    remembers an idempotency key. `approve_undo` is whether undoing the step needs a person's approval.
    """
    fields = {"effect": effect, "name": name, "timeout": timeout, "key_ttl": key_ttl, "on_failure": on_failure}
    policy = None if retry is None else native_policy(retry)
    return _StepDecorator(reconcile, fields | {"retry": policy, "approve_undo": approve_undo})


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
    """Decorates an async function as a durable task. The function takes a `Context` and one input.

    After a restart or a long wait, the function is replayed from the start with the recorded step results. It must
    therefore await only its context's calls, and leave clocks, randomness and all I/O to steps. An exception that it
    raises on purpose undoes the run's steps and fails the run. A programming error parks the run: it is paused, with
    nothing undone, until the code is fixed.

    `calls` and `tokens` are a run's expected model usage, which its first model call reserves. `answer_within` is how
    long a person has to answer each of the run's inbox items.
    """
    fields = {"name": name, "calls": calls, "tokens": tokens, "answer_within": answer_within}
    return (lambda function: Task(function, fields)) if function is None else Task(function, fields)


class Program:
    """The tasks that a worker executes, and the steps that it has seen."""

    def __init__(self, definitions: Iterable[Task[Any, Any] | Step[Any, Any]]) -> None:
        self.tasks: dict[str, Task[Any, Any]] = {}
        self._steps: dict[str, Step[Any, Any]] = {}
        if not isinstance(definitions, Iterable):
            raise invalid("tasks", "must be a list")
        for definition in definitions:
            if isinstance(definition, Step):
                self.register_step("tasks", definition)
            elif not isinstance(definition, Task):
                raise invalid("tasks", "must hold functions under @tidegate.task")
            elif self.tasks.setdefault(definition.name, definition) is not definition:
                raise invalid("tasks", f"two tasks are named {definition.name!r}; give each a `name=`")

    def register_step(self, field: str, step: Step[Any, Any]) -> _native.StepOptions:
        if not isinstance(step, Step):
            raise invalid(field, "must be a function under @tidegate.step")
        known = self._steps.setdefault(step.name, step)
        if known is not step:
            # Allow a redefinition, as when a notebook cell is run again. Reject closures and steps from other
            # modules, which are different functions with the same name.
            if known.__module__ != step.__module__ or getattr(step.function, "__closure__", True):
                raise invalid(field, f"two steps are named {step.name!r}; define each once, with a `name=` of its own")
            self._steps[step.name] = step
        return step._step_options

    def find_task(self, name: str) -> Task[Any, Any]:
        """Looks up a task, preferring a newer definition in its module, as when a notebook cell is run again."""
        latest = self.tasks[name]._latest_definition()
        if isinstance(latest, Task) and latest.name == name:
            self.tasks[name] = latest
        return self.tasks[name]

    def update_task(self, task: Task[Any, Any]) -> None:
        """Replaces the registered task of the same name, so that a new run executes the definition passed in."""
        if task.name in self.tasks:
            self.tasks[task.name] = task

    def result_codec(self, function: str | None, task: str) -> Codec:
        """Returns the codec for the result of a step or child that `task` calls."""
        found = function and (self.find_step(function, task) or self.tasks.get(function))
        return found._result if found else PLAIN

    def find_step(self, name: str, task: str) -> Step[Any, Any] | None:
        if step := self._steps.get(name):
            return step
        defined = _STEPS_BY_NAME.get(name, {})
        sole_definition = next(iter(defined.values())) if len(defined) == 1 else None
        return sole_definition or defined.get(self.tasks[task].__module__)
