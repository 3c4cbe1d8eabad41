"""Runs one task for each of any number of items, in bounded memory."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Sized
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .. import _native
from .._errors import ConflictError, InvalidInputError, RunFailed, TidegateError, invalid
from .._waiting import wait
from .definitions import Task
from .views import State

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


@dataclass(slots=True)
class Finished(Generic[ItemT, ResultT]):
    """An item whose run has ended or needs a person. `result` is set on success, and `error` otherwise."""

    index: int
    item: ItemT
    id: str | None = None
    state: State = "failed"
    result: ResultT | None = None
    error: TidegateError | None = None


@dataclass(slots=True)
class Summary(Generic[ItemT, ResultT]):
    """The outcome of a whole batch: how many items completed, and the items that did not."""

    completed: int
    failed: list[Finished[ItemT, ResultT]]


class Batch(Generic[ItemT, ResultT]):
    """A batch from `Tasks.map`. Use `async for` to get each item as it finishes, or await it for a `Summary`."""

    def __init__(
        self,
        backend: _native.TaskBackend,
        task: Task[ItemT, ResultT],
        options: _native.RunOptions,
        items: Iterable[ItemT] | AsyncIterable[ItemT],
        id: str,
        concurrency: int,
        retry_failed: bool,
        total: int | None,
        progress: bool,
    ) -> None:
        if not isinstance(items, Iterable | AsyncIterable) or isinstance(items, str | bytes):
            raise invalid("items", "must be an iterable of inputs")
        if not isinstance(concurrency, int) or concurrency < 1:
            raise invalid("concurrency", "must be a whole number above zero")
        self._backend, self._run_options, self._items, self._id = backend, options, items, id
        self._input, self._result = task._input, task._result
        self._concurrency, self._retry_failed, self._progress = concurrency, retry_failed, progress
        self._total = len(items) if total is None and isinstance(items, Sized) else total

    def __await__(self) -> Generator[Any, None, Summary[ItemT, ResultT]]:
        return self._summarise().__await__()

    async def _summarise(self) -> Summary[ItemT, ResultT]:
        summary: Summary[ItemT, ResultT] = Summary(0, [])
        async with contextlib.aclosing(self.__aiter__()) as all_finished:
            async for finished in all_finished:
                if finished.state == "completed":
                    summary.completed += 1
                else:
                    summary.failed.append(finished)
        return summary

    async def _iter_items(self) -> AsyncGenerator[ItemT, None]:
        if isinstance(self._items, AsyncIterable):
            async for item in self._items:
                yield item
        else:
            for item in self._items:
                yield item

    async def _run_until_halted(self, id: str, input: str) -> tuple[bool, tuple[str, str | None]]:
        """Starts a run and waits until it halts: it ends or needs a person.

        Returns whether the run had already halted before this batch, and the run's outcome.
        """
        backend = self._backend
        if not await wait(backend.start(id, self._run_options, input)):
            existing = await wait(backend.watch(id, "now"))
            state = json.loads(existing[0])["state"]
            if self._retry_failed and state in ("failed", "cancelled", "needs_person"):
                with contextlib.suppress(ConflictError):
                    await wait(backend.command(id, _native.Command("retry", {"by": "batch"})))
                    state = "running"
            if state not in ("running", "sleeping", "compensating"):
                return True, existing
        return False, await wait(backend.watch(id, "halted"))

    async def _finish_item(
        self, finished: Finished[ItemT, ResultT], tracker: _native.BatchProgress, input: str | None
    ) -> Finished[ItemT, ResultT]:
        was_already_done = True
        try:
            if finished.id and input:
                was_already_done, (view, result) = await self._run_until_halted(finished.id, input)
                finished.state = json.loads(view)["state"]
                finished.result = self._result.decode("result", _native.result_of(view, result))
        except (RunFailed, ConflictError, InvalidInputError) as error:
            finished.error = error.with_traceback(None)
        tracker.advance(finished.state != "completed", was_already_done)
        return finished

    async def __aiter__(self) -> AsyncGenerator[Finished[ItemT, ResultT], None]:
        tracker = _native.BatchProgress(self._id, self._total, self._progress)
        running: set[asyncio.Task[Finished[ItemT, ResultT]]] = set()
        done: asyncio.Queue[asyncio.Task[Finished[ItemT, ResultT]]] = asyncio.Queue()

        async def next_finished() -> Finished[ItemT, ResultT]:
            running.remove(task := await done.get())
            return task.result()

        try:
            index = 0
            async for item in self._iter_items():
                finished: Finished[ItemT, ResultT] = Finished(index, item)
                index, input = index + 1, None
                try:
                    # Encode immediately, since the program may reuse the object for its next item.
                    finished.id = tracker.run_id(input := self._input.check("item", self._input.encode("item", item)))
                except InvalidInputError as error:
                    finished.error = error.with_traceback(None)
                running.add(task := asyncio.create_task(self._finish_item(finished, tracker, input)))
                task.add_done_callback(done.put_nowait)
                while len(running) >= self._concurrency or not done.empty():
                    yield await next_finished()
            while running:
                yield await next_finished()
        finally:
            tracker.close()
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
