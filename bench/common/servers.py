"""Starts a server, holds it to loopback, and reads what all its processes use."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.common.harness import ROOT, free_port
from bench.common.peers import Launch, Site

START_SECONDS = 180
LISTENING, LOOPBACK = "0A", "0100007F"  # as /proc/net/tcp writes them


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    launch: Launch

    @property
    def base_url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    def processes(self) -> Iterator[int]:
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(int(name)) == self.pid:
                    yield int(name)

    def cpu_seconds(self) -> float:
        # The id is clock_getcpuclockid's. That clock counts in nanoseconds, and includes threads that have ended.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.processes())

    def resident_megabytes(self) -> float:
        pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in self.processes())
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20

    def listens_beyond_loopback(self) -> bool:
        files = {os.path.realpath(file) for pid in self.processes() for file in Path(f"/proc/{pid}/fd").iterdir()}
        names = {os.path.basename(file) for file in files}
        rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()[1:]]
        ours = (row for row in rows if row[3] == LISTENING and f"socket:[{row[9]}]" in names)
        return any(not row[1].startswith(LOOPBACK) for row in ours)


def static_upstream(site: Site) -> Launch:
    return Launch([sys.executable, str(ROOT / "bench/common/upstream.py"), str(site.port)])


def accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(
    launcher: Callable[[Site], Launch], upstream: int = 0, core: int | str | None = None, retries: bool = False
) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as log:
        site = Site(Path(scratch), free_port(), upstream, retries)
        launch = launcher(site)
        pinned = [] if core is None else ["taskset", "-c", str(core)]
        # Nothing else is inherited, so that no real key, proxy or collector is picked up.
        environment = {"PATH": os.environ["PATH"], "HOME": scratch, "DO_NOT_TRACK": "1"} | launch.environment
        with subprocess.Popen(
            pinned + launch.command,
            cwd=scratch,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,
        ) as process:
            try:
                deadline = time.monotonic() + START_SECONDS
                while not accepts(site.port):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise SystemExit(f"{launch.command[0]} did not start\n{log.read()}")
                    time.sleep(0.05)
                server = Server(process.pid, site.port, launch)
                if server.listens_beyond_loopback():
                    raise SystemExit(f"{launch.command[0]} listens beyond loopback")
                yield server
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
