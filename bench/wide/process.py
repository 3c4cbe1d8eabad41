"""The CPU and peak memory of a program, run on one core in a folder of its own."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.common.harness import ROOT
from bench.wide.servers import Cost

NO_PROVIDER = "http://127.0.0.1:9"


def python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]


@contextlib.contextmanager
def measured() -> Iterator[None]:
    """Marks the part of a program whose CPU counts, so that its imports do not hide how the rest grows."""
    before = time.process_time()
    yield
    print(f"measured {time.process_time() - before}")


def cost_of(command: list[str], url: str = NO_PROVIDER, files: dict[str, str] | None = None, times: int = 1) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (files or {}).items():
            Path(folder, name).write_text(text, encoding="utf-8")
        environment = {"HOME": folder, "OPENAI_BASE_URL": url, "OPENAI_API_KEY": "key", "PATH": os.environ["PATH"]}
        environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", str(ROOT))
        # `time` is a small parent. A child of this process would report this one's memory as its own peak.
        timed = ["/usr/bin/time", "--format=%U %S %M", "taskset", "-c", "0", *command]
        done = subprocess.run(timed, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    user, system, kilobytes = map(float, done.stderr.split()[-3:])
    part = re.search(r"^measured (\S+)", done.stdout, re.MULTILINE)
    return Cost((float(part[1]) if part else user + system) / times, kilobytes / 1024)
