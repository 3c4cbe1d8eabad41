"""What a step costs Temporal: `bench/run scaling`. `scripts/setup` installs the server."""

from __future__ import annotations

import asyncio
import time
from collections import Counter

import tidegate
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client

from bench.tasks.temporal import temporal_address

STEPS = 10


@tidegate.step(effect="idempotent")
async def add(step: tidegate.StepInfo, number: int) -> int:
    return number + 1


@tidegate.task
async def count(ctx: tidegate.Context, number: int) -> int:
    for step in range(STEPS):
        number = await ctx.step(str(step), add, number)
    return number


async def measure_temporal(address: str) -> None:
    async with tidegate.Tasks([count], temporal=address) as tasks:
        for name, runs, at_once in (("warm-up", 1, 1), ("alone", 5, 1), ("together", 100, 50)):
            began, cpu = time.monotonic(), time.process_time()
            summary = await tasks.map(count, range(runs), id=name, concurrency=at_once, progress=False)
            steps, seconds = summary.completed * STEPS, time.monotonic() - began
            print(
                f"{name}: {steps / seconds:.0f} steps a second,",
                f"{(time.process_time() - cpu) / steps * 1e3:.1f} ms of CPU each",
            )
        await (await tasks.start(count, 0, id="counted")).result()
    events = (await (await Client.connect(address)).get_workflow_handle("counted").fetch_history()).events
    kinds = Counter(EventType.Name(event.event_type).removeprefix("EVENT_TYPE_").lower() for event in events)
    print(
        f"A run of {STEPS} steps: {len(events)} events, {sum(event.ByteSize() for event in events):,} bytes:",
        dict(kinds),
    )


def main() -> None:
    with temporal_address() as address:
        asyncio.run(measure_temporal(address))


if __name__ == "__main__":
    main()
