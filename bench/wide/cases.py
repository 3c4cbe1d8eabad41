"""The calls that are sent to the gateway. Only a conversation's calls have a prefix in common."""

from __future__ import annotations

import base64
import itertools
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from bench.common import agent
from bench.common.harness import compact
from bench.common.script import MARK, Script
from bench.common.texts import KINDS, MIXED, Kind, messages
from bench.common.upstream import TRANSLATED_TEXT

CHAT, MESSAGES, RESPONSES = agent.CHAT.path, agent.ANTHROPIC.path, agent.RESPONSES.path
GEMINI, EMBEDDINGS = "/v1beta/models/m:generateContent", "/v1/embeddings"
# What a whole answer has, streamed or not.
ENDINGS = {
    CHAT: b'"finish_reason":"',
    MESSAGES: b'"stop_reason":"',
    RESPONSES: b'"status":"completed"',
    GEMINI: b'"finishReason":"',
    EMBEDDINGS: b'"embedding":',
}


def numbered(size: int, kind: Kind = MIXED) -> list[dict[str, str]]:
    first, *rest = messages(size, kind=kind)
    return [first | {"content": f"Question {MARK}. {first['content']}"}, *rest]


def chat(size: int, model: str = "m", kind: Kind = MIXED, **more: object) -> str:
    return kind.dumps({"model": model, "max_tokens": 50_000, "messages": numbered(size, kind)} | more)


def responses(size: int, **more: object) -> str:
    return compact({"model": "m", "input": numbered(size)} | more)


def gemini(size: int) -> str:
    roles = {"user": "user", "assistant": "model"}
    turns = [{"role": roles[turn["role"]], "parts": [{"text": turn["content"]}]} for turn in numbered(size)]
    return compact({"contents": turns})


def token_ids(size: int) -> str:
    ids = random.Random(1).choices(range(10_000, 100_000), k=size // 6)
    return f'{{"model":"m","input":[[{MARK},{",".join(map(str, ids))}]]}}'


def tool_turns(size: int) -> str:
    def turn(number: int) -> list[object]:
        function = {"name": "read", "arguments": json.dumps({"line": number})}
        call = {"role": "assistant", "tool_calls": [{"id": f"c{number}", "type": "function", "function": function}]}
        return [call, {"role": "tool", "tool_call_id": f"c{number}", "content": f"line {number}"}]

    return chat(200, messages=[*numbered(200), *itertools.chain.from_iterable(map(turn, range(size // 190)))])


def schemas(size: int) -> str:
    fields = {f"field_{number}": {"type": "string", "enum": ["a", "b"]} for number in range(10)}
    function = {"name": f"f{MARK}", "parameters": {"type": "object", "properties": fields}}
    others = (function | {"name": f"g{number}"} for number in range(size // 530))
    return chat(200, tools=[{"type": "function", "function": one} for one in (function, *others)])


def image(size: int, model: str = "m") -> str:
    url = "data:image/png;base64," + base64.b64encode(random.Random(1).randbytes(size * 3 // 4)).decode()
    parts = [{"type": "text", "text": f"Question {MARK}."}, {"type": "image_url", "image_url": {"url": url}}]
    return chat(200, model, messages=[{"role": "user", "content": parts}])


@dataclass(frozen=True)
class Case:
    """`body` takes a size. It gives a conversation, or one body in which each call has a new number for `MARK`."""

    label: str
    body: Callable[[int], str | Script]
    path: str = CHAT
    size: int = 100_000
    unit: str = "KB"
    headers: Callable[[int, int], dict[str, str]] = field(default=lambda size, number: {})
    redis: bool = False
    websocket: bool = False
    bedrock: bool = False

    def bodies(self, size: int) -> Iterator[bytes]:
        body = self.body(size)
        return (body if isinstance(body, Script) else Script("", [body], "")).bodies()

    def is_whole(self, answer: bytes) -> bool:
        return (TRANSLATED_TEXT.encode() if self.bedrock else ENDINGS[self.path]) in answer


def conversation(label: str, dialect: agent.Dialect, model: str = "m", bedrock: bool = False) -> Case:
    def script(size: int) -> Script:
        return agent.conversation(dialect, size, model=model)

    return Case(f"An agent's conversation, {label}", script, dialect.path, 200_000, bedrock=bedrock)


CASES = [
    Case("Chat", chat),
    Case("Responses", responses, RESPONSES),
    Case("Responses over WebSocket", lambda size: responses(size, type="response.create"), RESPONSES, websocket=True),
    Case("Anthropic", chat, MESSAGES),
    Case("Gemini", gemini, GEMINI),
    Case("Token ids to embed", token_ids, EMBEDDINGS),
    Case("Short tool turns", tool_turns),
    Case("Tool schemas", schemas),
    Case("Tool output dense with escapes", lambda size: chat(size, kind=KINDS["escapes"])),
    Case("Non-Latin scripts in `\\u` escapes", lambda size: chat(size, kind=KINDS["ascii"])),
    Case("An image", image, size=2_000_000),
    Case("A route of two", lambda size: chat(size, "two")),
    Case("Chat to Anthropic", lambda size: chat(size, "to-claude")),
    Case("Chat to Gemini", lambda size: chat(size, "to-google")),
    Case("Chat to Bedrock's Converse, signed", lambda size: chat(size, "to-bedrock"), bedrock=True),
    Case("Anthropic to chat", lambda size: chat(size, "to-openai"), MESSAGES),
    Case("Dense escapes to Anthropic", lambda size: chat(size, "to-claude", KINDS["escapes"])),
    Case("An image to Anthropic", lambda size: image(size, "to-claude"), size=2_000_000),
    conversation("chat", agent.CHAT),
    conversation("Anthropic", agent.ANTHROPIC),
    conversation("Responses", agent.RESPONSES),
    conversation("chat to Anthropic", agent.CHAT, "to-claude"),
    conversation("chat to Gemini", agent.CHAT, "to-google"),
    conversation("Anthropic to chat", agent.ANTHROPIC, "to-openai"),
    conversation("Responses to Anthropic", agent.RESPONSES, "to-claude"),
    conversation("chat to Bedrock's Converse", agent.CHAT, "to-bedrock", bedrock=True),
    Case("The cache", lambda size: chat(size, "cached")),
    Case("Idempotency keys", chat, headers=lambda size, number: {"idempotency-key": str(number)}),
    Case("Two replicas on Redis", chat, size=10_000, redis=True),
    Case("A stream", lambda size: chat(1000, stream=True), size=1000, unit="chunks"),
    Case(
        "A stream to Anthropic's dialect", lambda size: chat(1000, "to-openai", stream=True), MESSAGES, 1000, "chunks"
    ),
    Case(
        "Many pools",
        lambda size: chat(1000),
        size=1000,
        unit="pools",
        headers=lambda size, number: {"authorization": f"Bearer key-{number % size}"},
    ),
]
