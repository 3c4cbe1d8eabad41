"""A model's reply, and the events that stream it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ._errors import Headers

Stop: TypeAlias = Literal["natural", "tool_calls", "length", "refused", "unknown"]


@dataclass(slots=True)
class Text:
    """More of the answer's text."""

    text: str


@dataclass(slots=True)
class ToolCall:
    """A model's request to run a tool. Tool calls are held back until the answer is complete."""

    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, content: object) -> dict[str, Any]:
        """Builds the tool-result message for this call. Content other than a string is encoded as JSON."""
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return {"role": "tool", "tool_call_id": self.id, "content": text}


@dataclass(slots=True)
class Usage:
    """Token counts. `input` includes cache reads and writes, and `output` includes `reasoning`."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    reasoning: int


@dataclass(slots=True)
class Reply:
    """A complete answer."""

    text: str
    tool_calls: list[ToolCall]
    stop: Stop
    usage: Usage | None
    cost: float | None
    """The cost in US dollars, including failed attempts. `None` if it was free, as a cache hit is."""
    model: str
    served_by: str
    """`provider/model`, or `cache`."""
    attempts: int
    queued: float
    """Seconds that the call waited for rate limits and between attempts."""
    dropped: list[str]
    """Request fields that were dropped because the provider does not support them."""
    message: dict[str, Any] = field(repr=False)
    """The message to append to the conversation, including any signed reasoning that the provider needs sent back."""
    headers: Mapping[str, str] = field(repr=False)
    cost_is_estimated: bool = False
    """Whether `cost` is a conservative estimate, because the usage or the price was unknown."""


@dataclass(slots=True)
class End:
    """The last event of a complete answer."""

    usage: Usage | None
    reply: Reply = field(repr=False)


Event: TypeAlias = Text | ToolCall | End


def make_reply(
    text: str,
    message_json: str,
    stop: Stop,
    usage: tuple[int, int, int, int, int] | None,
    cost: float | None,
    model: str,
    served_by: str,
    attempts: int,
    queued: float,
    dropped: list[str],
    headers: dict[str, str],
    cost_is_estimated: bool,
) -> Reply:
    message = json.loads(message_json)
    calls = [
        ToolCall(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in message.get("tool_calls", ())
    ]
    tokens = None if usage is None else Usage(*usage)
    return Reply(
        text,
        calls,
        stop,
        tokens,
        cost,
        model,
        served_by,
        attempts,
        queued,
        dropped,
        message,
        Headers(headers),
        cost_is_estimated,
    )
