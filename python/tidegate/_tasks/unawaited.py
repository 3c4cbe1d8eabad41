"""Detects calls and coroutines that are never awaited."""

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
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, CoroutineType, FrameType
from typing import Any, NamedTuple

from .._native import ContextCall
from .mistakes import is_user_code

ON_UNAWAITED: ContextVar[Callable[[CallSite], None] | None] = ContextVar("tidegate.on_unawaited", default=None)
"""Called when a task or a step drops a coroutine without awaiting it."""

VARIABLES_BY_CODE_ID: dict[int, dict[str, int] | None] = {}
"""For each function, the variables that may hold an unawaited call, with their lines. `None` if not task code."""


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


_is_collecting = False


def _track_gc_phase(phase: str, _: object) -> None:
    global _is_collecting
    _is_collecting = phase == "start"


@functools.cache
def install_unawaited_hook() -> None:
    """Hooks the function behind Python's "never awaited" warning, since a filter could hide the warning itself."""
    warn = vars(warnings)["_warn_unawaited_coroutine"]

    def report_and_warn(coroutine: CoroutineType[Any, Any, Any]) -> None:
        # Ignore coroutines that the garbage collector frees, since they may belong to unrelated code.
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


def _never_awaited_variables(code: CodeType) -> dict[str, int]:
    """Finds variables that are assigned a call's value and then only tested or returned. Maps each to its line."""
    functions = _functions_in("".join(linecache.getlines(code.co_filename)))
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
    exits = [node for node in nodes if isinstance(node, ast.Return | ast.Raise)]
    trees = [list(ast.walk(root)) for root in (*tests, *exits)]
    trees_without_await = [tree for tree in trees if not any(isinstance(node, ast.Await) for node in tree)]
    non_awaiting_uses = {id(node) for tree in trees_without_await for node in tree}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and id(node) not in non_awaiting_uses:
            variables.pop(node.id, None)
    return variables


def analyse(frame: FrameType) -> dict[str, int] | None:
    """Returns the variables to check in the frame's function, and stores them in `VARIABLES_BY_CODE_ID`."""
    code = frame.f_code
    is_task_code = code.co_flags & inspect.CO_COROUTINE and frame.f_globals.get("__package__") != __package__
    variables = VARIABLES_BY_CODE_ID[id(code)] = _never_awaited_variables(code) if is_task_code else None
    weakref.finalize(code, VARIABLES_BY_CODE_ID.pop, id(code), None)
    return variables


def find_in_frame(frame: FrameType, variables: dict[str, int]) -> CallSite | None:
    """Finds a call that is held in a local variable and that the function never awaits."""
    for name, line in variables.items():
        value = frame.f_locals.get(name)
        value = value[0] if type(value) is list and value else value
        if isinstance(value, ContextCall) and not value.has_started:
            return CallSite(*value.site)
        if inspect.iscoroutine(value) and inspect.getcoroutinestate(value) == inspect.CORO_CREATED:
            return CallSite(value.__qualname__, None, frame.f_code, line)
    return None
