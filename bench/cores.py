"""What a second core adds to throughput: `bench/run cores`. Needs Linux and two cores.

wrk and the upstream run on the same two cores as the gateway. So the gain is less than with a core to spare, most of
all where the gateway's share of the work is small.
"""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench.common.harness import release_binary, stop_on_signals, table
from bench.common.peers import OURS, Gateway, install_wrk, nginx, nginx_upstream, tidegates
from bench.common.servers import serving
from bench.gateways.cases import CASES
from bench.gateways.wrk import Load, Run, write_scripts

ONE, BOTH = "0", "0,1"
# nginx cannot translate, so it relays the same conversation as it is.
ROWS = [(OURS, "1kb"), ("nginx", "1kb"), (OURS, "agent"), ("nginx", "agent"), (OURS, "translated-agent")]


def cells(runs: list[Run]) -> tuple[float, list[str]]:
    rate = median(run.answers / run.seconds for run in runs)
    cpu, busy = median(run.cpu_microseconds for run in runs), median(run.cpu_seconds / run.seconds for run in runs)
    return rate, [f"{rate:,.0f}", f"{cpu:,.0f} µs", f"{busy:.2f}"]


def rows(binary: Path, seconds: float, rounds: int) -> Iterator[list[str]]:
    tidegate, _ = tidegates(binary)  # starts a thread for each core that it may use
    pairs: dict[str, tuple[Gateway, Gateway]] = {OURS: (tidegate, tidegate), "nginx": (nginx(), nginx(workers=2))}
    for name, case in ROWS:
        with contextlib.ExitStack() as stack:
            scripts = write_scripts(CASES[case], Path(stack.enter_context(tempfile.TemporaryDirectory()), case))
            upstream = stack.enter_context(serving(nginx_upstream, core=BOTH))
            loads = []
            for gateway, cores in zip(pairs[name], (ONE, BOTH), strict=True):
                server = stack.enter_context(serving(gateway.launch, upstream.port, cores))
                loads.append(Load(name, server, CASES[case], scripts, BOTH))
                loads[-1].run(seconds / 3)
            runs = [[load.run(seconds) for load in loads] for _ in range(rounds)]
        (slow, one), (fast, two) = (cells(list(column)) for column in zip(*runs, strict=True))
        yield [CASES[case].label, name, *one, *two, f"{fast / slow:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run cores", description=__doc__)
    parser.add_argument("--binary", type=Path, help="a tidegate to measure, in place of a new release build")
    parser.add_argument("--seconds", type=float, default=2, help="length of each run of wrk")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each case; the median is reported")
    arguments = parser.parse_args()
    stop_on_signals()
    install_wrk()
    head = ["", "Gateway"]
    for cores in ("one core", "two cores"):
        head += [f"Requests a second on {cores}", "CPU per request", "Cores kept busy"]
    print(table([*head, "Two ÷ one"], rows(release_binary(arguments.binary), arguments.seconds, arguments.rounds)))


if __name__ == "__main__":
    main()
