"""What a gateway adds to a call. Each is pinned to one core, and wrk and the upstream share another."""

from __future__ import annotations

import contextlib
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from bench.common.peers import Gateway, install_wrk
from bench.common.servers import serving, static_upstream
from bench.gateways.cases import CASES
from bench.gateways.wrk import Load, write_scripts

GATEWAY_CORE, LOAD_CORE = 0, 1
DIRECT = "direct"
TIMED = {"1kb": "1 KB", "100kb": "100 KB"}  # the cases whose latency is measured


@dataclass(frozen=True)
class Overhead:
    """Times are microseconds, by the name of the case. A case that the gateway did not run is left out."""

    cpu: dict[str, float]
    added_p50: dict[str, float]
    added_p99: dict[str, float]
    idle_megabytes: float


def measure(gateways: list[Gateway], cases: list[str], seconds: float, rounds: int) -> dict[str, Overhead]:
    install_wrk()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        upstream = stack.enter_context(serving(static_upstream, core=LOAD_CORE))
        servers = {
            gateway.name: stack.enter_context(serving(gateway.launch, upstream.port, GATEWAY_CORE))
            for gateway in gateways
        }
        time.sleep(1.5)  # some go on starting after they listen
        idle = {name: server.resident_megabytes() for name, server in servers.items()}
        print("process ids:", {name: server.pid for name, server in servers.items()}, file=sys.stderr)

        loads: dict[str, dict[str, Load]] = {}
        direct: dict[str, Load] = {}
        for case in cases:
            setup = CASES[case], write_scripts(CASES[case], folder / case), LOAD_CORE
            loads[case] = {name: Load(name, servers[name], *setup) for name in servers if name in CASES[case].gateways}
            for load in loads[case].values():
                load.run(seconds / 3)  # warms pools and compilers
            if case in TIMED:
                direct[case] = Load(DIRECT, upstream, *setup)

        cpu: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        latencies: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for number in range(1, rounds + 1):
            for case in cases:
                for name, load in loads[case].items():
                    cpu[name][case].append(load.run(seconds).cpu_microseconds)
                costs = "; ".join(f"{name} {cpu[name][case][-1]:,.0f}" for name in loads[case])
                print(f"round {number}, {CASES[case].label}, µs: {costs}", file=sys.stderr)
            for case in direct:
                for name, load in (loads[case] | {DIRECT: direct[case]}).items():
                    latencies[name][case] += load.run(seconds / 2, 1).latencies

    def added(name: str, percentile: int) -> dict[str, float]:
        def of(samples: list[float]) -> float:
            return sorted(samples)[len(samples) * percentile // 100]

        return {case: of(samples) - of(latencies[DIRECT][case]) for case, samples in latencies[name].items()}

    def medians(name: str) -> dict[str, float]:
        return {case: statistics.median(costs) for case, costs in cpu[name].items()}

    return {name: Overhead(medians(name), added(name, 50), added(name, 99), idle[name]) for name in servers}
