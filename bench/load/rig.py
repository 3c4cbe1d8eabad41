"""A gateway, a provider and callers that are cheap enough to hold thousands of connections."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import itertools
import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.common.harness import ROOT, free_port

KB, MB = 1 << 10, 1 << 20
PROVIDER = "[providers.main]\nkind = 'openai'\n"
USAGE = {"prompt_tokens": 250, "completion_tokens": 20, "total_tokens": 270}
NUMBERS = itertools.count()

Headers = dict[str, str]


def completion(choice: dict[str, object], **more: object) -> bytes:
    return json.dumps({"id": "chatcmpl-load", "model": "load", "choices": [{"index": 0} | choice]} | more).encode()


def event(data: bytes) -> bytes:
    return b"%x\r\ndata: %s\n\n\r\n" % (len(data) + 8, data)


ANSWER = completion({"message": {"role": "assistant", "content": "word " * 20}, "finish_reason": "stop"}, usage=USAGE)
WHOLE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(ANSWER), ANSWER)
OPENING = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
WORD = event(completion({"delta": {"content": "word "}}))
PAGE = event(completion({"delta": {"content": "word " * 200}}))
ENDING = event(completion({"delta": {}, "finish_reason": "stop"}, usage=USAGE)) + event(b"[DONE]") + b"0\r\n\r\n"


class Provider:
    """Answers at once while its gate is open. `x-megabytes` asks for a stream of that size."""

    def __init__(self) -> None:
        self.gate = asyncio.Event()
        self.gate.set()
        self.answered = self.streaming = 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                if b'"stream": true' in await reader.readexactly(number(head, b"content-length")):
                    await self.stream(writer, number(head, b"x-megabytes"), b"x-lingers" in head)
                else:
                    await self.gate.wait()
                    writer.write(WHOLE)
                self.answered += 1

    async def stream(self, writer: asyncio.StreamWriter, megabytes: int, lingers: bool) -> None:
        self.streaming += 1
        try:
            writer.write(OPENING + WORD)
            await (asyncio.sleep(1) if lingers else self.gate.wait())
            for _ in range(megabytes * MB // (64 * len(PAGE))):
                writer.write(PAGE * 64)
                await writer.drain()
            writer.write(WORD * 20 + ENDING)
            await writer.drain()
        finally:
            self.streaming -= 1


def number(head: bytes, name: bytes) -> int:
    found = re.search(name + rb": (\d+)", head, re.IGNORECASE)
    return int(found[1]) if found else 0


def post(length: int, headers: Headers) -> bytes:
    lines = {"host": "127.0.0.1", "authorization": "Bearer load", "content-length": str(length)} | headers
    return "\r\n".join(["POST /v1/chat/completions HTTP/1.1", *map(": ".join, lines.items()), "", ""]).encode()


def chat(headers: Headers | None = None, size: int = KB, stream: bool = False) -> bytes:
    """No two are alike, or the loop guard would stop their agent."""
    text = f"Question {next(NUMBERS)}. " + "When is high water? " * (size // 20)
    fields = {"model": "load", "stream": stream, "max_tokens": 100}
    body = json.dumps(fields | {"messages": [{"role": "user", "content": text[: size - 100]}]}).encode().ljust(size)
    return post(len(body), headers or {}) + body


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def ask(self, request: bytes, pause_per_megabyte: float = 0) -> tuple[int, bytes]:
        """The status and the body, or a stream's last 4 KB."""
        self.writer.write(request)
        head = await self.reader.readuntil(b"\r\n\r\n")
        if b"chunked" not in head:
            return int(head[9:12]), await self.reader.readexactly(number(head, b"content-length"))
        tail = b""
        while not tail.endswith(b"\r\n0\r\n\r\n") and (data := await self.reader.read(64 * KB)):
            tail = (tail + data)[-4 * KB :]
            await asyncio.sleep(pause_per_megabyte * len(data) / MB)
        return int(head[9:12]), tail

    async def is_answered(self, request: bytes, pause_per_megabyte: float = 0) -> bool:
        status, body = await self.ask(request, pause_per_megabyte)
        return status == 200 and b'"finish_reason": "stop"' in body

    def close(self) -> None:
        self.writer.transport.abort()


class Rig:
    """A gateway, the provider behind it, and the connections that have been made to it."""

    def __init__(self, pid: int, port: int, provider: Provider, data_dir: Path) -> None:
        self.pid, self.port, self.provider, self.data_dir = pid, port, provider, data_dir
        self.kept: list[Connection] = []

    async def connect(self) -> Connection:
        return Connection(*await asyncio.open_connection("127.0.0.1", self.port))

    async def crowd(self, count: int) -> list[Connection]:
        """Connections that stay open until the rig closes."""
        self.kept += [await self.connect() for _ in range(count)]
        return self.kept[-count:]

    async def admin(self, path: str) -> Any:
        with contextlib.closing(await self.connect()) as connection:
            _, body = await connection.ask(f"GET /tidegate/v1/{path} HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n".encode())
        return json.loads(body)

    async def count(self, *counters: str) -> int:
        status = await self.admin("status?limit=0")
        return sum(int(status[counter]) for counter in counters)

    async def until_open(self, calls: int) -> None:
        async with asyncio.timeout(120):
            while await self.count("waiting", "in_flight") < calls:
                await asyncio.sleep(0.2)

    async def warm_up(self) -> None:
        """So that what is set up once, and a new pool's slow start, are in no figure."""
        (connection,) = await self.crowd(1)
        for call in range(50):
            assert await connection.is_answered(chat(stream=call % 2 == 0))
        await asyncio.sleep(0.7)

    def memory(self, field: str = "VmRSS") -> int:
        return int(Path(f"/proc/{self.pid}/status").read_text().split(f"{field}:")[1].split()[0]) * KB

    def cpu(self) -> float:
        # The clock id that clock_getcpuclockid(3) gives. /proc counts only in hundredths of a second.
        return time.clock_gettime(~self.pid << 3 | 2)

    def holds(self, connections: list[Connection]) -> int:
        """How many of them the gateway has not closed."""
        ports = {connection.writer.get_extra_info("sockname")[1] for connection in connections}
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        established = [(int(row[1][-4:], 16), int(row[2][-4:], 16)) for row in rows if row[3] == "01"]
        return len({theirs for ours, theirs in established if ours == self.port} & ports)


@contextlib.asynccontextmanager
async def gateway(binary: Path, config: str = PROVIDER) -> AsyncIterator[Rig]:
    provider, port = Provider(), free_port()
    server = await asyncio.start_server(provider.serve, "127.0.0.1", 0, backlog=4096)
    with contextlib.closing(server), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "load.toml").write_text(config)
        command = [str(binary), "serve", f"--config={folder}/load.toml", f"--data-dir={folder}/data"]
        command += [f"--listen=127.0.0.1:{port}", f"--upstream=http://127.0.0.1:{server.sockets[0].getsockname()[1]}"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            rig = Rig(process.pid, port, provider, folder / "data")
            try:
                while not listens(port):
                    assert process.poll() is None, f"{binary} did not start"
                    await asyncio.sleep(0.05)
                await rig.warm_up()
                yield rig
            finally:
                process.kill()
                provider.gate.set()
                for connection in rig.kept:
                    connection.close()


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def parser_with_binary(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/tidegate")
    return parser
