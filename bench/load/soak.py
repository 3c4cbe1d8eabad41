"""Whether memory levels off when no name or key is ever seen twice: `python3 -m bench.load.soak`. Needs Linux.

At the default rate, every table that the gateway keeps reaches its cap within five minutes.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from statistics import mean

from bench.load.rig import MB, PROVIDER, Rig, chat, gateway, parser_with_binary

CALLERS = 32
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


async def main() -> int:
    parser = parser_with_binary(__doc__)
    parser.add_argument("--minutes", type=int, default=15)
    parser.add_argument("--rate", type=float, default=400, help="calls a second")
    options = parser.parse_args()
    if options.minutes < 3 or options.rate <= 0:
        parser.error("it takes at least 3 minutes, and a rate above zero")
    outcomes: Counter[str] = Counter()
    rounds: list[float] = []
    means = []
    print("| Minute | Calls | Failed | Mean resident MB | Peak MB | Data MB | CPU s | Slowest dashboard round, s |")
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
                    readings.append(rig.memory())
                means.append(mean(readings))
                stored = sum(file.stat().st_size for file in rig.data_dir.iterdir())
                sizes = " | ".join(f"{size / MB:,.0f}" for size in (means[-1], rig.memory("VmHWM"), stored))
                counts = f"{minute} | {outcomes.total():,} | {outcomes['failed']:,}"
                print(f"| {counts} | {sizes} | {rig.cpu() - cpu:.1f} | {max(rounds, default=60):.2f} |", flush=True)
                cpu = rig.cpu()
                rounds.clear()
            for task in tasks:
                task.cancel()
        await asyncio.sleep(3)
        left = await rig.count("waiting", "in_flight")
    third = len(means) // 3
    growth = mean(means[-third:]) / mean(means[-2 * third : -third]) - 1
    print(f"\nMemory in the last third: {growth:+.1%} on the third before (bar: 5%). {left} calls were open at rest.")
    return int(growth > 0.05 or left > 0 or outcomes["failed"] > 0)


if __name__ == "__main__":
    raise SystemExit(asyncio.run(main()))
