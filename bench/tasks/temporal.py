"""Temporal's development server, on loopback. `scripts/setup` installs it."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Iterator

from bench.common.harness import ROOT
from bench.common.peers import Launch
from bench.common.servers import serving


@contextlib.contextmanager
def temporal_address() -> Iterator[str]:
    program = shutil.which("temporal") or str(ROOT / "target/temporal/bin/temporal")
    command = [program, "server", "start-dev", "--headless", "--ip=127.0.0.1"]
    with serving(lambda site: Launch([*command, f"--port={site.port}"]), core=1) as server:
        time.sleep(3)  # it listens before its namespace is ready
        yield f"127.0.0.1:{server.port}"
