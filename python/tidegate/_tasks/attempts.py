"""Runs one attempt at a step, and reports its outcome."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from .._errors import InvalidInputError, StepFailed
from .._native import AttemptReport, Job, RetryClass
from .._retry_class import BUGS, classify, is_control_flow
from .._scope import enter_scope
from .._waiting import DEADLINE, UNWIND_TIMEOUT_SECS, Deadline
from .definitions import Happened, NotHappened, Program, Step, StepInfo
from .mistakes import describe, format_traceback, is_programming_error
from .unawaited import ON_UNAWAITED, CallSite
from .values import ValueChangedError, encode_any


class _StillRunning(BaseException):
    """A cancelled blocking step is still running on its thread."""


async def _on_thread(function: Callable[..., Any], *arguments: object) -> Any:
    loop, deadline = asyncio.get_running_loop(), Deadline(math.inf, None)
    finished: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def run() -> None:
        DEADLINE.set(deadline)
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = function(*arguments), None
        except BaseException as error:
            outcome = None, error
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(finished.set_result, outcome)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="tidegate-step", daemon=True).start()
    try:
        await asyncio.shield(finished)
    except asyncio.CancelledError:
        deadline.at = 0  # Expire it, so that the thread stops at its next call to Tidegate.
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([finished], timeout=UNWIND_TIMEOUT_SECS)
        if not finished.done():
            raise _StillRunning from None
        if finished.result()[1]:  # The step raised, so it has no result to keep.
            raise
    result, error = finished.result()
    if error:
        raise error if isinstance(error, Exception) else RuntimeError(f"it raised {error!r}")
    # A sync function may return an awaitable, as a lambda around an async function does.
    return await result if inspect.isawaitable(result) else result


def _report_result(step: Step[Any, Any], result: object) -> AttemptReport:
    try:
        return AttemptReport.done(step._result.encode("result", result))
    except InvalidInputError as error:
        # The step has already run, so store its result even if it does not match the annotation. The run is then
        # parked until the annotation is fixed.
        with contextlib.suppress(InvalidInputError):
            if step._result.uses_pydantic and not isinstance(error, ValueChangedError):
                return AttemptReport.done(encode_any("result", result))
        return AttemptReport.failed(f"it has run, but {error}", RetryClass.FINAL, True, None)


def _report_reconciled(step: Step[Any, Any], finding: object) -> AttemptReport:
    if isinstance(finding, Happened):
        return _report_result(step, finding.result)
    if isinstance(finding, NotHappened):
        return AttemptReport.no_effect("", None)
    return AttemptReport.failed("it returned neither Happened(result) nor NotHappened()", RetryClass.FINAL, True, None)


async def attempt(program: Program, job: Job) -> AttemptReport:
    """Runs one attempt. Cancellation interrupts the step, and is returned as a report instead of raised."""
    task, function_name, is_reconcile, input, scope = job.call()
    step = program.find_step(function_name, task)
    function = step and (step.reconcile if is_reconcile else step.function)
    if step is None or function is None:
        return AttemptReport.not_started(f"this worker has no such function for {function_name!r}; give it to `Tasks`")
    key, number, run, name, undone_key, undone = job.info()
    try:
        undone_result = undone and program.result_codec(job.undone_function, task).decode("undone_result", undone)
        info = StepInfo(key, number, run, name, undone_key, undone_result, job)
        arguments = info, step._input.decode("input", input)
    except Exception as error:
        return AttemptReport.not_started(describe(error))
    started_ns = time.monotonic_ns()
    enter_scope(scope)
    unawaited: list[CallSite] = []
    ON_UNAWAITED.set(unawaited.append)
    is_async = inspect.iscoroutinefunction(function) if is_reconcile else step._is_async
    try:
        result = await (function(*arguments) if is_async else _on_thread(function, *arguments))
        if unawaited:
            message, traceback = unawaited[0].describe(" is never awaited")
            return AttemptReport.failed(message, RetryClass.FINAL, True, traceback)
        return _report_reconciled(step, result) if is_reconcile else _report_result(step, result)
    except (asyncio.CancelledError, _StillRunning) as interruption:
        return AttemptReport.interrupted(isinstance(interruption, _StillRunning))
    except Exception as error:
        if isinstance(error, StepFailed) and not is_reconcile:
            return AttemptReport.no_effect(describe(error), format_traceback(error))
        retry_class = RetryClass.FINAL if is_control_flow(error) else classify(error, started_ns, None, BUGS)
        return AttemptReport.failed(describe(error), retry_class, is_programming_error(error), format_traceback(error))
