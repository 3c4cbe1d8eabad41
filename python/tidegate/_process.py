"""Process-wide setup: configuration, logging, fork hooks and shutdown."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from functools import partial

from . import _native
from ._waiting import wait_sync

_log_start_lock = threading.Lock()
_is_log_started = False


def configure(
    config: str | os.PathLike[str] | None = None,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    redis: str | None = None,
) -> None:
    """Loads limits, routes and budgets from the gateway's TOML file, and sets where state is stored.

    With no arguments, state stays in memory. Otherwise it is stored in `redis` if given, else in `data_dir`, else where
    `tidegate serve` would store it. Backends and tools use the new settings from their next call.
    """
    start_log_forwarding()
    wait_sync(_native.configure({"config": config, "data_dir": data_dir, "redis": redis}))


def close() -> None:
    """Flushes pending writes to the store and the webhook. It is called automatically when the interpreter exits."""
    wait_sync(_native.close())


def _forward_log(lines: _native.Pending[list[tuple[bool, str]]]) -> None:
    while True:
        if (batch := lines.wait(3600)) is not ...:
            _write_log(batch)


def _write_log(lines: list[tuple[bool, str]]) -> None:
    import logging

    logger = logging.getLogger("tidegate")
    # With no handler anywhere, Python would print each retry to standard error.
    if logger.hasHandlers():
        for is_warning, text in lines:
            logger.log(logging.WARNING if is_warning else logging.INFO, "%s", text)


def start_log_forwarding() -> None:
    """Starts forwarding the engine's log to the `tidegate` logger."""
    global _is_log_started
    if not _is_log_started and _log_start_lock.acquire(blocking=False):
        _is_log_started = True
        _close_with_multiprocessing_child()
        # No thread can start once the interpreter is exiting.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=_forward_log, args=(_native.log_lines(),), name="tidegate-log", daemon=True).start()


def _close_with_multiprocessing_child() -> None:
    """Such a child ends with `os._exit`, which skips `atexit`. It does run `multiprocessing`'s own finalizers."""
    if not (util := sys.modules.get("multiprocessing.util")):
        return

    def register(finalizer: Callable[[], None]) -> None:
        util.Finalize(None, finalizer, exitpriority=-1000)

    # A child imports its modules first, and then clears its finalizers and runs these hooks.
    util.register_after_fork(_at_child_exit, register)
    if util.process.parent_process():
        register(_at_child_exit)


def _at_child_exit() -> None:
    # The child would wait for its threads only after this, and closing would fail their calls.
    threading._shutdown()  # type: ignore[attr-defined]
    _at_exit()


def _after_fork_in_child() -> None:
    global _is_log_started, _log_start_lock
    _native.after_fork(True)
    _is_log_started, _log_start_lock = False, threading.Lock()


@atexit.register
def _at_exit() -> None:
    if _is_log_started:
        close()
        if (batch := _native.log_lines().wait(0)) is not ...:
            _write_log(batch)


os.register_at_fork(
    before=_native.before_fork,
    after_in_parent=partial(_native.after_fork, False),
    after_in_child=_after_fork_in_child,
)
