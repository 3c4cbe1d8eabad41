"""The API for opening a store, starting and scheduling runs, and answering inbox items."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import TYPE_CHECKING, Any, Protocol, overload

from .. import _native
from .._errors import TidegateError, invalid
from .._json import encode
from .._process import start_log_forwarding
from .._scope import SCOPE
from .._waiting import wait
from . import signals
from .batch import Batch, ItemT, ResultT
from .definitions import Out, P, Program, Step, Task
from .host import Host
from .run import Run
from .values import encode_any
from .views import Choice, Item, Reason, RunInfo, Schedule, State, Transition

if TYPE_CHECKING:
    from datetime import timedelta

    from temporalio.service import TLSConfig


class _Startable(Protocol[P, Out]):
    """A task, typed so that a type checker infers the remaining arguments of `start` from it."""

    def _start_arguments(self, *args: P.args, **kwargs: P.kwargs) -> Out: ...


class Tasks:
    """Opens a store of durable runs, and a worker that executes them. Use it with `async with`.

    The worker executes the unfinished runs of `tasks`, whichever process started them, at most `concurrency` (500 by
    default) at a time. When the block ends, or on SIGTERM or Ctrl-C, running steps get `grace` (10 s) to finish, and
    unfinished runs are left to the next worker. `webhook` is notified of each new inbox item. If another process is
    unresponsive for `lease` (30 s), its runs are taken over.

    For workers on several machines, pass `postgres="postgresql://..."` or `temporal="host:7233"` instead of `data_dir`.
    `namespace`, `api_key` and `tls` configure the connection to Temporal.
    """

    def __init__(
        self,
        tasks: Iterable[Task[Any, Any] | Step[Any, Any]] = (),
        *,
        data_dir: str | os.PathLike[str] | None = None,
        postgres: str | None = None,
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
        self._fields = {
            "data_dir": data_dir,
            "postgres": postgres,
            "webhook": webhook,
            "webhook_secret": webhook_secret,
        }
        self._limits = {"concurrency": concurrency, "grace": grace, "lease": lease}
        self._temporal, self._connection = temporal, {"namespace": namespace, "api_key": api_key, "tls": tls}
        if temporal is None and (given := [name for name, value in self._connection.items() if value is not None]):
            raise invalid(given[0], "needs `temporal`")
        self._open: tuple[_native.TaskBackend, Host] | None = None

    async def __aenter__(self) -> Tasks:
        if self._open:
            raise RuntimeError("these tasks are open already")
        start_log_forwarding()
        fields, tasks = {**self._fields, **self._limits}, list(self._program.tasks)
        if self._temporal is None:
            backend, worker = await wait(_native.open_sql(fields, tasks))
        else:
            from ..temporal._worker import open_tasks

            backend, worker, self._temporal_task = await open_tasks(fields, tasks, self._temporal, self._connection)
        self._open = backend, Host(worker, self._program, backend, is_distributed=self._temporal is not None)
        self._listener = signals.Listener(asyncio.get_running_loop(), self._drain)
        signals.add(self._listener)
        return self

    def _drain(self) -> None:
        async def drain(backend: _native.TaskBackend) -> None:
            backend.close()
            with contextlib.suppress(TidegateError):
                await wait(backend.closed())
            signals.remove(self._listener)

        if self._open:
            self._draining = asyncio.create_task(drain(self._open[0]))

    async def __aexit__(self, kind: object, *error: object) -> None:
        if self._open:
            backend, host = self._open
            backend.close()
            try:
                await wait(backend.closed())
            except TidegateError:
                # If the block is already raising, do not replace its exception, which is probably the same failure.
                if kind is None:
                    raise
            finally:
                self._open = None
                signals.remove(self._listener)
                await host.close()

    @property
    def _backend(self) -> _native.TaskBackend:
        if not self._open:
            raise TidegateError("these tasks are not open; use `async with`")
        return self._open[0]

    def _run_options(self, task: Task[Any, Any], profile: str | None) -> _native.RunOptions:
        if not isinstance(task, Task):
            raise invalid("task", "must be a function under @tidegate.task")
        self._program.update_task(task)
        return task._run_options.with_scope(SCOPE.get(), profile)

    def _options_and_input(self, task: Task[Any, Any] | str, input: object) -> tuple[_native.RunOptions, str]:
        known = self._program.tasks.get(task, task) if isinstance(task, str) else task
        if isinstance(known, str):
            return _native.RunOptions.by_name(known).with_scope(SCOPE.get(), None), encode_any("input", input)
        return self._run_options(known, None), known._input.encode_input(input)

    @overload
    async def start(self, task: str, input: Any = None, *, id: str | None = None) -> Run[Any]: ...
    @overload
    async def start(self, task: Task[None, Out], *, id: str | None = None) -> Run[Out]: ...
    @overload
    async def start(self, task: _Startable[P, Out], *args: P.args, **kwargs: P.kwargs) -> Run[Out]: ...
    async def start(self, task: Any, input: Any = None, *, id: str | None = None) -> Any:  # type: ignore[misc]
        """Starts a run of `task`, and returns once it is stored. Without the task's code, pass its name.

        Reusing an `id` returns the existing run, or raises `ConflictError` if the input differs. The run's model
        calls use the agent and profile of the current `scope`.
        """
        options, text = self._options_and_input(task, input)
        run = self.run(_native.new_run_id(task if isinstance(task, str) else task.name) if id is None else id)
        run._task = None if isinstance(task, str) else task
        await wait(self._backend.start(run.id, options, text))
        return run

    async def schedule(
        self, name: str, task: Task[Any, Any] | str, input: Any = None, *, cron: str, zone: str = "UTC"
    ) -> None:
        """Starts a run of `task` at each time that `cron` matches in `zone`, such as `"Europe/Paris"`.

        The schedule is stored, in place of any with the same `name`, and any worker that has the task starts its runs.
        """
        await wait(
            self._backend.schedule({"name": name, "cron": cron, "zone": zone}, *self._options_and_input(task, input))
        )

    async def unschedule(self, name: str) -> bool:
        """Deletes a schedule, and returns whether there was one. Runs that it has started go on."""
        return bool(json.loads(await wait(self._backend.unschedule(name))))

    async def schedules(self) -> list[Schedule]:
        """Lists schedules by name."""
        return [Schedule(**schedule) for schedule in json.loads(await wait(self._backend.schedules()))]

    def run(self, id: str) -> Run[Any]:
        """Returns a handle to the run with this id, without checking that it exists."""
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
        """Runs `task` for each item, at most `concurrency` at a time. Await the batch, or use `async for`.

        Run ids derive from each item's content and from `id`, which defaults to the task's name. Repeating a batch
        therefore runs only the unfinished items, plus the failed ones with `retry_failed`. Model calls use the `batch`
        profile, unless the scope sets another. If `items` has no length, `total` lets the progress bar estimate the
        time left.
        """
        options = self._run_options(task, "batch")
        return Batch(
            self._backend,
            task,
            options,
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
        """Lists runs, newest first. `search` matches part of the id. `after` is the last id of the previous page."""
        filters = {"state": state, "task": task, "search": search, "parent": parent, "limit": limit, "after": after}
        return [RunInfo(**run) for run in json.loads(await wait(self._backend.list(encode("filter", filters))))]

    async def inbox(
        self, *, task: str | None = None, reason: Reason | None = None, limit: int = 100, offset: int = 0
    ) -> list[Item]:
        """Lists open inbox items (questions and failures that wait for a person), oldest first."""
        filters = encode("filter", {"task": task, "reason": reason, "limit": limit, "offset": offset})
        return [Item(**item) for item in json.loads(await wait(self._backend.inbox(filters)))]

    async def decide(
        self, item: Item, choice: Choice, value: Any = None, *, by: str | None = None, why: str | None = None
    ) -> State:
        """Applies `choice`, one of `item.choices`, to an open inbox item. The choice `"answer"` needs a `value`."""
        value_json = encode_any("value", value) if choice == "answer" or value is not None else None
        return await self.run(item.run)._command(
            "answer", by, why, step=item.step, entry=item.entry, choice=choice, value=value_json
        )

    def transitions(self) -> AsyncIterator[Transition]:
        """Subscribes to the state changes of all runs, from this point on."""
        backend = self._backend

        async def follow(position: int) -> AsyncIterator[Transition]:
            while True:
                page, position = json.loads(await wait(backend.transitions(position)))
                for transition in page:
                    yield Transition(**transition)

        return follow(backend.position())

    async def serve(self) -> None:
        """Runs the worker until it is cancelled or its store fails permanently.

        After SIGTERM, it returns once the running steps have ended.
        """
        closed = self._backend.closed()
        self._listener.is_serving = True
        await wait(closed)
