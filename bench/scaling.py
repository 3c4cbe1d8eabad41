"""What a call costs Redis and a step costs Temporal: `bench/run scaling`. `scripts/setup` installs the servers."""

from __future__ import annotations

import asyncio
import multiprocessing
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import tidegate
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client

from bench.common.harness import ROOT, free_port, running

SECONDS = 5
CALLERS = 3
STEPS = 10


async def call_steadily(llm: tidegate.Backend, rate: float) -> None:
    began = time.monotonic()
    for number in range(round(rate * SECONDS)):
        await asyncio.sleep(began + number / rate - time.monotonic())
        await llm.complete([{"role": "user", "content": f"Call {number}"}], stream=False)
    await asyncio.sleep(began + SECONDS - time.monotonic())


def replica(redis: int, upstream: int, rate: float) -> float:
    """The CPU seconds that it used."""
    tidegate.configure(redis=f"redis://127.0.0.1:{redis}")
    llm, before = tidegate.OpenAIBackend("bench", base_url=f"http://127.0.0.1:{upstream}/v1"), time.process_time()
    asyncio.run(call_steadily(llm, rate))
    used = time.process_time() - before
    tidegate.close()
    return used


def redis_counts(port: int) -> list[float]:
    info = subprocess.check_output(["redis-cli", "-p", str(port), "info", "all"], text=True)
    patterns = [r"cmdstat_eval:calls=(\d+)", r"total_net_input_bytes:(\d+)", r"used_cpu_(?:sys|user):([\d.]+)"]
    return [sum(map(float, re.findall(pattern, info))) for pattern in patterns]


def measure_redis() -> None:
    redis, upstream = free_port(), free_port()
    server = ["redis-server", "--bind", "127.0.0.1", "--port", str(redis), "--save", "", "--logfile", "/dev/null"]
    print("| Calls a second | Scripts a second | per call | Bytes per call | Redis CPU | Idle replica's CPU |")
    print("|---|---|---|---|---|---|")
    with (
        running(1, redis, server),
        running(1, upstream, [sys.executable, str(ROOT / "bench/common/upstream.py"), str(upstream)]),
        ProcessPoolExecutor(CALLERS + 1, multiprocessing.get_context("spawn")) as processes,
    ):
        for rate in (30, 300, 1500):
            before, rates = redis_counts(redis), [0, *[rate / CALLERS] * CALLERS]
            listener, *_ = processes.map(replica, [redis] * len(rates), [upstream] * len(rates), rates)
            scripts, sent, cpu = (
                (after - earlier) / SECONDS for earlier, after in zip(before, redis_counts(redis), strict=True)
            )
            print(
                f"| {rate:,} | {scripts:.0f} | {scripts / rate:.2f} | {sent / rate:,.0f} |",
                f"{cpu:.1%} | {listener / SECONDS:.1%} |",
                flush=True,
            )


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
    measure_redis()
    port, program = free_port(), shutil.which("temporal") or str(ROOT / "target/temporal/bin/temporal")
    with running(
        1,
        port,
        [
            "sh",
            "-c",
            'exec "$@" >/dev/null',
            "-",
            program,
            "server",
            "start-dev",
            "--headless",
            "--ip",
            "127.0.0.1",
            "--port",
            str(port),
        ],
    ):
        time.sleep(3)
        asyncio.run(measure_temporal(f"127.0.0.1:{port}"))


if __name__ == "__main__":
    main()
