"""Sets the agent, task and profile of the calls made inside a block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextvars import ContextVar, Token
from typing import Generic, TypeVar

from . import _native

T = TypeVar("T")

SCOPE: ContextVar[_native.Scope] = ContextVar("tidegate.scope", default=_native.Scope())  # noqa: B039


def reset_var(variable: ContextVar[T], token: Token[T]) -> None:
    try:  # noqa: SIM105
        variable.reset(token)
    except ValueError:
        # The token belongs to another context, as when an unfinished generator or coroutine is garbage-collected.
        pass


class DualContextManager(ABC, Generic[T]):
    """A context manager that never blocks for long, so it works with both `with` and `async with`."""

    @abstractmethod
    def __enter__(self) -> T: ...

    @abstractmethod
    def __exit__(self, *error: object) -> None: ...

    async def __aenter__(self) -> T:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()


def enter_scope(inner: _native.Scope) -> Token[_native.Scope]:
    if url := _native.gateway_url():
        from ._clients import send_scope_headers_to

        send_scope_headers_to(url)
    return SCOPE.set(inner)


class scope(DualContextManager[None]):
    """Sets the agent, task and profile of the calls made inside the block.

    It applies to backends, to tools, and to SDK calls that go through a gateway. Asyncio tasks inherit it; threads do
    only if they are given a copy of the `contextvars` context. An omitted argument keeps the enclosing scope's value.
    """

    def __init__(self, *, agent: str | None = None, task: str | None = None, profile: str | None = None) -> None:
        self._names = {"agent": agent, "task": task, "profile": profile}
        self._token: Token[_native.Scope] | None = None
        _native.Scope().with_names(self._names)  # Raises if a name is invalid.

    def __enter__(self) -> None:
        if self._token is not None:
            raise RuntimeError("this scope is in use; call tidegate.scope() for each block")
        self._token = enter_scope(SCOPE.get().with_names(self._names))

    def __exit__(self, *error: object) -> None:
        if self._token is not None:
            reset_var(SCOPE, self._token)
        self._token = None


def headers() -> dict[str, str]:
    """Returns the current scope as request headers, for clients other than httpx, requests and aiohttp."""
    return dict(SCOPE.get().headers())
