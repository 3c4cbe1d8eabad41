"""A handle to one run: its result, its progress, and the commands that it takes."""

from __future__ import annotations

import getpass
import json
import os
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any, Generic

from .. import _native
from .._errors import invalid
from .._waiting import wait
from .definitions import Out, Task
from .values import PLAIN, encode_any
from .views import Progress, State

if TYPE_CHECKING:
    from .client import Tasks


def _os_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"


def _progress_number(after: int | str | None) -> int:
    """Also takes a `Last-Event-ID` header, which is text or missing."""
    text = "0" if after is None or after == "" else str(after)
    if not text.isdecimal() or len(text) > 18:
        raise invalid("after", "must be the number of a value, or 0")
    return int(text)


class Run(Generic[Out]):
    """A handle to a run. The audit trail records each command's `by` and `why`; `by` defaults to the OS user."""

    def __init__(self, tasks: Tasks, id: str) -> None:
        self.id = id
        self._tasks = tasks
        self._task: Task[Any, Any] | None = None

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    async def result(self) -> Out:
        """Waits for the run to end, and returns its result. It keeps waiting while the run needs a person.

        Raises `RunFailed` if the run failed or was cancelled.
        """
        task_name, text = await wait(self._tasks._backend.result(self.id))
        task = self._task or self._tasks._program.tasks.get(task_name)
        result: Out = (task._result if task else PLAIN).decode("result", text)
        return result

    async def _state(self, until_halted: bool) -> State:
        state: State = json.loads(await wait(self._tasks._backend.state(self.id, until_halted)))
        return state

    async def wait(self) -> State:
        """Waits until the run has ended or needs a person."""
        return await self._state(until_halted=True)

    async def state(self) -> State:
        return await self._state(until_halted=False)

    async def show(self) -> dict[str, Any]:
        """Returns the run's input, result, steps and inbox items, as in `tidegate tasks show --json`."""
        return dict(json.loads(await wait(self._tasks._backend.show(self.id))))

    async def _command(self, kind: str, by: str | None, why: str | None, **fields: object) -> State:
        command = _native.Command(kind, fields | {"by": _os_user() if by is None else by, "why": why})
        state: State = json.loads(await wait(self._tasks._backend.command(self.id, command)))["state"]
        return state

    async def answer(self, step: str, value: Any, *, by: str | None = None, why: str | None = None) -> State:
        """Answers the question named `step`, even before it is asked, or gives a failed or in-doubt step its result."""
        return await self._command("answer", by, why, step=step, choice="answer", value=encode_any("value", value))

    async def send(self, name: str, value: Any = None, *, id: str | None = None) -> bool:
        """Sends the run an event, which it takes with `Context.event`, now or later.

        Returns `False`, and does nothing, if the run has had an event with this `name` and `id`. Otherwise raises
        `ConflictError` if the run has ended.
        """
        command = _native.Command.send({"name": name, "id": id}, encode_any("value", value))
        return not json.loads(await wait(self._tasks._backend.command(self.id, command)))["duplicate"]

    async def _progress_pages(self, after: int, as_sse: bool) -> AsyncGenerator[str, None]:
        cursor = None
        while True:
            page, cursor = await wait(self._tasks._backend.progress(self.id, after, cursor, as_sse))
            yield page
            if cursor is None:
                return

    async def events(self, after: int | str | None = 0) -> AsyncGenerator[Progress, None]:
        """Yields the values that the run's steps emit, from the one after the number `after`, until the run ends."""
        async for page in self._progress_pages(_progress_number(after), as_sse=False):
            for progress in json.loads(page):
                yield Progress(**progress)

    def sse(self, after: int | str | None = 0) -> AsyncGenerator[str, None]:
        """Like `events`, but yields the body of a `text/event-stream` response. `after` can be `Last-Event-ID`."""
        return self._progress_pages(_progress_number(after), as_sse=True)

    async def cancel(self, *, by: str | None = None, why: str | None = None) -> State:
        """Cancels the run and undoes its steps."""
        return await self._command("cancel", by, why)

    async def retry(self, *, by: str | None = None, why: str | None = None) -> State:
        """Retries the run's failed steps, or the run itself if it has failed and nothing was undone."""
        return await self._command("retry", by, why)
