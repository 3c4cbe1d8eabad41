"""Every feature through its interfaces, at one size and at ten times that: `bench/run wide [NAME ...]`.

It looks for whatever is out of line, or grows faster than its input. Each measurement has its own process.
"""

from __future__ import annotations

import argparse
import subprocess
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from bench.common.harness import ROOT
from bench.wide import calls, listings, programs
from bench.wide.servers import Cost


def middle(costs: Iterable[Cost]) -> Cost:
    seconds, megabytes = zip(*((cost.seconds, cost.megabytes) for cost in costs), strict=True)
    return Cost(median(seconds), median(megabytes))


def main() -> None:
    parts = {"calls": calls.rows, "listings": listings.rows, "programs": programs.rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="a release build of the command [default: build one]")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each row; the median is reported")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(parts)} [default: all]")
    arguments = parser.parse_args()
    if not arguments.binary:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    binary = (arguments.binary or ROOT / "target/release/tidegate").resolve()
    print("| | Sizes | Time | at ten times | Growth | Peak memory | at ten times |\n|---|---|---|---|---|---|---|")
    for name in arguments.names or parts:
        for runs in zip(*(parts[name](binary) for _ in range(arguments.rounds)), strict=True):
            label, sizes = runs[0][:2]
            small, large = middle(run[2] for run in runs), middle(run[3] for run in runs)
            times = " | ".join(f"{cost.seconds * 1000:,.2f} ms" for cost in (small, large))
            memory = " | ".join(f"{cost.megabytes:,.0f} MB" for cost in (small, large))
            print(f"| {label} | {sizes} | {times} | {large.seconds / small.seconds:.1f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
