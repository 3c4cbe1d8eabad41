"""Times `tidegate usage` on a ledger of 13 months, in SQLite and in Redis: `bench/run usage`. Stays on loopback."""

from __future__ import annotations

import argparse
import csv
import re
import statistics
import subprocess
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from bench.common.harness import ROOT, free_port, running

RELEASE = ROOT / "target" / "release"
LAST_MONTH = f"{datetime.now(UTC).replace(day=1) - timedelta(days=1):%Y-%m}"
REPORTS = [
    "--by month,team,key",
    "--by hour",
    "--by day,team,model",
    "--by agent",
    "--by month,team,key,agent,model",
    "--by day --agent agent-7",
    "--by day,agent --limit 10",
    f"--by day,team,key,agent,model --since {LAST_MONTH} --until {LAST_MONTH}",
    "--by day,team,key,agent,model",
]


def measure(flag: str, store: str, calls: int, agents: int) -> None:
    total = int(subprocess.check_output([RELEASE / "examples" / "fill-ledger", store, str(calls), str(agents)]))
    for report in REPORTS:
        command = [str(RELEASE / "tidegate"), "usage", flag, store, "--format", "csv", *report.split()]
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            seconds.append(time.perf_counter() - began)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            costs = [int(row[-2].replace(".", "")) for row in csv.reader(process.stdout or []) if row[-2] != "usd"]
        assert sum(costs) == total or "--since" in report or "--agent" in report
        print(f"| `{report}` | {len(costs):,} | {statistics.median(seconds):.2f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000_000)
    parser.add_argument("--agents", type=int, default=10_000)
    arguments = parser.parse_args()
    build = ["cargo", "build", "--quiet", "--release", "-p", "tidegate-cli", "-p", "tidegate-bench"]
    subprocess.run([*build, "--bin", "tidegate", "--example", "fill-ledger"], cwd=ROOT, check=True)

    with tempfile.TemporaryDirectory() as folder:
        measure("--data-dir", folder, arguments.calls, arguments.agents)
        print(f"SQLite: {sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6:.0f} MB on disk")
    port = free_port()
    with running(
        1, port, ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--logfile", "/dev/null"]
    ):
        measure("--redis", f"redis://127.0.0.1:{port}", arguments.calls, arguments.agents)
        info = subprocess.check_output(["redis-cli", "-p", str(port), "info", "memory"], text=True)
        [used] = re.findall(r"used_memory:(\d+)", info)
        print(f"Redis: {int(used) / 1e6:.0f} MB of memory")


main()
