"""Keeps a LangGraph checkpointer out of replays, which would find the thread further on than the run first did."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator
from typing import Any

from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver

from .._errors import InvalidInputError
from .._tasks.attempts import _on_thread
from .._tasks.definitions import EXECUTION
from .._tasks.execution import Execution
from .._tasks.mistakes import describe
from ._calls import Recorder, digest
from ._steps import record

_log = logging.getLogger("tidegate")
# Keys of a written checkpoint's metadata: which run wrote it, and how far that run had got.
_WRITER, _PROGRESS = "tidegate_writer", "tidegate_progress"


def _place(thread: Any, namespace: str, id: str | None = None) -> Any:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace} | ({"checkpoint_id": id} if id else {})}


def _by_task(pending_writes: Any) -> dict[str, list[tuple[str, Any]]]:
    writes: dict[str, list[tuple[str, Any]]] = {}
    for task, channel, value in pending_writes or ():
        writes.setdefault(task, []).append((channel, value))
    return writes


class RunSaver(InMemorySaver):
    """A run's own checkpoints. One step reads a thread from the graph's checkpointer, and another writes it back."""

    def __init__(self, saver: BaseCheckpointSaver[Any], execution: Execution) -> None:
        super().__init__(serde=saver.serde)
        self._saver, self._execution = saver, execution
        self._stored_ids: dict[tuple[str, str], str | None] = {}
        self.get_next_version = saver.get_next_version  # type: ignore[method-assign]

    @staticmethod
    def attach(graph: Any) -> Any:
        """In a task's code, returns a copy of the graph that uses the run's checkpoints."""
        execution, saver = EXECUTION.get(), graph.checkpointer
        if execution is None or not isinstance(saver, BaseCheckpointSaver):
            return graph
        if any(isinstance(channel, DeltaChannel | TranscriptChannel) for channel in graph.channels.values()):
            raise InvalidInputError("a durable graph with a delta or transcript channel cannot have a checkpointer")
        own = execution.adapter_state.setdefault((RunSaver, id(saver)), RunSaver(saver, execution))
        return graph.copy({"checkpointer": own})

    def with_allowlist(self, extra_allowlist: Any) -> RunSaver:
        self.serde = self._saver.with_allowlist(extra_allowlist).serde
        return self

    async def _call_saver(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self._saver, f"a{method}")(*arguments)
        except NotImplementedError:
            return await _on_thread(getattr(self._saver, method), *arguments)

    async def aget_tuple(self, config: Any) -> CheckpointTuple | None:
        given = config["configurable"]
        key = given["thread_id"], given.get("checkpoint_ns", "")

        async def load() -> Any:
            found = await self._call_saver("get_tuple", config)
            return found and (found.checkpoint, found.metadata, found.pending_writes)

        # A namespace with a task's id in it belongs to one call of a subgraph. It is new, unless that call is resumed.
        is_resumed = any(id and id in self._stored_ids.values() for id in given.get("checkpoint_map", {}).values())
        if key not in self._stored_ids and (":" not in key[1] or is_resumed):
            self._stored_ids[key] = None
            if loaded := await record("load_checkpoint", load, "request"):
                checkpoint, metadata, pending_writes = loaded
                self._stored_ids[key] = checkpoint["id"]
                place = self.put(_place(*key), checkpoint, metadata, checkpoint["channel_versions"])
                for task, writes in _by_task(pending_writes).items():
                    self.put_writes(place, writes, task)
        return await super().aget_tuple(config)

    def _stamp(self, thread: Any) -> dict[str, Any]:
        checkpoints = sum(map(len, self.storage[thread].values()))
        writes = sum(len(writes) for key, writes in self.writes.items() if key[0] == thread)
        writer = digest([self._execution.run_id, self._stored_ids.get((thread, ""))])
        return {_WRITER: writer, _PROGRESS: checkpoints + writes}

    async def _write(self, thread: Any, *, has_failed: bool) -> None:
        """Writes the thread's latest checkpoint whole, since its ancestors' ids are not the same on replay."""
        # The root is last, so that its stamp vouches for the rest. Subgraphs' calls are needed only to resume.
        for namespace in sorted(self.storage[thread], reverse=True):
            latest = self.get_tuple(_place(thread, namespace))
            if latest is None or not (has_failed or (thread, namespace) in self._stored_ids):
                continue
            for task, writes in _by_task(latest.pending_writes).items():
                await self._call_saver("put_writes", latest.config, writes, task)
            if latest.checkpoint["id"] != (stored_id := self._stored_ids.get((thread, namespace))):
                parent, versions = _place(thread, namespace, stored_id), latest.checkpoint["channel_versions"]
                metadata = {**latest.metadata, **self._stamp(thread)}
                await self._call_saver("put", parent, latest.checkpoint, metadata, versions)

    async def _write_once(self, thread: Any, *, has_failed: bool) -> None:
        """Writes unless an earlier execution of the run has, since the thread may have gone on from there."""
        stamp = self._stamp(thread)
        place, query = _place(thread, ""), dict[str, Any](filter={_WRITER: stamp[_WRITER]}, limit=1)
        try:
            written = [it async for it in self._saver.alist(place, **query)]
        except NotImplementedError:
            written = await _on_thread(lambda: list(self._saver.list(place, **query)))
        if not written or dict[str, Any](written[0].metadata)[_PROGRESS] < stamp[_PROGRESS]:
            await self._write(thread, has_failed=has_failed)

    async def _save_failed(self, thread: Any) -> None:
        try:
            await self._write_once(thread, has_failed=True)
        except Exception as error:  # The caller must get the graph's own exception.
            _log.warning("the checkpoint of the thread %r is not saved: %s", thread, describe(error))

    @contextlib.asynccontextmanager
    async def saving(self, thread: Any) -> AsyncIterator[None]:
        """Writes to the graph's checkpointer when the block ends, whether it returns or raises."""

        async def write() -> None:
            for known in dict.fromkeys(key[0] for key in self._stored_ids):
                await self._write(known, has_failed=False)

        save_failed = functools.partial(self._save_failed, thread)
        if recorder := Recorder.current():
            recorder.on_cancel.append(save_failed)
        try:
            yield
        except (Exception, asyncio.CancelledError):
            # This is no step: a step after a failed one would mark the failure as handled, and `retry` would keep it.
            if not self._execution.is_dropped:
                await self._execution.run_unrecorded(save_failed)
            raise
        await record("save_checkpoint", write, "request")
        if isinstance(self._saver, InMemorySaver):  # A restart has emptied it.
            await self._write_once(thread, has_failed=False)
