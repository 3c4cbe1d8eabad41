"""Every feature through its interfaces, at one size and at ten times that: `bench/run wide [PART ...]`.

It looks for whatever is out of line, or grows faster than its input. Each measurement has its own process.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from bench.common.harness import release_binary, stop_on_signals
from bench.wide import adapters, calls, journals, listings, programs
from bench.wide.servers import Cost, Options

PARTS = {part.__name__.rpartition(".")[2]: part.rows for part in (calls, listings, programs, journals, adapters)}
MOST_GROWTH = 11


def middle(costs: Iterable[Cost]) -> Cost:
    seconds, megabytes = zip(*costs, strict=True)
    return Cost(median(seconds), median(megabytes))


def cells(small: float, large: float, form: str) -> str:
    """Both figures and their ratio, which is bold if it is over the goal."""
    bold = "**" * (large / small > MOST_GROWTH)
    return f"{form.format(small)} | {form.format(large)} | {bold}{large / small:.1f}{bold}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run wide", description=__doc__)
    parser.add_argument("--binary", type=Path, help="a release build of the command [default: build one]")
    parser.add_argument("--rust-calls", type=Path, help="a release build of the example `calls` [default: build one]")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each row; the median is reported")
    parser.add_argument("--seconds", type=float, default=0.7, help="length of each measurement of the gateway's calls")
    parser.add_argument(
        "--rows", nargs="+", default=[""], metavar="TEXT", help="only rows whose label has one of these"
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} [default: all]")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    stop_on_signals()
    options = Options(release_binary(arguments.binary), arguments.rust_calls, arguments.seconds, arguments.rows)
    print("| | Sizes | Time | at ten times | Growth | Peak memory | at ten times | Growth |\n" + "|---" * 8 + "|")
    for name in arguments.parts or PARTS:
        for runs in zip(*(PARTS[name](options) for _ in range(arguments.rounds)), strict=True):
            small, large = middle(run.small for run in runs), middle(run.large for run in runs)
            times = cells(small.seconds * 1000, large.seconds * 1000, "{:,.2f} ms")
            memory = cells(small.megabytes, large.megabytes, "{:,.0f} MB")
            print(f"| {runs[0].label} | {runs[0].sizes} | {times} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
