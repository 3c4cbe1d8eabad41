"""Gives a script that has no task a run of its own."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from .._errors import InvalidInputError, RunFailed
from .._tasks.client import Tasks
from .._tasks.context import Context
from .._tasks.definitions import task
from .._tasks.mistakes import describe
from .._tasks.replay import Replay
from .._tasks.run import Run
from ._objects import for_people

T = TypeVar("T")

_log = logging.getLogger("tidegate")


class AgentError(Exception):
    """Fails a script's run. The script gets the agent's own exception."""


async def run_alone(id: str, function: Callable[[], Awaitable[T]], input: object, store: dict[str, Any]) -> T:
    """Starts or resumes the run `id`, and returns or raises what `function` does."""
    outcome: list[tuple[T] | Exception] = []
    mistake: asyncio.Future[InvalidInputError] = asyncio.get_running_loop().create_future()

    # The task has the run's name, so that this worker does not take another script's run.
    @task(name=f"agent:{id}")
    async def script(context: Context, input: Any) -> None:
        try:
            outcome.append((await function(),))
            return
        except Exception as error:
            if context._execution.is_dropped:
                raise
            if isinstance(error, InvalidInputError) and not mistake.done():
                mistake.set_result(error)
                raise
            outcome.append(error)
            message = describe(error)
        raise AgentError(message)

    async with Tasks([script], **store) as tasks:
        run = await tasks.start(script, for_people(input), id=id)
        shown = await run.show()
        if shown["state"] == "failed" and not outcome and _can_retry_safely(shown):
            await run.retry(why="its program was started again")
        for item in shown["items"]:  # The worker logs only the items that it opens itself.
            _log.warning("the run %r waits in `tidegate inbox`: %s: %s", id, item["step"], item["message"])
        ending = asyncio.create_task(_wait_for_end(run))
        try:
            await asyncio.wait([ending, mistake], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        finally:
            ending.cancel()
        if mistake.done():
            raise mistake.result()
        ending.result()
        if not outcome and tasks._open:
            # The run had already ended. Its result is the framework's own object, which only a replay can build.
            replay = Replay(tasks._open[1], 0)
            with contextlib.ExitStack() as stack:
                stack.callback(replay.drop)
                await replay.replay(id)
    if isinstance(last := outcome[-1], Exception):
        raise last
    return last[0]


async def _wait_for_end(run: Run[None]) -> None:
    try:
        await run.result()
    except RunFailed as failure:
        if failure.state != "failed" or AgentError.__name__ not in str(failure):
            raise


def _can_retry_safely(shown: dict[str, Any]) -> bool:
    effects = [step["effect"] for step in shown["steps"] if step["status"] == "failed"]
    return not shown["retry_refusal"] and "at_most_once" not in effects
