"""Runs real coding agents through outages, against strict mock vendors. Run scripts/setup first.

A cell is named CLIENT/TARGET/OUTAGE/VARIANT. In the table, `served` shows who answered each turn: P for the primary and
F for the fallback. Routes have default settings, apart from a short `fallback_after`.
"""

import argparse
import dataclasses
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests" / "agents"))

from cell import run  # noqa: E402
from matrix import GROUPS  # noqa: E402


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target" / "debug" / "tidegate")
    parser.add_argument("--group", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    for name in ("client", "target", "outage"):
        parser.add_argument(f"--{name}", nargs="+", help=f"run only the cells with such a {name}")
    parser.add_argument("--jobs", type=int, default=2, help="sessions at once")
    parser.add_argument("--timeout", type=float, default=30, help="seconds that a session may take")
    parser.add_argument("--save", type=Path, help="a folder for the requests that the mocks received")
    options = parser.parse_args()

    cells = [cell for group in options.group for cell in GROUPS[group]]
    for name in ("client", "target", "outage"):
        if wanted := getattr(options, name):
            cells = [cell for cell in cells if getattr(cell, name) in wanted]
    if not cells:
        parser.error("no cell matches")

    passed = 0
    print(f"{'cell':46} {'result':6} {'served':10} {'cached':>6} {'4xx':>3} {'time':>7}")
    with ThreadPoolExecutor(options.jobs) as pool:
        for result in pool.map(lambda cell: run(cell, options.binary.resolve(), options.timeout), cells):
            passed += not result.faults
            print(
                f"{result.cell!s:46} {'FAIL' if result.faults else 'pass':6} {result.served:10}"
                f" {result.cache_share:6.0%} {len(result.rejections):3} {result.seconds:5.1f} s"
            )
            for line in result.explain().splitlines() if result.faults else result.rejections:
                print(f"    {line}")
            sys.stdout.flush()
            if options.save:
                options.save.mkdir(parents=True, exist_ok=True)
                calls = {name: [dataclasses.asdict(call) for call in each] for name, each in result.calls.items()}
                file = options.save / f"{str(result.cell).replace('/', '_')}.json"
                file.write_text(json.dumps(calls, indent=1, default=list))
    print(f"{passed} of {len(cells)} cells passed.")
    return 0 if passed == len(cells) else 1


if __name__ == "__main__":
    sys.exit(main())
