"""The awaitable that `Context` methods return, and detection of calls that are never awaited."""

from __future__ import annotations

import ast
import functools
import gc
import inspect
import linecache
import sys
import traceback
import warnings
import weakref
import zlib
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, CoroutineType, FrameType
from typing import Any, NamedTuple, NoReturn

from .mistakes import is_user_code

ON_UNAWAITED: ContextVar[Callable[[CallSite], None] | None] = ContextVar("tidegate.on_unawaited", default=None)
"""Called when a task or a step drops a coroutine without awaiting it."""


class CallSite(NamedTuple):
    """The source location of a call."""

    call: str
    name: object
    code: CodeType
    line: int

    def describe(self, problem: str) -> tuple[str, str]:
        """Returns an error message and a traceback that point at this call."""
        file = self.code.co_filename
        message = (
            f"{self.call}({'' if self.name is None else repr(self.name)}){problem} ({Path(file).name}:{self.line})"
        )
        frames = traceback.format_list([(file, self.line, self.code.co_name, None)])
        return message, "".join(["Traceback (most recent call last):\n", *frames, message])


class Call(Coroutine[Any, Any, Any]):
    """A coroutine that parks the run if the code uses it as a value without `await`."""

    __slots__ = ("__weakref__", "_coroutine", "_make", "_unawaited", "site")

    def __init__(self, site: CallSite, make: Callable[[], Coroutine[Any, Any, Any]], unawaited: UnawaitedCalls) -> None:
        self.site, self._make, self._unawaited = site, make, unawaited
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        unawaited.add(self)

    def _start(self) -> Coroutine[Any, Any, Any]:
        if self._coroutine is None:
            self._unawaited.remove(self)
            self._coroutine = self._make()
        return self._coroutine

    def __await__(self) -> Generator[Any, None, Any]:
        return self._start().__await__()

    def send(self, value: Any, /) -> Any:
        return self._start().send(value)

    def throw(self, *error: Any) -> Any:
        return self._start().throw(*error)

    def close(self) -> None:
        self._start().close()

    def __hash__(self) -> int:
        """A stable hash: `asyncio.as_completed` starts calls in set order, which must be the same on replay."""
        return zlib.crc32(str(self.site.name).encode(errors="replace"))

    def _park_on_misuse(self, *_: object) -> NoReturn:
        self._unawaited.park(self.site, " is used without `await`")

    __bool__ = __str__ = __format__ = __getitem__ = __iter__ = __len__ = _park_on_misuse


_is_collecting = False


def _track_gc_phase(phase: str, _: object) -> None:
    global _is_collecting
    _is_collecting = phase == "start"


@functools.cache
def install_unawaited_hook() -> None:
    """Hooks the function behind Python's "never awaited" warning, since a filter could hide the warning itself."""
    warn = vars(warnings)["_warn_unawaited_coroutine"]

    def report_and_warn(coroutine: CoroutineType[Any, Any, Any]) -> None:
        # The garbage collector frees other code's coroutines too.
        if (on_unawaited := ON_UNAWAITED.get()) and not _is_collecting:
            frame = sys._getframe(1)
            if is_user_code(frame.f_code.co_filename):
                on_unawaited(CallSite(coroutine.__qualname__, None, frame.f_code, frame.f_lineno))
        warn(coroutine)

    vars(warnings)["_warn_unawaited_coroutine"] = report_and_warn
    gc.callbacks.append(_track_gc_phase)


@functools.lru_cache(maxsize=64)
def _functions_in(source: str) -> list[ast.AsyncFunctionDef]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.AsyncFunctionDef)]
    except (SyntaxError, ValueError):
        return []


@functools.lru_cache(maxsize=1024)
def _never_awaited_variables(file: str, code: CodeType) -> dict[str, int]:
    """Finds variables that are assigned a call's value and then only tested or returned. Maps each to its line."""
    functions = _functions_in("".join(linecache.getlines(file)))
    starts = [((node.decorator_list[0] if node.decorator_list else node).lineno, node) for node in functions]
    nodes = [node for line, function in starts if line == code.co_firstlineno for node in ast.walk(function)]
    variables = {}
    for node in nodes:
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], lineno=line, value=ast.Call() | ast.List() | ast.ListComp())
                | ast.AnnAssign(target=ast.Name(id=name), lineno=line, value=ast.Call() | ast.List() | ast.ListComp())
            ):
                variables[name] = line
    tests = [node.test for node in nodes if isinstance(node, ast.If | ast.While)]
    parts = [
        list(ast.walk(part)) for part in (*tests, *(node for node in nodes if isinstance(node, ast.Return | ast.Raise)))
    ]
    non_awaiting_uses = {
        id(node) for part in parts if not any(isinstance(node, ast.Await) for node in part) for node in part
    }
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and id(node) not in non_awaiting_uses:
            variables.pop(node.id, None)
    return variables


def _find_unawaited_local(frame: FrameType) -> CallSite | None:
    """Finds a call that is held in a local variable and that the function never awaits."""
    for name, line in _never_awaited_variables(frame.f_code.co_filename, frame.f_code).items():
        value = frame.f_locals.get(name)
        value = value[0] if type(value) is list and value else value
        if isinstance(value, Call) and value._coroutine is None:
            return value.site
        if inspect.iscoroutine(value) and inspect.getcoroutinestate(value) == inspect.CORO_CREATED:
            return CallSite(value.__qualname__, None, frame.f_code, line)
    return None


class UnawaitedCalls:
    """Tracks a run's calls that have not started. `park` receives a misused call and a description of the problem."""

    def __init__(self, park: Callable[[CallSite, str], NoReturn]) -> None:
        self.park = park
        self._calls: dict[int, tuple[CallSite, weakref.ref[Call]]] = {}
        self._first_unawaited: CallSite | None = None
        self.ignores_dropped = False
        """True from a failure until a later call succeeds. Dropped coroutines are ignored meanwhile."""

    def record_dropped(self, site: CallSite) -> None:
        if not self.ignores_dropped:
            self._first_unawaited = self._first_unawaited or site

    def scan_frames(self, frame: FrameType | None) -> None:
        """Looks for unawaited calls in the calling function, and in the functions that await it."""
        while (
            frame and frame.f_code.co_flags & inspect.CO_COROUTINE and frame.f_globals.get("__package__") != __package__
        ):
            self._first_unawaited = self._first_unawaited or _find_unawaited_local(frame)
            frame = frame.f_back

    def add(self, call: Call) -> None:
        site = call.site

        def on_collected(_: object) -> None:
            self._first_unawaited = self._first_unawaited or site

        self._calls[id(call)] = site, weakref.ref(call, on_collected)

    def remove(self, call: Call) -> None:
        self._calls.pop(id(call), None)

    def reset_after_failure(self) -> None:
        """Resets tracking after a call fails or is cancelled, since the code may then skip others on purpose."""
        self._calls.clear()
        self._first_unawaited, self.ignores_dropped = None, True

    def check(self, *, has_ended: bool) -> None:
        """Parks the run if a call was never awaited, so that the code cannot go on as if the call had finished."""
        site = self._first_unawaited
        if site is None and self._calls and has_ended:
            site = next(iter(self._calls.values()))[0]
        if site:
            self.park(site, " is never awaited")
