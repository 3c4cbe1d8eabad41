"""The gateway's CPU for one call at a time, by dialect, shape of body and feature."""

from __future__ import annotations

import base64
import contextlib
import http.client
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bench.common.harness import compact, messages
from bench.common.peers import Launch, Site
from bench.common.servers import serving
from bench.wide.servers import Cost, Row, peak_megabytes, simulated, streaming

SECONDS = 1.0
CHAT, MESSAGES, GEMINI = "/v1/chat/completions", "/v1/messages", "/v1beta/models/m:generateContent"
CONFIG = """
providers.openai = {{ kind = "openai", base_url = "{url}" }}
providers.claude = {{ kind = "anthropic", base_url = "{url}" }}
providers.google = {{ kind = "gemini", base_url = "{url}" }}
routes.to-openai.targets = ["openai/m"]
routes.to-claude.targets = ["claude/m"]
routes.to-google.targets = ["google/m"]
routes.two.targets = ["openai/m", "claude/m"]
routes.cached = {{ targets = ["openai/m"], cache = "exact" }}
"""


def chat(size: int, model: str = "m", **more: object) -> str:
    return compact({"model": model, "max_tokens": 50_000, "messages": messages(size)} | more)


def gemini(size: int) -> str:
    roles = {"user": "user", "assistant": "model"}
    turns = [{"role": roles[turn["role"]], "parts": [{"text": turn["content"]}]} for turn in messages(size)]
    return compact({"contents": turns})


def tool_turns(size: int) -> str:
    def turn(number: int) -> list[object]:
        function = {"name": "read", "arguments": json.dumps({"line": number})}
        call = {"role": "assistant", "tool_calls": [{"id": f"c{number}", "type": "function", "function": function}]}
        return [call, {"role": "tool", "tool_call_id": f"c{number}", "content": f"line {number}"}]

    return chat(200, messages=[*messages(200), *itertools.chain.from_iterable(map(turn, range(size // 190)))])


def schemas(size: int) -> str:
    fields = {f"field_{number}": {"type": "string", "enum": ["a", "b"]} for number in range(10)}
    function = {"name": "f", "parameters": {"type": "object", "properties": fields}}
    return chat(200, tools=[{"type": "function", "function": function}] * (size // 530))


def escaped_cjk(size: int) -> str:
    return json.dumps({"model": "m", "messages": [{"role": "user", "content": "潮は満ちる。" * (size // 36)}]})


def image(size: int, model: str = "m") -> str:
    url = "data:image/png;base64," + base64.b64encode(random.Random(1).randbytes(size * 3 // 4)).decode()
    return chat(200, model, messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])


@dataclass(frozen=True)
class Case:
    label: str
    body: Callable[[int], str]
    path: str = CHAT
    size: int = 100_000
    unit: str = "KB"
    headers: Callable[[int, int], dict[str, str]] = field(default=lambda size, number: {})
    redis: bool = False


CASES = [
    Case("Chat", chat),
    Case("Responses", lambda size: compact({"model": "m", "input": messages(size)}), "/v1/responses"),
    Case("Anthropic", chat, MESSAGES),
    Case("Gemini", gemini, GEMINI),
    Case(
        "Token ids to embed", lambda size: compact({"model": "m", "input": [[12345] * (size // 6)]}), "/v1/embeddings"
    ),
    Case("Short tool turns", tool_turns),
    Case("Tool schemas", schemas),
    Case("Japanese in `\\u` escapes", escaped_cjk),
    Case("An image", image, size=2_000_000),
    Case("A route of two", lambda size: chat(size, "two")),
    Case("Chat to Anthropic", lambda size: chat(size, "to-claude")),
    Case("Chat to Gemini", lambda size: chat(size, "to-google")),
    Case("Anthropic to chat", lambda size: chat(size, "to-openai"), MESSAGES),
    Case("An image to Anthropic", lambda size: image(size, "to-claude"), size=2_000_000),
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


def measure(binary: Path, case: Case, size: int) -> Cost:
    with contextlib.ExitStack() as stack:
        streams = case.unit == "chunks"
        url = stack.enter_context(streaming(size)) if streams else stack.enter_context(simulated(binary)).base_url
        store = "--data-dir=data"
        if case.redis:
            redis = serving(lambda site: Launch(["redis-server", "--bind", "127.0.0.1", "--port", str(site.port)]))
            store = f"--redis=redis://127.0.0.1:{stack.enter_context(redis).port}"

        def launch(site: Site) -> Launch:
            (site.folder / "wide.toml").write_text(CONFIG.format(url=url))
            return Launch([str(binary), "serve", f"--listen={site.port}", "--config=wide.toml", store])

        servers = [stack.enter_context(serving(launch, core=0)) for _ in range(2 if case.redis else 1)]
        connection = stack.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", servers[0].port)))
        body, numbers = case.body(size).encode(), itertools.count()

        def call() -> None:
            number = next(numbers)
            # Bodies of one length are compared by the loop guard, which a growing conversation is spared.
            connection.request("POST", case.path, body + b" " * (number % 9 * 70), case.headers(size, number))
            reply = connection.getresponse()
            if (answer := reply.read()) and reply.status != 200:
                raise SystemExit(f"{case.label}: {answer[:300]!r}")

        for _ in range(size if case.unit == "pools" else 5):
            call()
        before, end, count = sum(server.cpu_seconds() for server in servers), time.monotonic() + SECONDS, 0
        while count < 5 or time.monotonic() < end:
            call()
            count += 1
        return Cost((sum(server.cpu_seconds() for server in servers) - before) / count, peak_megabytes(servers[0]))


def rows(binary: Path) -> Iterator[Row]:
    for case in CASES:
        shown = case.size // 1000 if case.unit == "KB" else case.size
        sizes = f"{shown:,} and {10 * shown:,} {case.unit}"
        yield case.label, sizes, measure(binary, case, case.size), measure(binary, case, 10 * case.size)
