"""A provider that answers at once, with usage and limit headers: `upstream.py PORT`."""

from __future__ import annotations

import asyncio
import json
import re
import sys

CHUNKS = 200
CHUNK_GAP = 0.005
USAGE = {"prompt_tokens": 250, "completion_tokens": 200, "total_tokens": 450}
LIMITS = "".join(
    f"x-ratelimit-limit-{name}: {limit}\r\nx-ratelimit-remaining-{name}: {limit - 1}\r\n"
    f"x-ratelimit-reset-{name}: 1ms\r\n"
    for name, limit in (("requests", 10**9), ("tokens", 10**13))
)


def completion(choices: list[dict[str, object]], **more: object) -> str:
    fields = {"id": "chatcmpl-bench", "object": "chat.completion", "created": 1, "model": "bench", "choices": choices}
    return json.dumps(fields | more, separators=(",", ":"))


def head(kind: str, framing: str) -> bytes:
    return f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\n{framing}\r\n{LIMITS}\r\n".encode()


def event(data: str) -> bytes:
    text = f"data: {data}\n\n"
    return f"{len(text):x}\r\n{text}\r\n".encode()


ANSWER = completion(
    [{"index": 0, "message": {"role": "assistant", "content": "word " * 200}, "finish_reason": "stop"}], usage=USAGE
)
WHOLE = head("application/json", f"content-length: {len(ANSWER)}") + ANSWER.encode()
STREAM = [
    head("text/event-stream", "transfer-encoding: chunked"),
    *[event(completion([{"index": 0, "delta": {"content": "word "}, "finish_reason": None}]))] * CHUNKS,
    event(completion([{"index": 0, "delta": {}, "finish_reason": "stop"}], usage=USAGE))
    + event("[DONE]")
    + b"0\r\n\r\n",
]


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = re.search(rb"content-length: (\d+)", headers)
            await reader.readexactly(int(length[1]) if length else 0)
            if b"x-bench: paced" in headers:
                for part in STREAM:
                    writer.write(part)
                    await writer.drain()
                    await asyncio.sleep(CHUNK_GAP)
            else:
                writer.write(b"".join(STREAM) if b"x-bench: burst" in headers else WHOLE)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main(port: int) -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", port, limit=1 << 20)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
