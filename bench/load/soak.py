"""Whether memory and disk level off when no name or key is ever seen twice: `python3 -m bench.load.soak`. Needs Linux.

At the default rate, the tables in memory reach their caps within five minutes, and those on disk within nine.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from bench.load.rig import MB, PROVIDER, Rig, chat, gateway, parser_with_binary

CALLERS = 32
MOST_GROWTH = 0.05
BUDGETS = "".join(f"[[budgets]]\nscope = '{scope}'\nperiod = 'month'\nusd = 1\n" for scope in ("agent", "task"))
CONFIG = f"{PROVIDER}{BUDGETS}[prices.load]\ninput = 1\noutput = 4\n"
DASHBOARD = ["status?history=true", "guards?limit=4", "budgets", "inbox", "agents", "calls"]


async def keep_calling(rig: Rig, numbers: Iterator[int], began: float, rate: float, outcomes: Counter[str]) -> None:
    """A third of the calls stream, a quarter have an idempotency key, and one in fifty hangs up."""
    with contextlib.closing(await rig.connect()) as connection:
        for n in numbers:
            await asyncio.sleep(began + n / rate - time.monotonic())
            headers = {"x-tidegate-agent": f"agent-{n}", "x-tidegate-task": f"task-{n}"}
            headers |= {"authorization": f"Bearer key-{n}"} | ({"idempotency-key": f"once-{n}"} if n % 4 == 0 else {})
            if n % 50 == 0:
                with contextlib.closing(await rig.connect()) as brief:
                    brief.writer.write(chat(headers | {"x-lingers": "true"}, stream=True))
                    await brief.reader.readuntil(b"\r\n\r\n")
                outcomes["aborted"] += 1
            else:
                answered = await connection.is_answered(chat(headers, stream=n % 3 == 0))
                outcomes["answered" if answered else "failed"] += 1


async def keep_polling(rig: Rig, rounds: list[float]) -> None:
    while True:
        began = time.monotonic()
        for path in DASHBOARD:
            await rig.admin(path)
        rounds.append(time.monotonic() - began)
        await asyncio.sleep(2)


def file_sizes(folder: Path) -> dict[str, int]:
    sizes = {}
    for file in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # SQLite's journals come and go
            sizes[str(file.relative_to(folder))] = file.stat().st_size
    return sizes


def growth(minutes: list[float]) -> float:
    """By what share the last third is above the third before."""
    third = len(minutes) // 3
    return mean(minutes[-third:]) / mean(minutes[-2 * third : -third]) - 1


async def main() -> int:
    parser = parser_with_binary(__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--rate", type=float, default=400, help="calls a second")
    options = parser.parse_args()
    if options.minutes < 3 or options.rate <= 0:
        parser.error("it takes at least 3 minutes, and a rate above zero")
    outcomes: Counter[str] = Counter()
    rounds: list[float] = []
    memory, disk = [], []
    print(
        "| Minute | Calls | Failed | Mean resident MB | Peak MB | Mean data MB | CPU s | Slowest dashboard round, s |"
    )
    print("|---" * 8 + "|", flush=True)
    async with gateway(options.binary.resolve(), CONFIG) as rig:
        async with asyncio.TaskGroup() as group:
            began, numbers, cpu = time.monotonic(), itertools.count(), rig.cpu()
            work = [keep_calling(rig, numbers, began, options.rate, outcomes) for _ in range(CALLERS)]
            tasks = [group.create_task(one) for one in (*work, keep_polling(rig, rounds))]
            for minute in range(1, options.minutes + 1):
                # Memory swings by hundreds of megabytes within a minute, so one reading says little.
                readings = []
                for second in range(60 * minute - 59, 60 * minute + 1):
                    await asyncio.sleep(began + second - time.monotonic())
                    readings.append((rig.memory(), sum(file_sizes(rig.data_dir).values())))
                resident, stored = map(mean, zip(*readings, strict=True))
                memory.append(resident)
                disk.append(stored)
                sizes = " | ".join(f"{size / MB:,.0f}" for size in (resident, rig.memory("VmHWM"), stored))
                counts = f"{minute} | {outcomes.total():,} | {outcomes['failed']:,}"
                print(f"| {counts} | {sizes} | {rig.cpu() - cpu:.1f} | {max(rounds, default=60):.2f} |", flush=True)
                cpu = rig.cpu()
                rounds.clear()
            for task in tasks:
                task.cancel()
        await asyncio.sleep(3)
        left = await rig.count("waiting", "in_flight")
        files = ", ".join(f"{name} {size / MB:,.1f} MB" for name, size in sorted(file_sizes(rig.data_dir).items()))
    print(f"\n{left} calls were open at rest. The data directory held {files}.")
    growths = {"Memory": growth(memory), "Disk": growth(disk)}
    for name, share in growths.items():
        print(f"{name} in the last third: {share:+.1%} on the third before (bar: {MOST_GROWTH:.0%}).")
    return int(max(growths.values()) > MOST_GROWTH or left > 0 or outcomes["failed"] > 0)


if __name__ == "__main__":
    raise SystemExit(asyncio.run(main()))
