"""Connects to Temporal, and makes the API calls that the Rust side requests."""

from __future__ import annotations

import asyncio
import functools
import json
import os
import socket
import threading
from collections.abc import Awaitable
from datetime import timedelta
from typing import Any, TypeVar
from uuid import uuid4

from temporalio.api.common.v1 import Memo, Payload, Payloads, WorkflowExecution, WorkflowType
from temporalio.api.enums.v1 import (
    HistoryEventFilterType,
    PendingActivityState,
    PendingWorkflowTaskState,
    TaskQueueType,
    WorkflowExecutionStatus,
    WorkflowIdReusePolicy,
)
from temporalio.api.sdk.v1 import UserMetadata
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from .. import _native
from .._errors import StoreError, invalid
from .._native import WorkflowDriver
from .._waiting import wait

T = TypeVar("T")

_CONNECT_TIMEOUT_SECS = 10
_IMPORTING_PROCESS = os.getpid()
_STATUSES = {
    WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING: "running",
    WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_CONTINUED_AS_NEW: "running",
    WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_COMPLETED: "completed",
    WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_FAILED: "failed",
}


def payload(text: str) -> Payload:
    """Wraps JSON text byte for byte, since journal entries are hashed as written."""
    return Payload(metadata={"encoding": b"json/plain"}, data=text.encode())


def text_of(payload: Payload) -> str:
    return payload.data.decode(errors="replace")


def _first_text(payloads: Payloads) -> str:
    return text_of(payloads.payloads[0]) if payloads.payloads else ""


async def _or_none(call: Awaitable[T], expected: RPCStatusCode = RPCStatusCode.NOT_FOUND) -> T | None:
    """Returns the call's response, or `None` if it fails with the `expected` status."""
    try:
        return await call
    except RPCError as error:
        if error.status != expected:
            raise
        return None


@functools.cache
def _runtime(process: int) -> Runtime | None:
    """The SDK's default runtime does not survive a fork, so a forked process gets one of its own."""
    return None if process == _IMPORTING_PROCESS else Runtime(telemetry=TelemetryConfig())


async def connect(address: str, namespace: str | None = None, api_key: str | None = None, tls: Any = None) -> Client:
    """Connects to Temporal. Omitted settings come from Temporal's environment variables and config file."""
    for field, value in {"temporal": address, "namespace": namespace, "api_key": api_key}.items():
        if value is not None and not (isinstance(value, str) and value.strip()):
            raise invalid(field, "must be a string that is not empty")
    settings: dict[str, Any] = {**ClientConfig.load_client_connect_config(), "target_host": address.strip()}
    # `tls=True` must not replace a TLS configuration from the environment.
    if tls is True and settings.get("tls"):
        tls = None
    given = {"namespace": namespace, "api_key": api_key and api_key.strip(), "tls": tls}
    settings |= {name: value for name, value in given.items() if value is not None}
    # Workers are counted by identity, so each worker in a process needs its own.
    settings.setdefault("identity", f"{os.getpid()}@{socket.gethostname()}/{uuid4().hex[:8]}")

    async def connect_and_check() -> Client:
        client = await Client.connect(**settings, runtime=_runtime(os.getpid()))
        request = api.DescribeNamespaceRequest(namespace=client.namespace)
        if await _or_none(client.workflow_service.describe_namespace(request)) is None:
            raise RuntimeError(f"it has no namespace {client.namespace!r}")
        return client

    try:
        return await asyncio.wait_for(connect_and_check(), _CONNECT_TIMEOUT_SECS)
    except (RuntimeError, ValueError, RPCError, asyncio.TimeoutError) as error:
        raise StoreError(f"cannot use Temporal at {address}: {str(error) or 'no answer in time'}") from None


def _execution_summary(info: WorkflowExecutionInfo) -> dict[str, Any]:
    memo = info.memo.fields.get(WorkflowDriver.MEMO)
    return {
        "id": info.execution.workflow_id,
        "status": _STATUSES.get(info.status, "other"),
        "memo": text_of(memo) if memo else None,
    }


class TemporalCalls:
    """The methods of `tidegate_tasks::temporal::TemporalApi`."""

    def __init__(self, client: Client) -> None:
        self._service, self._namespace = client.workflow_service, client.namespace

    async def launch(self, launch: dict[str, Any]) -> bool:
        reuse = "ALLOW_DUPLICATE_FAILED_ONLY" if launch["replaces"] else "REJECT_DUPLICATE"
        request = api.StartWorkflowExecutionRequest(
            namespace=self._namespace,
            workflow_id=launch["id"],
            workflow_type=WorkflowType(name=launch["workflow"]),
            task_queue=TaskQueue(name=launch["task_queue"]),
            input=Payloads(payloads=[payload(launch["input"])]),
            request_id=str(uuid4()),
            workflow_id_reuse_policy=WorkflowIdReusePolicy.Value(f"WORKFLOW_ID_REUSE_POLICY_{reuse}"),
            memo=Memo(fields={WorkflowDriver.MEMO: payload(launch["memo"])} if launch["memo"] else {}),
            user_metadata=UserMetadata(summary=payload(json.dumps(launch["summary"]))),
        )
        if launch["delay"]:
            request.workflow_start_delay.FromTimedelta(timedelta(seconds=launch["delay"]))
        starting = self._service.start_workflow_execution(request, retry=True)
        return await _or_none(starting, RPCStatusCode.ALREADY_EXISTS) is not None

    async def signal(self, id: str, text: str) -> bool:
        request = api.SignalWorkflowExecutionRequest(
            namespace=self._namespace,
            workflow_execution=WorkflowExecution(workflow_id=id),
            signal_name=WorkflowDriver.SIGNAL,
            input=Payloads(payloads=[payload(text)]),
            request_id=str(uuid4()),
        )
        return await _or_none(self._service.signal_workflow_execution(request, retry=True)) is not None

    async def terminate(self, id: str) -> bool:
        request = api.TerminateWorkflowExecutionRequest(
            namespace=self._namespace, workflow_execution=WorkflowExecution(workflow_id=id), reason="its run has ended"
        )
        return await _or_none(self._service.terminate_workflow_execution(request, retry=True)) is not None

    async def describe(self, id: str) -> dict[str, Any] | None:
        request = api.DescribeWorkflowExecutionRequest(
            namespace=self._namespace, execution=WorkflowExecution(workflow_id=id)
        )
        response = await _or_none(self._service.describe_workflow_execution(request, retry=True))
        if response is None:
            return None
        task_state = response.pending_workflow_task.state
        is_waiting = task_state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED or any(
            activity.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED and activity.attempt <= 1
            for activity in response.pending_activities
        )
        return _execution_summary(response.workflow_execution_info) | {"waiting_for_worker": is_waiting}

    async def heartbeat(self, task_token: list[int]) -> bool:
        request = api.RecordActivityTaskHeartbeatRequest(
            namespace=self._namespace, task_token=bytes(task_token), details=Payloads(payloads=[payload("true")])
        )
        return await _or_none(self._service.record_activity_task_heartbeat(request, retry=True)) is not None

    async def reset_sticky_queue(self, id: str) -> bool:
        request = api.ResetStickyTaskQueueRequest(
            namespace=self._namespace, execution=WorkflowExecution(workflow_id=id)
        )
        return await _or_none(self._service.reset_sticky_task_queue(request, retry=True)) is not None

    async def pollers(self, task_queue: str) -> list[int]:
        request = api.DescribeTaskQueueRequest(
            namespace=self._namespace,
            task_queue=TaskQueue(name=task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        response = await self._service.describe_task_queue(request, retry=True)
        return [poller.last_access_time.seconds for poller in response.pollers]

    async def _events(self, id: str, **options: Any) -> api.GetWorkflowExecutionHistoryResponse | None:
        request = api.GetWorkflowExecutionHistoryRequest(
            namespace=self._namespace, execution=WorkflowExecution(workflow_id=id), **options
        )
        return await _or_none(self._service.get_workflow_execution_history(request, retry=True))

    async def history(self, id: str, all_pages: bool) -> list[dict[str, str]] | None:
        records, token = [], b""
        page_size = 0 if all_pages else 1
        while (page := await self._events(id, next_page_token=token, maximum_page_size=page_size)) is not None:
            for event in page.history.events:
                signal = event.workflow_execution_signaled_event_attributes
                if event.HasField("workflow_execution_started_event_attributes"):
                    records.append({"input": _first_text(event.workflow_execution_started_event_attributes.input)})
                elif signal.signal_name == WorkflowDriver.SIGNAL:
                    records.append({"signal": _first_text(signal.input)})
                elif "result" in (details := event.marker_recorded_event_attributes.details):
                    records.append({"marker": _first_text(details["result"])})
            if not (all_pages and (token := page.next_page_token)):
                return records
        return None

    async def result(self, id: str, seconds: float) -> str | None:
        close_event = HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT
        closing = self._events(id, wait_new_event=True, history_event_filter_type=close_event)
        try:
            page = await asyncio.wait_for(closing, seconds)
        except asyncio.TimeoutError:
            return None
        if page is None or not page.history.events:
            return None
        return _first_text(page.history.events[0].workflow_execution_completed_event_attributes.result) or None

    async def page(self, query: str, token: list[int]) -> tuple[list[dict[str, Any]], list[int]]:
        request = api.ListWorkflowExecutionsRequest(
            namespace=self._namespace, page_size=1000, next_page_token=bytes(token), query=query
        )
        page = await self._service.list_workflow_executions(request, retry=True)
        return [_execution_summary(info) for info in page.executions], list(page.next_page_token)


async def serve(temporal_api: _native.TemporalApi, client: Client) -> None:
    """Executes the API calls that the Rust side requests, until cancelled."""
    calls, pending = TemporalCalls(client), temporal_api.calls()
    running: set[asyncio.Task[None]] = set()

    async def answer(call: _native.PortCall) -> None:
        try:
            call.answer(json.dumps(await getattr(calls, call.method)(*json.loads(call.arguments))))
        except Exception as error:
            call.fail(str(error))

    try:
        while call := await wait(pending):
            running.add(task := asyncio.create_task(answer(call)))
            task.add_done_callback(running.discard)
    finally:
        for task in running:
            task.cancel()


def connect_for_cli(address: str, namespace: str | None) -> _native.TemporalApi:
    """Connects for the CLI. The CLI blocks this thread, so a background thread executes the API calls."""
    loop, temporal_api = asyncio.new_event_loop(), _native.TemporalApi()
    client = loop.run_until_complete(connect(address, namespace))
    threading.Thread(target=loop.run_until_complete, args=(serve(temporal_api, client),), daemon=True).start()
    return temporal_api
