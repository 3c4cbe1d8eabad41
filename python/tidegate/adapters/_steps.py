"""The calls from which an adapter is built: `step`, `model_step`, `ask`, `emit` and `group`."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import json
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, overload

from .._errors import InvalidInputError, StepFailed, TidegateError
from .._scope import reset_var
from .._service import Effect
from .._tasks.attempts import _on_thread
from .._tasks.closures import Kind
from .._tasks.definitions import EXECUTION
from .._tasks.frameworks import IS_ADAPTED
from .._tasks.mistakes import format_traceback, is_programming_error
from . import _changes, _failures
from ._calls import ATTEMPT, CALLER, Call, Frame, Outcome, Recorder, digest
from ._objects import decode, encode, for_people

T = TypeVar("T")

_MAX_EMITTED_CHARS = 16_000
_FAILURE = "_tidegate_failure"


@dataclass(frozen=True)
class Settings:
    effects: Mapping[str, Effect] = field(default_factory=dict)
    on_failure: Literal["ask", "raise"] = "raise"
    unmatched: set[str] = field(default_factory=set)
    """The keys of `effects` that have named nothing so far."""


SETTINGS: ContextVar[Settings] = ContextVar("tidegate.adapter_settings", default=Settings())  # noqa: B039
_GROUP: ContextVar[str] = ContextVar("tidegate.group", default="")


def current_recorder() -> Frame | Recorder | None:
    return Recorder.current() or CALLER.get()


def is_recording() -> bool:
    """Whether the running code was called through an adapter, and its calls become steps."""
    return IS_ADAPTED.get() and bool(EXECUTION.get() or CALLER.get())


def is_distributed() -> bool:
    execution = EXECUTION.get()
    return execution is not None and execution.host.is_distributed


def unique_name(name: str) -> str:
    recorder = current_recorder()
    return recorder.unique(_GROUP.get() + name) if recorder else name


def stable_uuid(purpose: str) -> uuid.UUID:
    """Returns a new id. In a task's code, it is the same on replay."""
    if (execution := EXECUTION.get()) is None:
        return uuid.uuid4()
    return uuid.uuid5(uuid.NAMESPACE_URL, f"{execution.run_id}/{unique_name(purpose)}")


@contextlib.contextmanager
def group(name: str) -> Iterator[None]:
    """Puts `name/` before the names of the steps in the block. Give each concurrent branch a group of its own."""
    tokens = _GROUP.set(unique_name(name) + "/"), IS_ADAPTED.set(True)
    try:
        yield
    finally:
        reset_var(_GROUP, tokens[0])
        reset_var(IS_ADAPTED, tokens[1])


def effect_of(name: str, default: Effect = "at_most_once") -> Effect:
    """The effect that `effects=` declares for the tool `name`."""
    note_names([name])
    return SETTINGS.get().effects.get(name, default)


def note_names(names: Iterable[str]) -> None:
    """Says that `effects=` may use these names, whether or not the run calls them."""
    if unmatched := SETTINGS.get().unmatched:
        unmatched.difference_update(names)


def emit(value: object) -> None:
    """Adds `value` to the run's progress, as `StepInfo.emit` does. Outside a step, it does nothing."""
    if attempt := ATTEMPT.get():
        attempt.emit(value)


def emit_text(text: str | None) -> None:
    """Emits a model's text, if there is any, in pieces that are within the limit on an event's size."""
    for start in range(0, len(text or ""), _MAX_EMITTED_CHARS):
        emit(str(text)[start : start + _MAX_EMITTED_CHARS])


async def _call(function: Callable[[], Any]) -> Any:
    return await (function() if inspect.iscoroutinefunction(function) else _on_thread(function))


def _is_bug(error: Exception) -> bool:
    return type(error).__module__ == "builtins" and is_programming_error(error)


def _exception(name: str, outcome: Outcome, original: Exception | None) -> Exception:
    """Returns the exception that the step's function raised, or else builds it from the record."""
    if original:
        # A traceback decides whether an error parks the run, and a replay has none, so it is kept only as text.
        traceback, error = format_traceback(original), original.with_traceback(None)
    elif "error" in outcome:
        traceback, error = outcome.get("traceback", ""), decode(outcome["error"])
    else:
        traceback, error = "", _failures.from_message(outcome["failed"]) or StepFailed(outcome["failed"], step=name)
    if "failed" in outcome:
        vars(error)[_FAILURE] = outcome["failed"]
    if traceback and error.__cause__ is None:
        error.__cause__ = TidegateError(f"recorded by the step {name!r}:\n{traceback}")
    return error


async def _outcome(
    function: Callable[[], Any], kind: Kind, watcher: _changes.Watcher, raised: list[Exception]
) -> Outcome:
    _GROUP.set("")
    try:
        value = await _call(function)
    except Exception as error:
        if kind == "request" and SETTINGS.get().on_failure == "ask":
            raise
        raised.append(error)
        # Retrying a run repeats its failed steps. That helps after a failed request, even one that a function let
        # through, and after a bug in a function that is safe to repeat. But a failed step cannot record changes.
        changes = watcher.changes()
        if not changes and (kind == "request" or _FAILURE in vars(error) or (kind == "none" and _is_bug(error))):
            raise StepFailed(vars(error).get(_FAILURE) or _failures.to_message(error)) from error
        return {"error": encode(error), "traceback": format_traceback(error)} | changes
    try:
        return {"value": encode(value)} | watcher.changes()
    except (InvalidInputError, RecursionError) as error:
        raise InvalidInputError(f"it has run, but its result is lost: {error}") from None


def _new_call(recorder: Frame | Recorder, name: str, kind: Any, input: object, identity: object) -> Call:
    call = Call(_GROUP.get() + name, kind, for_people(input))
    caller = recorder.key if isinstance(recorder, Frame) else ""
    call.key = recorder.unique(digest([caller, call.name, call.input, identity]))
    return call


async def record(
    name: str,
    function: Callable[[], Any],
    kind: Kind,
    input: object = None,
    shared: tuple[object, ...] = (),
    *,
    identity: object = None,
    key: str | None = None,
) -> Any:
    """`identity` tells a function's calls apart, beyond their input. Calls with one `key` share their inner calls."""
    recorder = current_recorder()
    if recorder is None:
        return await _call(function)

    raised: list[Exception] = []

    async def body() -> Outcome:
        raised.clear()
        with contextlib.closing(_changes.Watcher(recorder, shared)) as watcher:
            return await _outcome(function, kind, watcher, raised)

    call = _new_call(recorder, name, kind, input, identity)
    call.body, call.key = body, key or call.key
    outcome = await recorder.perform(call)
    if "changes" in outcome:
        _changes.apply(outcome["changes"], shared, call.name, is_distributed=is_distributed())
    if "failed" in outcome or "error" in outcome:
        raise _exception(call.name, outcome, raised.pop() if raised else None)
    return outcome["answer"] if "answer" in outcome else decode(outcome["value"])


def new_key(name: str, input: object) -> str | None:
    """Returns a `key` for `record`."""
    recorder = current_recorder()
    return _new_call(recorder, name, "none", input, "key").key if recorder else None


@overload
async def step(
    name: str,
    function: Callable[[], Awaitable[T]],
    *,
    effect: Effect | None = None,
    input: object = None,
    shared: tuple[object, ...] = (),
) -> T: ...
@overload
async def step(
    name: str,
    function: Callable[[], T],
    *,
    effect: Effect | None = None,
    input: object = None,
    shared: tuple[object, ...] = (),
) -> T: ...
async def step(
    name: str,
    function: Callable[[], Any],
    *,
    effect: Effect | None = None,
    input: object = None,
    shared: tuple[object, ...] = (),
) -> Any:
    """Runs an async or blocking function as a step. On replay, returns or raises what it did the first time.

    A repeated `name` is numbered. `effect` defaults to the adapter's `effects[name]`, and then to `at_most_once`.
    `input` describes the call in the inbox, and must be the same on replay. What the function changes in the objects
    in `shared` is recorded too. Outside a run, this only calls the function.
    """
    return await record(name, function, effect or effect_of(name), input, shared)


async def model_step(name: str, function: Callable[[], Awaitable[T]], *, prompt: object = None) -> T:
    """Like `step`, for a model call. If the call fails, retrying the run makes it again.

    `prompt` is not stored. If the call is made inside another step that runs again, the recorded answer is used only
    for an equal `prompt`, so leave out timestamps and random ids.
    """
    identity = for_people(prompt) if CALLER.get() else None
    result: T = await record(name, function, "request", identity=identity)
    return result


async def ask(name: str, question: object, *, answer: type[bool] | type[object] = bool) -> Any:
    """Puts `question` in the inbox, and returns a person's `True` or `False`, or any JSON with `answer=object`."""
    recorder = current_recorder()
    if recorder is None:
        raise InvalidInputError(
            "a person can be asked only from a run, and on Temporal not from inside a tool or a node; add the inner"
            " agent as a subgraph or with `as_tool` instead"
        )
    kind = "approval" if answer is bool else "question"
    return (await recorder.perform(_new_call(recorder, name, kind, question, None)))["answer"]


async def ask_approval(tool: str, call_id: str, arguments: object) -> bool:
    return bool(await ask(f"approve.{tool}.{call_id}", {"tool": tool, "arguments": arguments}))


def parse_arguments(text: str | None) -> object:
    try:
        return json.loads(text or "{}")
    except ValueError:
        return text


def would_block_frame() -> bool:
    """Whether a blocking call is being made from an async step, whose loop could not run another step meanwhile."""
    frame = CALLER.get()
    return frame is not None and asyncio._get_running_loop() is frame.loop


def blocking(call: Callable[[], Awaitable[T]]) -> T:
    """Makes a call from a blocking function that a step is running on a thread."""

    async def run() -> T:
        return await call()

    frame = CALLER.get()
    if frame is None or would_block_frame():
        raise InvalidInputError(
            "a blocking call to a model or a tool cannot be recorded from async code; await its async form"
        )
    return asyncio.run_coroutine_threadsafe(run(), frame.loop).result()
