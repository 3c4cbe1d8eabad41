"""Starting runs, waiting for them, and answering them."""

from __future__ import annotations

import asyncio
import contextlib
import getpass
import json
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import TYPE_CHECKING, Any, Generic, Protocol, overload

from .. import _native
from .._errors import TidegateError, invalid
from .._json import encode
from .._process import start_log
from .._scope import SCOPE
from .._waiting import wait
from . import signals
from .batch import Batch, ItemT, ResultT
from .definitions import Out, P, Program, Step, Task
from .host import Host
from .values import PLAIN, Codec, encode_any
from .views import Choice, Item, Reason, RunInfo, State, Transition

if TYPE_CHECKING:
    from datetime import timedelta

    from temporalio.service import TLSConfig


class _Startable(Protocol[P, Out]):
    """A task. A type checker takes the remaining arguments of `start` from it."""

    def _start_arguments(self, *args: P.args, **kwargs: P.kwargs) -> Out: ...


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"


class Tasks:
    """A store of runs, and this process's worker on it, for the length of an `async with` block.

    It takes up the unfinished runs of `tasks`, whoever started them, at most `concurrency` (500) at a time. Leaving the
    block gives running steps `grace` (10 s) to end in, and leaves unfinished runs to the next worker. So do SIGTERM and
    Ctrl-C. `webhook` is told of each item that opens in the inbox. Another process that is frozen for `lease` (30 s)
    loses its runs.

    With `temporal="host:7233"` in place of `data_dir`, runs are kept there, in `namespace`, with `api_key` and `tls`.
    """

    def __init__(
        self,
        tasks: Iterable[Task[Any, Any] | Step[Any, Any]] = (),
        *,
        data_dir: str | os.PathLike[str] | None = None,
        temporal: str | None = None,
        namespace: str | None = None,
        api_key: str | None = None,
        tls: bool | TLSConfig | None = None,
        webhook: str | None = None,
        webhook_secret: str | None = None,
        concurrency: int | None = None,
        grace: float | timedelta | None = None,
        lease: float | timedelta | None = None,
    ) -> None:
        self._program = Program(tasks)
        self._fields = {"data_dir": data_dir, "webhook": webhook, "webhook_secret": webhook_secret}
        self._limits = {"concurrency": concurrency, "grace": grace, "lease": lease}
        self._temporal, self._connection = temporal, {"namespace": namespace, "api_key": api_key, "tls": tls}
        if temporal is None and (given := [name for name, value in self._connection.items() if value is not None]):
            raise invalid(given[0], "needs `temporal`")
        self._open: tuple[_native.TaskBackend, Host] | None = None

    async def __aenter__(self) -> Tasks:
        if self._open:
            raise RuntimeError("these tasks are open already")
        start_log()
        fields, tasks = {**self._fields, **self._limits}, list(self._program.tasks)
        if self._temporal is None:
            venue, worker = await wait(_native.open_tasks(fields, tasks))
        else:
            from ..temporal._worker import open_tasks

            venue, worker, self._workers = await open_tasks(fields, tasks, self._temporal, self._connection)
        self._open = venue, Host(worker, self._program)
        self._listener = signals.Listener(asyncio.get_running_loop(), self._drain)
        signals.add(self._listener)
        return self

    def _drain(self) -> None:
        async def drain(venue: _native.TaskBackend) -> None:
            venue.close()
            with contextlib.suppress(TidegateError):
                await wait(venue.closed())
            signals.remove(self._listener)

        if self._open:
            self._draining = asyncio.create_task(drain(self._open[0]))

    async def __aexit__(self, kind: object, *error: object) -> None:
        if self._open:
            venue, host = self._open
            venue.close()
            try:
                await wait(venue.closed())
            except TidegateError:
                # The store's failure has most likely been raised already.
                if kind is None:
                    raise
            finally:
                self._open = None
                signals.remove(self._listener)
                await host.close()

    @property
    def _venue(self) -> _native.TaskBackend:
        if not self._open:
            raise TidegateError("these tasks are not open; use `async with`")
        return self._open[0]

    def _origin(self, task: Task[Any, Any], profile: str | None) -> _native.RunOptions:
        if not isinstance(task, Task):
            raise invalid("task", "must be a function under @tidegate.task")
        self._program.adopt(task)
        return task._origin.within(SCOPE.get(), profile)

    @overload
    async def start(self, task: Task[None, Out], *, id: str | None = None) -> Run[Out]: ...
    @overload
    async def start(self, task: _Startable[P, Out], *args: P.args, **kwargs: P.kwargs) -> Run[Out]: ...
    async def start(self, task: Any, input: Any = None, *, id: str | None = None) -> Any:  # type: ignore[misc]
        """Returns once the run is stored. The same `id` again attaches to that run, and with another input is an error.

        Its model calls have the agent and the profile of the current `scope`.
        """
        origin = self._origin(task, None)
        run = self.run(_native.new_run_id(task.name) if id is None else id)
        run._codec = task._result
        await wait(self._venue.start(run.id, origin, task._input.check("input", task._input.encode("input", input))))
        return run

    def run(self, id: str) -> Run[Any]:
        """The run with this id, if there turns out to be one."""
        if not isinstance(id, str):
            raise invalid("id", "must be a string")
        return Run(self, id)

    def map(
        self,
        task: Task[ItemT, ResultT],
        items: Iterable[ItemT] | AsyncIterable[ItemT],
        *,
        id: str | None = None,
        concurrency: int = 500,
        retry_failed: bool = False,
        total: int | None = None,
        progress: bool = True,
    ) -> Batch[ItemT, ResultT]:
        """Runs `task` for each item, which it takes only as there is room. Await it, or iterate it with `async for`.

        An item's run goes by its content and by `id`, which is the task's name unless given. So doing this again does
        only what is left; `retry_failed` adds the items that failed. Its model calls have the `batch` profile, unless
        the scope has another. `total` gives the progress bar its time left, where `items` has no length.
        """
        origin = self._origin(task, "batch")
        return Batch(
            self._venue,
            task,
            origin,
            items,
            task.name if id is None else id,
            concurrency,
            retry_failed,
            total,
            progress,
        )

    async def runs(
        self,
        *,
        state: State | None = None,
        task: str | None = None,
        search: str | None = None,
        parent: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> list[RunInfo]:
        """The newest first. `search` is a part of the id, and `after` the last id of the previous page."""
        wanted = {"state": state, "task": task, "search": search, "parent": parent, "limit": limit, "after": after}
        return [RunInfo(**run) for run in json.loads(await wait(self._venue.list(encode("filter", wanted))))]

    async def inbox(
        self, *, task: str | None = None, reason: Reason | None = None, limit: int = 100, offset: int = 0
    ) -> list[Item]:
        """The open items, oldest first."""
        wanted = encode("filter", {"task": task, "reason": reason, "limit": limit, "offset": offset})
        return [Item(**item) for item in json.loads(await wait(self._venue.inbox(wanted)))]

    async def decide(
        self, item: Item, choice: Choice, value: Any = None, *, by: str | None = None, why: str | None = None
    ) -> State:
        """Decides an item with one of its `choices`, unless it has been decided already. `value` goes with `answer`."""
        given = encode_any("value", value) if choice == "answer" or value is not None else None
        return await self.run(item.run)._command(
            "answer", by, why, step=item.step, entry=item.entry, choice=choice, value=given
        )

    def transitions(self) -> AsyncIterator[Transition]:
        """Every state that a run enters from now on."""
        venue = self._venue

        async def follow(position: int) -> AsyncIterator[Transition]:
            while True:
                page, position = json.loads(await wait(venue.transitions(position)))
                for transition in page:
                    yield Transition(**transition)

        return follow(venue.position())

    async def serve(self) -> None:
        """Works until it is cancelled, or its store fails for good. After SIGTERM it returns, once steps have ended."""
        closed = self._venue.closed()
        self._listener.is_serving = True
        await wait(closed)


class Run(Generic[Out]):
    """A run. `by` and `why` go into its audit trail; `by` is the system's user unless given."""

    def __init__(self, tasks: Tasks, id: str) -> None:
        self.id = id
        self._tasks = tasks
        self._codec: Codec | None = None

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    async def result(self) -> Out:
        """Waits for its end, also while it needs a person. It raises `RunFailed` unless the run has completed."""
        view, text = await wait(self._tasks._venue.watch(self.id, "ended"))
        codec = self._codec
        if codec is None:
            task = self._tasks._program.tasks.get(json.loads(view)["task"])
            codec = task._result if task else PLAIN
        result: Out = codec.decode("result", _native.result_of(view, text))
        return result

    async def _state(self, until: str) -> State:
        view, _ = await wait(self._tasks._venue.watch(self.id, until))
        return RunInfo(**json.loads(view)).state

    async def wait(self) -> State:
        """Waits until it has ended or needs a person."""
        return await self._state("halted")

    async def state(self) -> State:
        return await self._state("now")

    async def show(self) -> dict[str, Any]:
        """Its input, result, steps and items, as `tidegate tasks show --json` has them."""
        return dict(json.loads(await wait(self._tasks._venue.show(self.id))))

    async def _command(self, kind: str, by: str | None, why: str | None, **fields: object) -> State:
        command = _native.Command(kind, fields | {"by": _user() if by is None else by, "why": why})
        state: State = json.loads(await wait(self._tasks._venue.command(self.id, command)))["state"]
        return state

    async def answer(self, step: str, value: Any, *, by: str | None = None, why: str | None = None) -> State:
        """Answers a question, even before it is asked, or supplies the result of a step that failed or is in doubt."""
        return await self._command("answer", by, why, step=step, choice="answer", value=encode_any("value", value))

    async def cancel(self, *, by: str | None = None, why: str | None = None) -> State:
        """Stops its code, and undoes its steps."""
        return await self._command("cancel", by, why)

    async def retry(self, *, by: str | None = None, why: str | None = None) -> State:
        """Retries its failed steps, or the run itself if it has failed and nothing was undone."""
        return await self._command("retry", by, why)
