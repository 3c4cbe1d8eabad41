"""What the parts of the wide benchmark share."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from bench.common.peers import Launch
from bench.common.servers import Server, serving
from bench.common.upstream import head


class Cost(NamedTuple):
    seconds: float
    megabytes: float


class Row(NamedTuple):
    label: str
    sizes: str
    small: Cost
    large: Cost

    @staticmethod
    def of(label: str, size: int, unit: str, measure: Callable[[int], Cost]) -> Row:
        """With the unit "KB", `size` is in bytes."""
        shown = size // 1000 if unit == "KB" else size
        return Row(label, f"{shown:,} and {10 * shown:,} {unit}", measure(size), measure(10 * size))


class Options(NamedTuple):
    binary: Path
    rust_calls: Path | None
    seconds: float
    labels: list[str]

    def wants(self, label: str) -> bool:
        return any(part.lower() in label.lower() for part in self.labels)


def simulated(binary: Path) -> contextlib.AbstractContextManager[Server]:
    flags = ["--latency=0", "--rpm=1000000000", "--tpm=1000000000000"]
    return serving(lambda site: Launch([str(binary), "sim", f"--listen={site.port}", *flags]), core=1)


def streaming(chunks: int) -> contextlib.AbstractContextManager[str]:
    """A provider of chat streams. The simulator's have only a few chunks, however long they are."""
    word = b'data: {"id":"chatcmpl-1","model":"m","choices":[{"index":0,"delta":{"content":"word "}}]}\n\n'
    stream = word * chunks + b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
    return answering("text/event-stream", lambda request: stream)


@contextlib.contextmanager
def answering(kind: str, answer: Callable[[bytes], bytes]) -> Iterator[str]:
    """A provider on a thread of this process, and its URL."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            body = answer(self.rfile.read(int(self.headers["content-length"])))
            self.wfile.write(head(kind, f"content-length: {len(body)}", {}) + body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def peak_megabytes(server: Server) -> float:
    return int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
