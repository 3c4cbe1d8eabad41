"""What the benchmarks share."""

from __future__ import annotations

import contextlib
import functools
import json
import random
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# The licence supplies the English. Nothing here comes from a file that changes, so runs stay comparable.
CODE = r"""
def parse(line: str) -> dict[str, float]:
	# Splits `name="value"` pairs, as in C:\logs\2024-03-17.txt
	pairs = re.findall(r'(\w+)="([^"]*)"', line.rstrip("\r\n"))
	return {name: float(value) * 1.0e-3 for name, value in pairs if name not in ("id", "ts")}

{"status": 404, "path": "/v2/orders/81273?expand=items", "tags": ["eu-west", "retry"], "took_ms": 12.75}
"""
ABROAD = "Zoë’s café — “naïve” über 20 €, привет, 你好世界 🙂\n"


@functools.cache
def texts() -> tuple[str, str]:
    paragraphs = [" ".join(paragraph.split()) for paragraph in (ROOT / "LICENSE").read_text().split("\n\n")]
    english = "".join(f"{text}\n\n{ABROAD if index % 3 == 0 else ''}" for index, text in enumerate(paragraphs))
    return english, (CODE * 2 + ABROAD) * 12


def messages(size: int, seed: int = 0) -> list[dict[str, str]]:
    """About `size` bytes of JSON: turns of English and code, with escapes and some text that is not ASCII."""
    draw = random.Random(seed)
    turns: list[dict[str, str]] = []
    while size > 0:
        text, length = texts()[len(turns) % 2], min(draw.randint(1200, 3600), size)
        start = draw.randrange(len(text) - length)
        turns.append({"role": ("user", "assistant")[len(turns) % 2], "content": text[start : start + length]})
        size -= len(compact(turns[-1]).encode())
    turns[-1]["role"] = "user"
    return turns


def compact(body: object) -> str:
    """JSON as the OpenAI SDK writes it."""
    return json.dumps(body, ensure_ascii=False, separators=(",", ":"))


def conversation(size: int, stream: bool) -> str:
    return compact({"messages": messages(size), "stream": stream, "model": "bench"})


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
