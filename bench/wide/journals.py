"""A worker's CPU for one run of trivial steps, on each journal. The CPU of the journal's server is not counted.

Run alone, it is that worker: `journals.py JOURNAL ADDRESS STEPS`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tidegate

from bench.tasks.postgres import postgres_url
from bench.tasks.temporal import temporal_address
from bench.wide.process import cost_of, measured, python
from bench.wide.servers import Cost, Options, Row

# The argument of `Tasks`, what supplies its value, and the steps in the shorter run.
JOURNALS: dict[str, tuple[str, Callable[[], contextlib.AbstractContextManager[str]], int]] = {
    "Steps on SQLite": ("data_dir", lambda: contextlib.nullcontext("state"), 500),
    "Steps on Postgres": ("postgres", postgres_url, 500),
    "Steps on Temporal": ("temporal", temporal_address, 20),
}


@tidegate.step(effect="idempotent")
async def increment(step: tidegate.StepInfo, number: int) -> int:
    return number + 1


@tidegate.task
async def count_to(ctx: tidegate.Context, steps: int) -> int:
    number = 0
    while number < steps:
        number = await ctx.step(str(number), increment, number)
    return number


async def work(journal: dict[str, Any], steps: int) -> None:
    async with tidegate.Tasks([count_to], **journal) as tasks:
        await (await tasks.start(count_to, 2, id=f"warm-up-{steps}")).result()
        with measured():
            if await (await tasks.start(count_to, steps, id=f"count-{steps}")).result() != steps:
                raise SystemExit("a wrong result")


def measure(argument: str, address: str, steps: int) -> Cost:
    return cost_of(python(__name__, argument, address, steps))


def rows(options: Options) -> Iterator[Row]:
    for label, (argument, server, steps) in JOURNALS.items():
        if options.wants(label):
            with server() as address:
                row = Row.of(label, steps, "steps", functools.partial(measure, argument, address))
            yield row


if __name__ == "__main__":
    asyncio.run(work({sys.argv[1]: sys.argv[2]}, int(sys.argv[3])))
