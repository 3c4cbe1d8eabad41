"""Durable steps a second, beside DBOS, LangGraph and Restate: `bench/run tasks`. Needs Linux and an idle machine.

A task has ten steps that each add one to a number, and every commit is synced. Stores are made under `target`.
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

PEERS = ["DBOS", "LangGraph", "Restate"]
OURS = {"Tidegate, Python": False, "Tidegate, Rust": True}
WIDTHS = (1, 100)


def measure(case: str, at_once: int, seconds: float, in_rust: bool = False) -> Any:
    program = (
        [str(ROOT / "target/release/examples/tidegate-bench")]
        if in_rust
        else [sys.executable, "-m", "bench.tasks.runners"]
    )
    with tempfile.TemporaryDirectory(dir=ROOT / "target/bench") as folder:
        output = subprocess.check_output([*program, case, str(at_once), str(seconds), folder], timeout=600)
    return json.loads(output.splitlines()[-1])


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
    subprocess.run(["npm", "ci", "--silent", "--ignore-scripts"], cwd=ROOT / "bench/tasks/node", check=True)

    cases = [(name, width) for name in [*PEERS, *OURS, "SQLite"] for width in WIDTHS]
    rounds = [
        [measure(name, width, arguments.seconds, OURS.get(name, False)) for name, width in cases]
        for _ in range(arguments.rounds)
    ]
    rates = dict(zip(cases, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print("| Steps a second | One task at a time | 100 at a time |\n|---|---|---|")
    for name in [*PEERS, *OURS, "SQLite"]:
        ratios = [rates[name, width] / max(rates[peer, width] for peer in PEERS) for width in WIDTHS]
        notes = [f" ({ratio:.1f} times the best peer)" if name in OURS else "" for ratio in ratios]
        print(f"| {name} | {rates[name, 1]:,.0f}{notes[0]} | {rates[name, 100]:,.0f}{notes[1]} |", flush=True)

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
