"""Durable steps a second, beside other engines: `bench/run tasks`. Needs Linux and an idle machine.

A task has ten steps that each add one to a number, and every commit is synced. SQLite files are made under `target`,
and each case on Postgres gets a new server.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from typing import Any

from bench.common.harness import ROOT
from bench.tasks.postgres import postgres_url

PEERS = ["DBOS", "Duroxide", "LangGraph", "Restate"]
OURS = {"Tidegate, Python": False, "Tidegate, Rust": True}
WIDTHS = (1, 100)


def measure(case: str, at_once: int, seconds: float, in_rust: bool = False, on_postgres: bool = False) -> Any:
    program = (
        [str(ROOT / "target/release/examples/tidegate-bench")]
        if in_rust
        else [sys.executable, "-m", "bench.tasks.runners"]
    )
    with postgres_url() if on_postgres else tempfile.TemporaryDirectory(dir=ROOT / "target/bench") as store:
        output = subprocess.check_output([*program, case, str(at_once), str(seconds), store], timeout=600)
    return json.loads(output.splitlines()[-1])


def compare(peers: list[str], seconds: float, round_count: int, *, on_postgres: bool) -> None:
    names = [*peers, *OURS, *([] if on_postgres else ["SQLite"])]
    cases = [(name, width) for name in names for width in WIDTHS]
    rounds = [
        [measure(name, width, seconds, OURS.get(name, False), on_postgres) for name, width in cases]
        for _ in range(round_count)
    ]
    rates = dict(zip(cases, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    title = "Steps a second on Postgres" if on_postgres else "Steps a second"
    print(f"\n| {title} | One task at a time | 100 at a time |\n|---|---|---|")
    for name in names:
        ratios = [rates[name, width] / max(rates[peer, width] for peer in peers) for width in WIDTHS]
        notes = [f" ({ratio:.1f} times the best peer)" if name in OURS else "" for ratio in ratios]
        print(f"| {name} | {rates[name, 1]:,.0f}{notes[0]} | {rates[name, 100]:,.0f}{notes[1]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="length of each run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each case; the median is reported")
    arguments = parser.parse_args()
    subprocess.run(
        ["cargo", "build", "--quiet", "--release", "--locked", "-p", "tidegate-bench", "--example=tidegate-bench"],
        cwd=ROOT,
        check=True,
    )
    duroxide = ["--manifest-path=bench/tasks/duroxide/Cargo.toml", "--target-dir=target/bench/duroxide", "--examples"]
    subprocess.run(["cargo", "build", "--quiet", "--release", "--locked", *duroxide], cwd=ROOT, check=True)
    subprocess.run(["npm", "ci", "--silent", "--ignore-scripts"], cwd=ROOT / "bench/tasks/node", check=True)

    compare(PEERS, arguments.seconds, arguments.rounds, on_postgres=False)
    compare(["DBOS"], arguments.seconds, arguments.rounds, on_postgres=True)

    print("\n| | First 500 of 5,000 steps | Last 500 | 100,000 asleep: peak memory | New threads | Started in |")
    print("|---|---|---|---|---|---|")
    for name, in_rust in OURS.items():
        first, last = map(
            statistics.median, zip(*(measure("long", 1, 0, in_rust) for _ in range(arguments.rounds)), strict=True)
        )
        megabytes, threads, seconds = measure("sleeping", 100, 0, in_rust)
        print(f"| {name} | {first:.0f} µs | {last:.0f} µs | {megabytes:.0f} MB | {threads:.0f} | {seconds:.0f} s |")


if __name__ == "__main__":
    main()
