"""What a model answers."""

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
    """A model's request to run a tool. Calls come once the answer is known to be whole."""

    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, content: object) -> dict[str, Any]:
        """The message that answers this call. Anything but a string goes as JSON."""
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return {"role": "tool", "tool_call_id": self.id, "content": text}


@dataclass(slots=True)
class Usage:
    """Tokens. `input` includes those read from and written to a cache, and `output` includes `reasoning`."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    reasoning: int


@dataclass(slots=True)
class Reply:
    """A whole answer."""

    text: str
    tool_calls: list[ToolCall]
    stop: Stop
    usage: Usage | None
    cost: float | None
    """In US dollars, with the attempts that failed. None for an answer that cost nothing, such as a cached one."""
    model: str
    served_by: str
    """`provider/model`, or `cache`."""
    attempts: int
    queued: float
    """Seconds that the call waited for limits and between attempts."""
    dropped: list[str]
    """The request's fields that the provider had no place for."""
    message: dict[str, Any] = field(repr=False)
    """The turn to add to the conversation. It holds the signed reasoning that the provider wants back."""
    headers: Mapping[str, str] = field(repr=False)
    cost_is_estimated: bool = False
    """The usage or the price was not known, and a cautious figure stands in."""


@dataclass(slots=True)
class End:
    """The last event of an answer that is whole."""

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
    estimated: bool,
) -> Reply:
    message = json.loads(message_json)
    calls = [
        ToolCall(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in message.get("tool_calls", ())
    ]
    used = None if usage is None else Usage(*usage)
    return Reply(
        text, calls, stop, used, cost, model, served_by, attempts, queued, dropped, message, Headers(headers), estimated
    )
