"""A client for code that is not async. It calls `Tasks` on a thread of its own."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, TypeVar

from .. import _native
from .._errors import invalid
from .client import Tasks
from .definitions import P, Task
from .run import Run
from .views import Progress, State

if TYPE_CHECKING:
    from datetime import timedelta

    from temporalio.service import TLSConfig

T = TypeVar("T")


class _Connection:
    """An open `Tasks`, and the event loop that it lives on."""

    def __init__(self, tasks: Tasks) -> None:
        opened: concurrent.futures.Future[asyncio.AbstractEventLoop] = concurrent.futures.Future()
        self.tasks, self._closing = tasks, asyncio.Event()

        async def keep_open() -> None:
            try:
                async with tasks:
                    opened.set_result(asyncio.get_running_loop())
                    await self._closing.wait()
            except Exception as error:
                if not opened.done():
                    opened.set_exception(error)

        self._thread = threading.Thread(target=asyncio.run, args=(keep_open(),), name="tidegate-client", daemon=True)
        self._thread.start()
        self._loop = opened.result()

    def call(self, work: Callable[[], Awaitable[T]], timeout: float | None = None) -> T:
        async def run() -> T:
            return await work()

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result(timeout)
        except concurrent.futures.TimeoutError:
            raise TimeoutError(f"the run has not got there in {timeout} s") from None
        finally:
            future.cancel()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of a method of `Tasks` or `Run`."""

    @functools.wraps(method)
    def call(self: Client | BlockingRun, /, *args: P.args, **kwargs: P.kwargs) -> T:
        connection, target = self._target()
        return connection.call(lambda: method(target, *args, **kwargs))

    return call


class Client:
    """A blocking client for scripts and web handlers. It starts and follows runs, and leaves them to workers.

    It takes the same store as `Tasks`, and also has that class's `runs`, `inbox`, `decide`, `schedule`, `unschedule`
    and `schedules`, without `await`. Any thread may use it. It connects when it is first used, and again in a forked
    process, so it can be a module's global.
    """

    def __init__(
        self,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        postgres: str | None = None,
        temporal: str | None = None,
        namespace: str | None = None,
        api_key: str | None = None,
        tls: bool | TLSConfig | None = None,
    ) -> None:
        self._new_tasks = functools.partial(
            Tasks,
            data_dir=data_dir,
            postgres=postgres,
            temporal=temporal,
            namespace=namespace,
            api_key=api_key,
            tls=tls,
        )
        # Both are by process id. A forked child must neither use nor free what its parent made.
        self._connections: dict[int, _Connection] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __enter__(self) -> Client:
        self._target()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _target(self) -> tuple[_Connection, Tasks]:
        with self._locks.setdefault(process := os.getpid(), threading.Lock()):
            if (connection := self._connections.get(process)) is None:
                connection = self._connections[process] = _Connection(self._new_tasks())
                atexit.register(self.close)
        return connection, connection.tasks

    def close(self) -> None:
        """Disconnects. It is called automatically when the interpreter exits."""
        if connection := self._connections.pop(os.getpid(), None):
            atexit.unregister(self.close)
            connection.close()

    def start(self, task: Task[Any, Any] | str, input: Any = None, *, id: str | None = None) -> BlockingRun:
        """Starts a run of a task, or of the task with that name, as `Tasks.start` does."""
        connection, tasks = self._target()
        run = connection.call(lambda: tasks.start(task, input, id=id))
        return BlockingRun(self, run.id, run._task)

    def run(self, id: str) -> BlockingRun:
        """Returns a handle to the run with this id, without checking that it exists."""
        if not isinstance(id, str):
            raise invalid("id", "must be a string")
        return BlockingRun(self, id, None)

    runs = _blocking(Tasks.runs)
    inbox = _blocking(Tasks.inbox)
    decide = _blocking(Tasks.decide)
    schedule = _blocking(Tasks.schedule)
    unschedule = _blocking(Tasks.unschedule)
    schedules = _blocking(Tasks.schedules)


class BlockingRun:
    """A run from a `Client`. It also has `Run`'s `state`, `show`, `send`, `answer`, `cancel` and `retry`."""

    def __init__(self, client: Client, id: str, task: Task[Any, Any] | None) -> None:
        self.id, self._client, self._task = id, client, task

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    def _target(self) -> tuple[_Connection, Run[Any]]:
        connection, tasks = self._client._target()
        run = tasks.run(self.id)
        run._task = self._task
        return connection, run

    def result(self, timeout: float | timedelta | None = None) -> Any:
        """Like `Run.result`. Raises `TimeoutError` after `timeout`, and the run goes on."""
        connection, run = self._target()
        return connection.call(run.result, None if timeout is None else _native.seconds("timeout", timeout))

    def wait(self, timeout: float | timedelta | None = None) -> State:
        """Like `Run.wait`. Raises `TimeoutError` after `timeout`."""
        connection, run = self._target()
        return connection.call(run.wait, None if timeout is None else _native.seconds("timeout", timeout))

    def events(self, after: int | str | None = 0) -> Iterator[Progress]:
        """Like `Run.events`."""
        connection, run = self._target()
        return _iterate(connection, run.events(after))

    def sse(self, after: int | str | None = 0) -> Iterator[str]:
        """Like `Run.sse`."""
        connection, run = self._target()
        return _iterate(connection, run.sse(after))

    state = _blocking(Run.state)
    show = _blocking(Run.show)
    send = _blocking(Run.send)
    answer = _blocking(Run.answer)
    cancel = _blocking(Run.cancel)
    retry = _blocking(Run.retry)


def _iterate(connection: _Connection, items: AsyncGenerator[T, None]) -> Iterator[T]:
    while (item := connection.call(lambda: anext(items, None))) is not None:
        yield item
