"""A provider that answers at once, with usage and limit headers: `upstream.py PORT`.

`x-bench: MODE` asks for a stream: `burst` in one write, `split` in a write for each chunk, or `paced`. It is a header,
or text in the body, since some gateways pass no headers on. Anthropic's Messages and Bedrock's Converse are answered
whole, and in other words than chat, so that a caller can tell that its call was translated.
"""

from __future__ import annotations

import asyncio
import json
import re
import sys
from collections.abc import Mapping

MODEL = "gpt-5.4-mini"
CLAUDE = "claude-sonnet-5"
CHUNKS = 200
CHUNK_GAP = 0.005
USAGE = {"prompt_tokens": 250, "completion_tokens": 200, "total_tokens": 450}
QUOTAS = {"requests": 10**9, "tokens": 10**13}
LIMITS: dict[str, object] = {
    f"x-ratelimit-{field}-{name}": value
    for name, limit in QUOTAS.items()
    for field, value in (("limit", limit), ("remaining", limit - 1), ("reset", "1ms"))
}
ANTHROPIC_LIMITS: dict[str, object] = {
    f"anthropic-ratelimit-{name}-{field}": value
    for name, limit in QUOTAS.items()
    for field, value in (("limit", limit), ("remaining", limit - 1))
}


def completion(choices: list[dict[str, object]], **more: object) -> str:
    fields = {"id": "chatcmpl-bench", "object": "chat.completion", "created": 1, "model": MODEL, "choices": choices}
    return json.dumps(fields | more, separators=(",", ":"))


def head(kind: str, framing: str, limits: Mapping[str, object] = LIMITS) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in limits.items())
    return f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\n{framing}\r\n{lines}\r\n".encode()


def whole(answer: str, limits: Mapping[str, object]) -> bytes:
    return head("application/json", f"content-length: {len(answer)}", limits) + answer.encode()


def event(data: str) -> bytes:
    text = f"data: {data}\n\n"
    return f"{len(text):x}\r\n{text}\r\n".encode()


def chunk(delta: dict[str, str], finish_reason: str | None, **more: object) -> bytes:
    choice: dict[str, object] = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return event(completion([choice], object="chat.completion.chunk", **more))


TEXT = "word " * CHUNKS
ANSWER = completion(
    [{"index": 0, "message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}], usage=USAGE
)
TRANSLATED_TEXT = "term " * CHUNKS
ANTHROPIC_ANSWER = json.dumps(
    {"id": "msg_bench", "type": "message", "role": "assistant", "model": CLAUDE, "stop_reason": "end_turn"}
    | {"content": [{"type": "text", "text": TRANSLATED_TEXT}], "usage": {"input_tokens": 250, "output_tokens": 200}}
)
CONVERSE_ANSWER = json.dumps(
    {"output": {"message": {"role": "assistant", "content": [{"text": TRANSLATED_TEXT}]}}, "stopReason": "end_turn"}
    | {"usage": {"inputTokens": 250, "outputTokens": 200, "totalTokens": 450}, "metrics": {"latencyMs": 1}}
)
# By what the request's head must have. A call to Converse that is not signed gets chat's answer, which is wrong.
OTHER_APIS = {
    re.compile(rb"POST /v1/messages"): whole(ANTHROPIC_ANSWER, ANTHROPIC_LIMITS),
    re.compile(rb"POST \S+/converse .*AWS4-HMAC-SHA256", re.DOTALL): whole(CONVERSE_ANSWER, {}),
}
STREAM = [
    head("text/event-stream", "transfer-encoding: chunked"),
    *[chunk({"content": "word "}, None)] * CHUNKS,
    chunk({}, "stop", usage=USAGE) + event("[DONE]") + b"0\r\n\r\n",
]
AT_ONCE = {b"whole": whole(ANSWER, LIMITS), b"burst": b"".join(STREAM)}
MODE = re.compile(rb"x-bench: (\w+)")


async def read_request(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    headers = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"content-length: (\d+)", headers.lower())
    return headers, await reader.readexactly(int(length[1]) if length else 0)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            headers, body = await read_request(reader)
            if other := next((answer for api, answer in OTHER_APIS.items() if api.match(headers)), None):
                writer.write(other)
                continue
            asked = MODE.search(headers.lower()) or MODE.search(body)
            mode = asked[1] if asked else b"whole"
            if mode in AT_ONCE:
                writer.write(AT_ONCE[mode])
                continue
            for part in STREAM:
                if mode == b"paced":
                    await asyncio.sleep(CHUNK_GAP)
                writer.write(part)
                await writer.drain()
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main(port: int) -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", port, limit=1 << 20)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
