"""A Postgres server with its default settings, on loopback."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.common.harness import ROOT, free_port


@contextlib.contextmanager
def postgres_url() -> Iterator[str]:
    """Starts a new server, and yields the URL of its database."""
    found = [shutil.which("pg_ctl"), *Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")]
    pg_ctl = next(filter(None, found), ROOT / "target/postgres/bin/pg_ctl")
    # Postgres refuses to run as root.
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()
    # /tmp may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:

        def control(*words: str) -> None:
            subprocess.run([pg_ctl, "--silent", "-D", "data", *words], cwd=folder, user=user, check=True)

        if user:
            shutil.chown(folder, user)
        control("init", "-o", "--auth=trust --username=bench -E UTF8 --locale=C")
        control("start", "-l", "log", "-o", f"-p {port} -h 127.0.0.1 -k ''")
        try:
            yield f"postgresql://bench@127.0.0.1:{port}/postgres"
        finally:
            control("stop", "-m", "immediate")
