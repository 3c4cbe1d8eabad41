"""What the benchmarks share."""

from __future__ import annotations

import contextlib
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def conversation(size: int, stream: bool) -> str:
    """Alternating messages of English and code."""
    texts = [(ROOT / "LICENSE").read_text(), (ROOT / "bench/overhead.py").read_text()]
    step = min(size, 2600) - 150
    messages: list[dict[str, str]] = []
    while len(json.dumps(messages)) < size - step:
        turn = len(messages)
        messages.append({"role": ("user", "assistant")[turn % 2], "content": texts[turn % 2][turn * 30 :][:step]})
    return json.dumps({"messages": messages, "stream": stream, "model": "bench"})


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(core: int, port: int, command: list[str]) -> Iterator[int]:
    """Yields the process's id once it listens."""
    with subprocess.Popen(["taskset", "-c", str(core), *command], stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(200):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                    break
                time.sleep(0.05)
            else:
                raise SystemExit(f"{command[0]} did not start")
            yield process.pid
        finally:
            process.kill()
