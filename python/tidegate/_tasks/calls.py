"""What a `Context` method returns, and how one that is not awaited is found."""

from __future__ import annotations

import ast
import functools
import linecache
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Generator
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, NoReturn


class Site(NamedTuple):
    """Where a call is written."""

    method: str
    name: object
    code: CodeType
    line: int

    def describe(self, problem: str) -> tuple[str, str]:
        """A message and a traceback."""
        file = self.code.co_filename
        message = f"ctx.{self.method}({self.name!r}){problem} ({Path(file).name}:{self.line})"
        frames = traceback.format_list([(file, self.line, self.code.co_name, None)])
        return message, "".join(["Traceback (most recent call last):\n", *frames, message])


class Call(Coroutine[Any, Any, Any]):
    """A coroutine that cannot be taken for its own result."""

    __slots__ = ("__weakref__", "_coroutine", "_make", "_unawaited", "site")

    def __init__(self, site: Site, make: Callable[[], Coroutine[Any, Any, Any]], unawaited: Unawaited) -> None:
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

    def _misused(self, *_: object) -> NoReturn:
        self._unawaited.park(self.site, " is used without `await`")

    __bool__ = __str__ = __format__ = __getitem__ = __iter__ = __len__ = _misused


@functools.lru_cache(maxsize=1024)
def _cannot_be_awaited(code: CodeType, line: int) -> bool:
    """Whether the source shows that the variable which takes the call on this line is never awaited or passed on."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return False

    def has_line(node: ast.stmt) -> bool:
        return node.lineno <= line <= (node.end_lineno or node.lineno)

    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and has_line(node)]
    functions = [node for node in statements if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    match functions[-1:], statements[-1:]:
        case [ast.AsyncFunctionDef() as function], [
            ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.AnnAssign(target=ast.Name(id=name), value=value)
        ] if isinstance(value, ast.List | ast.ListComp) or (
            isinstance(value, ast.Call) and getattr(value.func, "attr", None) in ("step", "child", "sleep", "ask")
        ):
            nodes = list(ast.walk(function))
        case _:
            return False
    tests = [node.test for node in nodes if isinstance(node, ast.If | ast.While)]
    parts = [*tests, *(node for node in nodes if isinstance(node, ast.Return | ast.Raise))]
    idle = [list(ast.walk(part)) for part in parts]
    harmless = {id(node) for part in idle if not any(isinstance(node, ast.Await) for node in part) for node in part}
    reads = (
        node for node in nodes if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)
    )
    return all(id(node) in harmless for node in reads)


class Unawaited:
    """A run's calls that have not begun. `park` is given one and what is wrong with it."""

    def __init__(self, park: Callable[[Site, str], NoReturn]) -> None:
        self.park = park
        self._calls: OrderedDict[int, tuple[Site, weakref.ref[Call]]] = OrderedDict()
        self._lost: Site | None = None

    def add(self, call: Call) -> None:
        site = call.site

        def lost(_: object) -> None:
            self._lost = self._lost or site

        self._calls[id(call)] = site, weakref.ref(call, lost)

    def remove(self, call: Call) -> None:
        self._calls.pop(id(call), None)

    def excuse(self) -> None:
        """A call has failed or been cancelled, so the code may leave others unmade on purpose."""
        self._calls.clear()
        self._lost = None

    def check(self, *, has_ended: bool) -> None:
        """Before the run goes on, so that nothing is done that should have followed a forgotten call."""
        site = self._lost
        if site is None and self._calls:
            oldest = next(iter(self._calls.values()))[0]
            site = oldest if has_ended or _cannot_be_awaited(oldest.code, oldest.line) else None
        if site:
            self.park(site, " is never awaited")
