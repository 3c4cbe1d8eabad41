"""Reservations: checks a task's expected usage up front, then sets that capacity aside."""

from __future__ import annotations

from ._backends import Backend
from ._errors import invalid
from ._process import start_log_forwarding
from ._scope import SCOPE, DualContextManager, enter_scope, reset_var
from ._waiting import wait_sync


class reserve(DualContextManager[None]):
    """Reserves `calls` and `tokens` of `llm`'s capacity for the calls made inside the block.

    Entering the block never waits. It raises if a budget or the daily quota cannot cover the amount, or if the amount
    would not be available within the maximum wait. The block's first call waits until the whole amount is available,
    and its later calls go ahead of other queued calls. Leaving the block releases the unused capacity.
    """

    def __init__(self, llm: Backend, *, calls: int | None = None, tokens: int | None = None) -> None:
        if not isinstance(llm, Backend):
            raise invalid("llm", "must be a backend")
        self._llm = llm
        self._need = {"calls": calls, "tokens": tokens}
        self._is_in_use = False

    def __enter__(self) -> None:
        if self._is_in_use:
            raise RuntimeError("this reservation is in use; call tidegate.reserve() for each block")
        start_log_forwarding()
        self._reservation = wait_sync(self._llm._native.reserve(SCOPE.get(), self._need))
        self._token = enter_scope(self._reservation.scope())
        self._is_in_use = True

    def __exit__(self, *error: object) -> None:
        self._reservation.release()
        reset_var(SCOPE, self._token)
        self._is_in_use = False
