"""Tidegate beside other gateways: `bench/run gateways`. Needs Linux, two cores and npm. All traffic stays on loopback.

A run with every peer and case, at full length, rewrites its parts of docs/benchmarks.md. Any other only prints.
"""

from __future__ import annotations

import argparse
import asyncio
import signal
import subprocess
from pathlib import Path

from bench.common.harness import ROOT
from bench.common.peers import PEERS, tidegates
from bench.gateways import fleet, overhead
from bench.gateways.chart import chart
from bench.gateways.overhead import CASES
from bench.gateways.report import PAGE, cpu_table, fleet_table, latency_table, rewrite

SECONDS, ROUNDS = 2.0, 5


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run gateways", description=__doc__)
    parser.add_argument("--binary", type=Path, help="a tidegate to measure, in place of a new release build")
    parser.add_argument("--only", choices=["overhead", "fleet"])
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="length of each run of wrk")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="runs of each case; the median is reported")
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    # The servers are in process groups of their own, so only this process can stop them.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    if not arguments.binary:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    binary = (arguments.binary or ROOT / "target/release/tidegate").resolve()
    peers = [install() for name, install in PEERS.items() if name in arguments.peers]
    cases = [case for case in CASES if case in arguments.cases]
    configured, bare = tidegates(binary)
    full = len(peers) == len(PEERS) and len(cases) == len(CASES)
    full = full and arguments.seconds >= SECONDS and arguments.rounds >= ROUNDS

    if arguments.only != "fleet":
        results = overhead.measure([configured, bare, *peers], cases, arguments.seconds, arguments.rounds)
        tables = f"{cpu_table(results, {peer.name: peer.version for peer in peers})}\n\n{latency_table(results)}"
        print(tables, end="\n\n", flush=True)
        if full:
            picture = PAGE.with_suffix(".svg")
            picture.write_text(chart(results))
            rewrite("overhead", f"![CPU per request, as in the table below]({picture.name})\n\n{tables}")
    if arguments.only != "overhead":
        outcomes = fleet_table(asyncio.run(fleet.measure(binary, [*peers, bare])))
        print(outcomes)
        if full:
            rewrite("fleet", outcomes)


if __name__ == "__main__":
    main()
