"""Keeps a LangGraph checkpointer out of replays, which would find the thread further on than the run first did."""

from __future__ import annotations

from typing import Any

from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver

from .._errors import InvalidInputError
from .._tasks.attempts import _on_thread
from .._tasks.definitions import EXECUTION
from ._steps import record


class RunSaver(InMemorySaver):
    """A run's own checkpoints. One step reads a thread from the graph's checkpointer, and another writes it back."""

    def __init__(self, saver: BaseCheckpointSaver[Any]) -> None:
        super().__init__(serde=saver.serde)
        self._saver = saver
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
        own = execution.adapter_state.setdefault((RunSaver, id(saver)), RunSaver(saver))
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
        thread, namespace = key = given["thread_id"], given.get("checkpoint_ns", "")
        place: Any = {"configurable": {"thread_id": thread, "checkpoint_ns": namespace}}

        async def load() -> Any:
            found = await self._call_saver("get_tuple", config)
            return found and (found.checkpoint, found.metadata)

        # A namespace with a task's id in it belongs to one call of a subgraph, so nothing earlier is stored there.
        if key not in self._stored_ids and ":" not in namespace:
            self._stored_ids[key] = None
            if loaded := await record("load_checkpoint", load, "request"):
                checkpoint, metadata = loaded
                self._stored_ids[key] = checkpoint["id"]
                self.put(place, checkpoint, metadata, checkpoint["channel_versions"])
        return await super().aget_tuple(config)

    async def save(self) -> None:
        """Writes each thread's latest checkpoint whole, since its ancestors' ids are not the same on replay."""

        async def write() -> None:
            for (thread, namespace), stored_id in self._stored_ids.items():
                place: Any = {"thread_id": thread, "checkpoint_ns": namespace}
                latest = self.get_tuple({"configurable": place})
                if latest and latest.checkpoint["id"] != stored_id:
                    parent = {"configurable": place | {"checkpoint_id": stored_id}}
                    versions = latest.checkpoint["channel_versions"]
                    await self._call_saver("put", parent, latest.checkpoint, latest.metadata, versions)

        await record("save_checkpoint", write, "request")
