"""The SDK's workers, one for each task, and the two activities that they run."""

from __future__ import annotations

import asyncio
import json
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from .. import _native
from .._native import WorkflowDriver
from .._waiting import wait
from ._client import connect, serve, text_of
from ._workflow import TaskRun, raw


class _Activities:
    def __init__(self, native_worker: _native.TemporalWorker) -> None:
        self._native_worker = native_worker

    @activity.defn(name=WorkflowDriver.TURN)
    async def turn(self, input: RawValue) -> RawValue:
        return raw(await wait(self._native_worker.run_turn(text_of(input.payload))))

    @activity.defn(name=WorkflowDriver.PERFORM)
    async def perform(self, input: RawValue) -> RawValue:
        info = activity.info()
        pending, cancel = self._native_worker.run_activity(
            text_of(input.payload), info.task_token, bool(info.heartbeat_details)
        )
        work = asyncio.create_task(wait(pending))
        while not work.done():
            try:
                await asyncio.wait([work], timeout=self._native_worker.heartbeat_secs())
                if not work.done():
                    activity.heartbeat(raw("true"))
            except asyncio.CancelledError:
                # Keep waiting, since the step still has to report its outcome.
                cancel()
        result, failure_json = work.result()
        if failure_json is None:
            return raw(result or "null")
        failure = json.loads(failure_json)
        details = [raw(failure["details"])] if failure["details"] else []
        raise ApplicationError(failure["message"], *details, type=failure["kind"], non_retryable=failure["is_final"])


def _worker(client: Client, native_worker: _native.TemporalWorker, task_queue: str) -> Worker:
    activities = _Activities(native_worker)
    return Worker(
        client,
        task_queue=task_queue,
        workflows=[TaskRun],
        workflow_runner=UnsandboxedWorkflowRunner(),
        activities=[activities.turn, activities.perform],
        max_concurrent_activities=native_worker.concurrency(),
        max_cached_workflows=max(native_worker.concurrency(), 100),
        max_heartbeat_throttle_interval=timedelta(seconds=native_worker.heartbeat_secs()),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=max(native_worker.heartbeat_secs(), 1)),
        # The Rust worker interrupts its own attempts when their grace period ends.
        graceful_shutdown_timeout=WorkflowDriver.ACTIVITY_TIMEOUT,
    )


async def _run_workers(
    client: Client, temporal_api: _native.TemporalApi, native_worker: _native.TemporalWorker
) -> None:
    serving, failure = asyncio.create_task(serve(temporal_api, client)), None
    try:
        workers = [_worker(client, native_worker, task_queue) for task_queue in native_worker.task_queues()]

        async def shut_down() -> None:
            await wait(native_worker.until_closing())
            await asyncio.gather(*(worker.shutdown() for worker in workers))

        await asyncio.gather(*(worker.run() for worker in workers), shut_down())
    except Exception as error:
        failure = f"{error} ({error.__cause__})" if error.__cause__ else str(error)
    finally:
        serving.cancel()
        native_worker.mark_stopped(failure)


async def open_tasks(
    fields: dict[str, Any], tasks: list[str], address: str, connection: dict[str, Any]
) -> tuple[_native.TaskBackend, _native.Worker, asyncio.Task[None]]:
    temporal_api = _native.TemporalApi()
    backend, worker, native_worker = _native.open_temporal(fields, tasks, temporal_api, str(address))
    client = await connect(address, **connection)
    return backend, worker, asyncio.create_task(_run_workers(client, temporal_api, native_worker))
