"""What the parts of the wide benchmark share."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple, TypeAlias

from bench.common.peers import Launch
from bench.common.servers import Server, serving


class Cost(NamedTuple):
    seconds: float
    megabytes: float


Row: TypeAlias = tuple[str, str, Cost, Cost]


def simulated(binary: Path) -> contextlib.AbstractContextManager[Server]:
    flags = ["--latency=0", "--rpm=1000000000", "--tpm=1000000000000"]
    return serving(lambda site: Launch([str(binary), "sim", f"--listen={site.port}", *flags]), core=1)


@contextlib.contextmanager
def streaming(chunks: int) -> Iterator[str]:
    """A provider of chat streams, and its URL. The simulator's have only a few chunks, however long they are."""
    word = b'data: {"id":"chatcmpl-1","model":"m","choices":[{"index":0,"delta":{"content":"word "}}]}\n\n'
    stream = word * chunks + b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
    head = f"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: {len(stream)}\r\n\r\n"

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["content-length"]))
            self.wfile.write(head.encode() + stream)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def peak_megabytes(server: Server) -> float:
    return int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
