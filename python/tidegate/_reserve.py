"""The pre-flight check."""

from __future__ import annotations

from ._backends import Backend
from ._errors import invalid
from ._process import start_log
from ._scope import SCOPE, Block, enter, restore
from ._waiting import block


class reserve(Block[None]):
    """Checks that a task's whole need fits `llm`, and keeps it for the calls made inside the block.

    Entering raises at once if a budget or the day's quota cannot cover the need, or if the task could not start within
    its wait. It never waits for room: the first call does, until all of the need fits, and later calls go ahead of
    other work. Leaving gives back what is unused.
    """

    def __init__(self, llm: Backend, *, calls: int | None = None, tokens: int | None = None) -> None:
        if not isinstance(llm, Backend):
            raise invalid("llm", "must be a backend")
        self._llm = llm
        self._need = {"calls": calls, "tokens": tokens}
        self._in_use = False

    def __enter__(self) -> None:
        if self._in_use:
            raise RuntimeError("this reservation is in use; call tidegate.reserve() for each block")
        start_log()
        self._reservation = block(self._llm._native.reserve(SCOPE.get(), self._need))
        self._token, self._in_use = enter(self._reservation.scope()), True

    def __exit__(self, *error: object) -> None:
        self._reservation.release()
        restore(SCOPE, self._token)
        self._in_use = False
