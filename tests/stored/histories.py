"""Moves workflows from one Temporal server to another, as their histories.

Temporal cannot import a history, and its database is tied to its version. So the history is played again through the
public API: this stands in for the client and the worker, and sends the very payloads that they sent.
"""

import asyncio
import gzip
import json
import uuid

from temporalio.api.command.v1 import Command
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import CommandType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client, WorkflowHistory

# The command that produces each event. A command and its event use the same field names.
COMMANDS = {
    "marker_recorded": "record_marker",
    "activity_task_scheduled": "schedule_activity_task",
    "timer_started": "start_timer",
    "timer_canceled": "cancel_timer",
    "workflow_properties_modified": "modify_workflow_properties",
    "workflow_execution_completed": "complete_workflow_execution",
}


def export_histories(place, path):
    async def fetch():
        client = await Client.connect(place["temporal"], namespace=place["namespace"])
        histories = client.list_workflows().map_histories()
        return {one.workflow_id: json.loads(one.to_json(), object_hook=anonymous) async for one in histories}

    def anonymous(fields):
        """Drops the fields that contain the machine's name and paths."""
        return {name: value for name, value in fields.items() if name not in ("identity", "stackTrace")}

    path.write_bytes(gzip.compress(json.dumps(asyncio.run(fetch()), indent=1).encode(), mtime=0))


def import_histories(place, path):
    async def play_all():
        client = await Client.connect(place["temporal"], namespace=place["namespace"])
        histories = [WorkflowHistory.from_json(*one) for one in json.loads(gzip.decompress(path.read_bytes())).items()]
        # Histories that leave an activity queued go last, or a poll for the next history would receive that activity.
        histories.sort(key=leaves_an_activity)
        for history in histories:
            await play(client, history, history.events[: unread_from(history)])
        for history in histories:
            await play(client, history, history.events[unread_from(history) :])
            played = await client.get_workflow_handle(history.workflow_id).fetch_history()
            assert kinds_of(played) == kinds_of(history), history.workflow_id

    asyncio.run(asyncio.wait_for(play_all(), 60))


def parts(event):
    field = event.WhichOneof("attributes")
    return field.removesuffix("_event_attributes"), getattr(event, field)


def kinds_of(history):
    return [parts(event)[0] for event in history.events]


def leaves_an_activity(history):
    kinds = kinds_of(history)
    return kinds.count("activity_task_scheduled") > kinds.count("activity_task_started")


def unread_from(history):
    """The index of a final signal that no worker has read, or else the number of events."""
    unread = kinds_of(history)[-2:] == ["workflow_execution_signaled", "workflow_task_scheduled"]
    return len(history.events) - 2 * unread


def copied(source, target):
    """Copies into `target` the fields that it shares with `source`, and returns it."""
    fields = target.DESCRIPTOR.fields_by_name
    target.MergeFrom(
        type(target)(**{field.name: value for field, value in source.ListFields() if field.name in fields})
    )
    return target


def command_for(event):
    kind, attributes = parts(event)
    command = Command(command_type=CommandType.Value(f"COMMAND_TYPE_{COMMANDS[kind].upper()}"))
    copied(attributes, getattr(command, f"{COMMANDS[kind]}_command_attributes"))
    return command


async def play(client, history, part):
    service, events = client.workflow_service, history.events
    whose = {"namespace": client.namespace, "identity": "history"}
    queue = TaskQueue(name=parts(events[0])[1].task_queue.name)
    for event in part:
        kind, attributes = parts(event)
        match kind:
            case "workflow_execution_started":
                start = copied(attributes, api.StartWorkflowExecutionRequest(request_id=uuid.uuid4().hex, **whose))
                start.workflow_id = history.workflow_id
                start.workflow_start_delay.CopyFrom(attributes.first_workflow_task_backoff)
                await service.start_workflow_execution(start)
            case "workflow_execution_signaled":
                execution = WorkflowExecution(workflow_id=history.workflow_id)
                signal = api.SignalWorkflowExecutionRequest(workflow_execution=execution, **whose)
                await service.signal_workflow_execution(copied(attributes, signal))
            case "workflow_task_started":
                task = await service.poll_workflow_task_queue(
                    api.PollWorkflowTaskQueueRequest(task_queue=queue, **whose)
                )
            case "workflow_task_completed":
                caused = [
                    later
                    for later in events
                    if getattr(parts(later)[1], "workflow_task_completed_event_id", None) == event.event_id
                ]
                following = [parts(later)[0] for later in events[event.event_id + len(caused) :][:1]]
                completion = api.RespondWorkflowTaskCompletedRequest(
                    task_token=task.task_token,
                    commands=map(command_for, caused),
                    sdk_metadata=attributes.sdk_metadata,
                    force_create_new_workflow_task=following == ["workflow_task_scheduled"],
                    **whose,
                )
                await service.respond_workflow_task_completed(completion)
            case "activity_task_started":
                poll = api.PollActivityTaskQueueRequest(task_queue=queue, **whose)
                activity = {"task_token": (await service.poll_activity_task_queue(poll)).task_token, **whose}
            case "activity_task_completed":
                completion = api.RespondActivityTaskCompletedRequest(result=attributes.result, **activity)
                await service.respond_activity_task_completed(completion)
            case "activity_task_failed":
                failure = api.RespondActivityTaskFailedRequest(failure=attributes.failure, **activity)
                await service.respond_activity_task_failed(failure)
            case _:
                assert kind in COMMANDS or kind == "workflow_task_scheduled", kind
