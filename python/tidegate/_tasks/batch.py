"""Runs one task for each of any number of items, in bounded memory."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Sized
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .. import _native
from .._errors import InvalidInputError, TidegateError, invalid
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
        total = len(items) if total is None and isinstance(items, Sized) else total
        self._new_driver = functools.partial(_native.BatchDriver, backend, options, id, retry_failed, total, progress)
        self._task, self._items, self._concurrency = task, items, concurrency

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

    def _set_result_or_error(self, finished: Finished[ItemT, ResultT], result: str | TidegateError) -> None:
        try:
            if isinstance(result, str):
                finished.result = self._task._result.decode("result", result)
            else:
                finished.error = finished.error or result
        except InvalidInputError as error:
            finished.error = error.with_traceback(None)

    async def __aiter__(self) -> AsyncGenerator[Finished[ItemT, ResultT], None]:
        in_progress: dict[int, Finished[ItemT, ResultT]] = {}

        async def next_finished(should_wait: bool) -> Finished[ItemT, ResultT] | None:
            if (report := await wait(driver.next(should_wait))) is None:
                return None
            index, run_id, state, result = report
            finished = in_progress.pop(index)
            finished.id, finished.state = run_id, state
            self._set_result_or_error(finished, result)
            return finished

        with contextlib.closing(self._new_driver()) as driver:
            indexes = itertools.count()
            async for item in self._iter_items():
                added: Finished[ItemT, ResultT] = Finished(next(indexes), item)
                in_progress[added.index], input = added, ""
                try:
                    # Encode immediately, since the program may reuse the object for its next item.
                    input = self._task._input.check("item", self._task._input.encode("item", item))
                except InvalidInputError as error:
                    # `input` is still "", which is not JSON, so the driver reports this item as failed.
                    added.error = error.with_traceback(None)
                driver.add(added.index, input)
                if added.index % 100 == 0:
                    # Yield to the program's loop, since a batch whose items are already done may never wait.
                    await asyncio.sleep(0)
                while finished := await next_finished(should_wait=len(in_progress) >= self._concurrency):
                    yield finished
            while finished := await next_finished(should_wait=True):
                yield finished
