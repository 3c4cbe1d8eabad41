"""Tidegate beside other gateways: `bench/run gateways`. Needs Linux, two cores and npm. All traffic stays on loopback.

A run with every peer and case, at full length, rewrites its parts of docs/benchmarks.md. Any other only prints.
"""

from __future__ import annotations

import argparse
import asyncio
import dataclasses
from pathlib import Path

from bench.common.harness import release_binary, stop_on_signals
from bench.common.peers import BASELINE, PEERS, tidegates
from bench.gateways import fleet, overhead
from bench.gateways.cases import CASES
from bench.gateways.chart import chart
from bench.gateways.report import PAGE, cpu_table, fleet_table, latency_table, ratio_table, rewrite

SECONDS, ROUNDS = 1.5, 3


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run gateways", description=__doc__)
    parser.add_argument("--binary", type=Path, help="a tidegate to measure, in place of a new release build")
    parser.add_argument("--baseline", type=Path, help="an earlier build, to compare translated calls with")
    parser.add_argument("--only", choices=["overhead", "fleet"])
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="length of each run of wrk")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="runs of each case; the median is reported")
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    stop_on_signals()
    binary = release_binary(arguments.binary)
    peers = [install() for name, install in PEERS.items() if name in arguments.peers]
    cases = [case for case in CASES if case in arguments.cases]
    configured, bare = tidegates(binary)
    full = len(peers) == len(PEERS) and len(cases) == len(CASES)
    full = full and arguments.seconds >= SECONDS and arguments.rounds >= ROUNDS

    if arguments.only != "fleet":
        gateways = [configured, bare, *peers]
        if arguments.baseline:
            gateways.append(dataclasses.replace(tidegates(arguments.baseline.resolve())[0], name=BASELINE))
        results = overhead.measure(gateways, cases, arguments.seconds, arguments.rounds)
        costs = cpu_table(results, {peer.name: peer.version for peer in peers})
        tables = "\n\n".join(filter(None, [costs, ratio_table(results), latency_table(results)]))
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
