"""How long the dashboard's listings take over a large task store. One real run is copied to fill it."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import tidegate

from bench.common.peers import Launch
from bench.common.servers import serving
from bench.wide.servers import Cost, Options, Row, peak_megabytes

RUNS = 100_000
PATHS = {
    "The newest runs": "tasks",
    "Runs in a rare state": "tasks?state=needs_person",
    "Runs of a task in a state that none has": "tasks?task=common&state=failed",
    "Runs of a rare task in the usual state": "tasks?task=approval&state=completed",
    "The oldest page of runs": "tasks?after=copy-200",
    "One run": "tasks/real",
    "Its audit trail": "tasks/real/audit",
    "The inbox": "inbox",
}
FILL = """
    WITH RECURSIVE numbers (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < {runs})
    INSERT INTO runs (number, id, task, digest, state, created, updated)
    SELECT n, 'copy-' || n, 'common', digest, 'completed', created, updated FROM numbers, runs WHERE number = 1;
    INSERT INTO entries (run, hash, line)
    SELECT number, hash, line FROM runs, entries WHERE number > 1 AND position = 1;
    INSERT INTO items (run, step, announce, item) SELECT number, step, NULL, item FROM runs, items WHERE number > 1;
"""


@tidegate.task
async def approval(ctx: tidegate.Context, order: int) -> object:
    return await ctx.ask("approve", order)


async def ask_once(folder: str) -> None:
    async with tidegate.Tasks([approval], data_dir=folder) as tasks:
        await (await tasks.start(approval, 17, id="real")).wait()


def seconds_for(url: str) -> float:
    began = time.perf_counter()
    with urllib.request.urlopen(url) as reply:
        reply.read()
    return time.perf_counter() - began


def measure(binary: Path, runs: int) -> list[Cost]:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(ask_once(folder))
        with contextlib.closing(sqlite3.connect(f"{folder}/tasks.db")) as store:
            store.executescript(FILL.format(runs=runs))
        flags = [f"--data-dir={folder}", "--upstream=http://127.0.0.1:9"]
        with serving(lambda site: Launch([str(binary), "serve", f"--listen={site.port}", *flags])) as server:
            urls = [f"http://127.0.0.1:{server.port}/tidegate/v1/{path}" for path in PATHS.values()]
            return [Cost(statistics.median(seconds_for(url) for _ in range(9)), peak_megabytes(server)) for url in urls]


def rows(options: Options) -> Iterator[Row]:
    if any(map(options.wants, PATHS)):
        costs = (measure(options.binary, runs) for runs in (RUNS, 10 * RUNS))
        for label, small, large in zip(PATHS, *costs, strict=True):
            if options.wants(label):
                yield Row(label, f"{RUNS:,} and {10 * RUNS:,} runs", small, large)
