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
    def __init__(self, crew: _native.TemporalWorker) -> None:
        self._crew = crew

    @activity.defn(name=WorkflowDriver.TURN)
    async def turn(self, news: RawValue) -> RawValue:
        return raw(await wait(self._crew.turn(text_of(news.payload))))

    @activity.defn(name=WorkflowDriver.PERFORM)
    async def perform(self, assignment: RawValue) -> RawValue:
        info = activity.info()
        pending, cancel = self._crew.perform(text_of(assignment.payload), info.task_token, bool(info.heartbeat_details))
        work = asyncio.create_task(wait(pending))
        while not work.done():
            try:
                await asyncio.wait([work], timeout=self._crew.beat())
                if not work.done():
                    activity.heartbeat(raw("true"))
            except asyncio.CancelledError:
                # Keep waiting, since the step still has to report its outcome.
                cancel()
        result, failed = work.result()
        if failed is None:
            return raw(result or "null")
        failure = json.loads(failed)
        details = [raw(failure["details"])] if failure["details"] else []
        raise ApplicationError(failure["message"], *details, type=failure["kind"], non_retryable=failure["is_final"])


def _worker(client: Client, crew: _native.TemporalWorker, task_queue: str) -> Worker:
    activities = _Activities(crew)
    return Worker(
        client,
        task_queue=task_queue,
        workflows=[TaskRun],
        workflow_runner=UnsandboxedWorkflowRunner(),
        activities=[activities.turn, activities.perform],
        max_concurrent_activities=crew.concurrency(),
        max_cached_workflows=max(crew.concurrency(), 100),
        max_heartbeat_throttle_interval=timedelta(seconds=crew.beat()),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=max(crew.beat(), 1)),
        # The Rust worker interrupts its own attempts when their grace period ends.
        graceful_shutdown_timeout=WorkflowDriver.LONGEST_ACTIVITY,
    )


async def _work(client: Client, port: _native.TemporalApi, crew: _native.TemporalWorker) -> None:
    serving, failure = asyncio.create_task(serve(port, client)), None
    try:
        workers = [_worker(client, crew, task_queue) for task_queue in crew.task_queues()]

        async def shut_down() -> None:
            await wait(crew.until_closing())
            await asyncio.gather(*(worker.shutdown() for worker in workers))

        await asyncio.gather(*(worker.run() for worker in workers), shut_down())
    except Exception as error:
        failure = f"{error} ({error.__cause__})" if error.__cause__ else str(error)
    finally:
        serving.cancel()
        crew.end(failure)


async def open_tasks(
    fields: dict[str, Any], tasks: list[str], address: str, connection: dict[str, Any]
) -> tuple[_native.TaskBackend, _native.Worker, asyncio.Task[None]]:
    port = _native.TemporalApi()
    venue, worker, crew = _native.open_remote(fields, tasks, port, str(address))
    return venue, worker, asyncio.create_task(_work(await connect(address, **connection), port, crew))
