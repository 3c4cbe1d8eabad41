"""What the benchmarks share."""

from __future__ import annotations

import contextlib
import json
import signal
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def compact(body: object) -> str:
    """JSON as the OpenAI SDK writes it."""
    return json.dumps(body, ensure_ascii=False, separators=(",", ":"))


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [" ".join(f"| {' | '.join(row)} |".split()) for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def against(figure: str, value: float, goal: float | None) -> str:
    return figure if goal is None else f"{figure} (goal {goal}{', **missed**' * (value > goal)})"


def release_binary(given: Path | None) -> Path:
    """The command that was given, or else a new release build."""
    if not given:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    return (given or ROOT / "target/release/tidegate").resolve()


def stop_on_signals() -> None:
    """Servers are in process groups of their own, so only this process can stop them."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)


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
