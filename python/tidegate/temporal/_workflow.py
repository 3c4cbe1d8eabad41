"""The single Temporal workflow, which executes the actions that `WorkflowDriver` returns."""

from __future__ import annotations

import asyncio
import json
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ApplicationError

from .._native import WorkflowDriver
from ._client import payload, text_of

T = TypeVar("T")


def raw(text: str) -> RawValue:
    return RawValue(payload(text))


_EMPTY_SIGNAL = raw("null")


def _retry_policy(attempts: int) -> RetryPolicy:
    return RetryPolicy(maximum_attempts=attempts, maximum_interval=WorkflowDriver.MAX_BACKOFF)


def _activity_report(activity: asyncio.Future[RawValue]) -> str | None:
    if activity.cancelled():
        return None
    if (error := activity.exception()) is None:
        return text_of(activity.result().payload)
    failure = error.__cause__.failure if isinstance(error.__cause__, ApplicationError) else None
    return next(map(text_of, failure.application_failure_info.details.payloads), None) if failure else None


@workflow.defn(name=WorkflowDriver.WORKFLOW, sandboxed=False)
class TaskRun:
    @workflow.init
    def __init__(self, start_input: RawValue) -> None:
        self._driver = WorkflowDriver(workflow.info().workflow_id, text_of(start_input.payload))
        self._changed = asyncio.Event()
        self._activities: dict[str, workflow.ActivityHandle[RawValue]] = {}
        self._timer: asyncio.TimerHandle | None = None

    @workflow.signal(name=WorkflowDriver.SIGNAL)
    def on_signal(self, signal: RawValue = _EMPTY_SIGNAL) -> None:
        # Anyone can send a signal, and one that is not ours must not stop the run.
        self._driver.on_signal(text_of(signal.payload))
        self._changed.set()

    @workflow.run
    async def run(self, start_input: RawValue) -> RawValue:
        while True:
            self._changed.clear()
            match json.loads(self._driver.next_action(workflow.info().is_continue_as_new_suggested())):
                case None:
                    await self._await_shielded(asyncio.create_task(self._changed.wait()))
                case {"turn": input}:
                    turn = workflow.start_local_activity(
                        WorkflowDriver.TURN,
                        raw(input),
                        result_type=RawValue,
                        start_to_close_timeout=WorkflowDriver.TURN_TIMEOUT,
                        retry_policy=_retry_policy(attempts=0),  # Zero means no limit.
                    )
                    self._driver.on_turn_end(text_of((await self._await_shielded(turn)).payload))
                case {"start": activity}:
                    self._start(activity)
                case {"cancel": id}:
                    self._activities[id].cancel()
                case {"timer": seconds}:
                    self._set_timer(seconds)
                case {"memo": memo}:
                    workflow.upsert_memo({WorkflowDriver.MEMO: raw(memo)})
                case {"continue_as_new": start_input}:
                    workflow.continue_as_new(raw(start_input))
                case {"complete": result}:
                    return raw(result)
                case {"fail": failure}:
                    raise ApplicationError(failure["message"], type=failure["kind"], non_retryable=True)

    async def _await_shielded(self, work: asyncio.Task[T]) -> T:
        """Awaits `work` even if the workflow is cancelled, since the run must still undo its steps.

        When the SDK evicts the workflow from its cache, it cancels `work` itself, which ends the wait.
        """
        while not work.done():
            try:
                await asyncio.shield(work)
            except asyncio.CancelledError:
                self._driver.on_cancel()
                self._changed.set()
        return work.result()

    def _start(self, activity: dict[str, Any]) -> None:
        def on_end(handle: asyncio.Future[RawValue]) -> None:
            del self._activities[activity["id"]]
            self._driver.on_activity_end(activity["id"], _activity_report(handle))
            self._changed.set()

        handle = self._activities[activity["id"]] = workflow.start_activity(
            WorkflowDriver.PERFORM,
            raw(activity["payload"]),
            result_type=RawValue,
            activity_id=activity["id"],
            summary=activity["summary"],
            start_to_close_timeout=WorkflowDriver.ACTIVITY_TIMEOUT,
            heartbeat_timeout=timedelta(seconds=activity["lease"]),
            retry_policy=_retry_policy(activity["attempts"]),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        handle.add_done_callback(on_end)

    def _set_timer(self, seconds: float | None) -> None:
        def on_timer() -> None:
            self._timer = None
            self._driver.on_timer()
            self._changed.set()

        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, on_timer)
