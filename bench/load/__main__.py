"""Deep queues, many streams, slow readers and slow senders: `python3 -m bench.load [NAME ...]`. Needs Linux."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from bench.load.rig import (
    KB,
    MB,
    PROVIDER,
    Connection,
    Rig,
    chat,
    gateway,
    parser_with_binary,
    post,
)


@dataclass
class Row:
    case: str
    figure: str
    bar: str = ""
    met: bool = True


def limited(limit: str) -> str:
    return f"{PROVIDER}[[providers.main.limits]]\n{limit}\n"


async def queue(binary: Path) -> AsyncIterator[Row]:
    calls = 10_000
    for size in (KB, 20 * KB):
        async with gateway(binary, limited("concurrency = 8")) as rig:
            rig.provider.gate.clear()
            before, asking = rig.memory(), []
            for n, connection in enumerate(await rig.crowd(calls)):
                asking.append(asyncio.create_task(connection.is_answered(chat({"x-tidegate-agent": f"a{n}"}, size))))
            await rig.until_open(calls)
            each = ((rig.memory() - before) / calls - size) / KB
            rig.provider.gate.set()
            answered = sum(await asyncio.gather(*asking))
        figure = f"{each:.1f} KB each beyond the body; {answered:,} answered"
        yield Row(f"{calls:,} queued calls of {size // KB} KB", figure, "32 KB", each < 32 and answered == calls)


async def admission_cost(binary: Path, limit: str, depth: int, agents: int, keys: int) -> float:
    """CPU for a whole call, while each caller's next call keeps the queue at its depth."""

    async def keep_asking(connection: Connection, n: int) -> None:
        names = {"x-tidegate-agent": f"a{n % agents}", "authorization": f"Bearer key-{n % keys}"}
        while True:
            assert await connection.is_answered(chat(names))

    async with gateway(binary, limited(limit)) as rig:
        rig.provider.gate.clear()
        async with asyncio.TaskGroup() as group:
            callers = [group.create_task(keep_asking(one, n)) for n, one in enumerate(await rig.crowd(depth))]
            await rig.until_open(depth)
            rig.provider.gate.set()
            await asyncio.sleep(1)
            cpu, answered, deadline = rig.cpu(), rig.provider.answered, time.monotonic() + 10
            while rig.provider.answered < answered + 3000 and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            cost = (rig.cpu() - cpu) / max(1, rig.provider.answered - answered)
            for caller in callers:
                caller.cancel()
    return cost


async def admission(binary: Path) -> AsyncIterator[Row]:
    depths, own = (100, 1000, 10_000), 10_000
    limits = {"4 slots": "concurrency = 4", "1,000 calls a second": "concurrency = 16\nrpm = 60000\nburst = 0.2"}
    callers = {"4 agents": (4, 1), "an agent each": (own, 1), "an agent and a key each": (own, own)}
    for (bound, limit), (who, (agents, keys)) in itertools.product(limits.items(), callers.items()):
        costs = [await admission_cost(binary, limit, depth, agents, keys) for depth in depths]
        figure = ", ".join(f"{cost * 1e6:,.0f}" for cost in costs) + " µs of CPU a call"
        # A hundred times the connections miss the CPU's caches, whatever the queue does.
        yield Row(f"100, 1,000 and 10,000 queued for {bound}; {who}", figure, "2 × the first", costs[-1] < 2 * costs[0])


async def streams(binary: Path) -> AsyncIterator[Row]:
    count = 5000
    async with gateway(binary) as rig:
        rig.provider.gate.clear()
        before = rig.memory()
        asking = [asyncio.create_task(one.is_answered(chat(stream=True))) for one in await rig.crowd(count)]
        async with asyncio.timeout(120):
            while rig.provider.streaming < count:
                await asyncio.sleep(0.2)
        await asyncio.sleep(1)
        each = (rig.memory() - before) / count / KB
        rig.provider.gate.set()
        complete = sum(await asyncio.gather(*asking))
    yield Row(f"{count:,} open streams", f"{each:.1f} KB each; {complete:,} complete", "all", complete == count)


async def readers(binary: Path) -> AsyncIterator[Row]:
    count, megabytes = 16, 40
    for keyed in (False, True):
        async with gateway(binary) as rig:
            before, asking = rig.memory(), []
            for n, connection in enumerate(await rig.crowd(count)):
                headers = {"x-megabytes": str(megabytes)} | ({"idempotency-key": f"k{n}"} if keyed else {})
                asking.append(connection.is_answered(chat(headers, stream=True), pause_per_megabyte=0.25))
            complete = sum(await asyncio.gather(*asking))
            each = (rig.memory("VmHWM") - before) / count / MB
        # A repeat has to get the whole answer, so under a key it is kept once.
        bar = 8 + megabytes * keyed
        case = f"{count} slow readers of {megabytes} MB streams" + (" with idempotency keys" if keyed else "")
        figure = f"{each:.1f} MB each at the peak; {complete} complete"
        yield Row(case, figure, f"{bar} MB", each < bar and complete == count)


async def seconds_until(*conditions: Callable[[], Awaitable[bool]], most: float) -> list[float | None]:
    async def watch(condition: Callable[[], Awaitable[bool]]) -> float | None:
        began = time.monotonic()
        while not await condition():
            if time.monotonic() - began > most:
                return None
            await asyncio.sleep(1)
        return time.monotonic() - began

    return await asyncio.gather(*map(watch, conditions))


def release(case: str, seconds: float | None, most: float) -> Row:
    figure = f"still held after {most:.0f} s" if seconds is None else f"let go after {seconds:.0f} s"
    return Row(case, figure, "let go", seconds is not None)


async def deaf(binary: Path) -> AsyncIterator[Row]:
    most = 130
    async with gateway(binary, limited("concurrency = 1") + "[timeouts]\nunread = 5\n") as rig:
        connection, other = await rig.crowd(2)
        connection.writer.write(chat({"x-megabytes": "50"}, stream=True))
        await rig.until_open(1)

        async def slot() -> bool:
            return await other.is_answered(chat({"x-tidegate-max-wait": "1"}))

        async def connections() -> bool:
            return not (rig.holds([connection]) or rig.provider.streaming or await rig.count("in_flight"))

        waits = await seconds_until(slot, connections, most=most)
    for what, seconds in zip(("its slot", "its call and both connections"), waits, strict=True):
        yield release(f"A reader that never reads, with `unread = 5`: {what}", seconds, most)


async def median_latency(rig: Rig) -> float:
    times = []
    with contextlib.closing(await rig.connect()) as connection:
        for _ in range(201):
            began = time.monotonic()
            assert await connection.is_answered(chat())
            times.append(time.monotonic() - began)
    return sorted(times)[100]


async def drip(connections: list[Connection]) -> None:
    while True:
        for connection in connections:
            if not connection.writer.is_closing():
                connection.writer.write(b"a")
        await asyncio.sleep(5)


async def slow_senders(binary: Path, what: str, beginning: bytes, drips: bool) -> list[Row]:
    count, most = 1000, 190
    async with gateway(binary) as rig:
        alone, before, mapped = await median_latency(rig), rig.memory(), rig.memory("VmSize")
        crowd = await rig.crowd(count)
        for connection in crowd:
            connection.writer.write(beginning)
        dripping = asyncio.create_task(drip(crowd if drips else []))
        await asyncio.sleep(6)
        each, mapped = (rig.memory() - before) / count / KB, (rig.memory("VmSize") - mapped) // count // KB
        beside = await median_latency(rig)

        async def gone() -> bool:
            return not await asyncio.to_thread(rig.holds, crowd)

        (seconds,) = await seconds_until(gone, most=most - 6)
        dripping.cancel()
    case = f"{count:,} senders of {what}"
    figure = f"{each:.0f} KB each ({mapped:,} KB mapped); others' calls {alone * 1e3:.1f} → {beside * 1e3:.1f} ms"
    return [Row(case, figure, "64 KB", each < 64), release(case, None if seconds is None else seconds + 6, most)]


async def senders(binary: Path) -> AsyncIterator[Row]:
    kinds = [
        ("headers, a byte every 5 s", post(KB, {})[:-2] + b"x-slow: ", True),
        ("a body, a byte every 5 s", post(KB, {}) + b"{", True),
        ("1 byte of a declared 60 MB", post(60 * MB, {}) + b"{", False),
    ]
    # Each waits minutes for a timeout, so they overlap, a few seconds apart to keep out of each other's timings.
    runs = []
    for kind in kinds:
        runs.append(asyncio.create_task(slow_senders(binary, *kind)))
        await asyncio.sleep(10)
    for rows in await asyncio.gather(*runs):
        for row in rows:
            yield row


CASES = {case.__name__: case for case in (queue, admission, streams, readers, deaf, senders)}


async def main() -> int:
    parser = parser_with_binary(__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if not options.binary.is_file():
        parser.error(f"{options.binary} is missing; `cargo build --release` makes it")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files < 11_000:
        parser.error("this needs `ulimit -Hn` to be at least 11,000")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print("| Case | Measured | Bar | Met |\n|---|---|---|---|", flush=True)
    missed = False
    for name in options.names or CASES:
        async for row in CASES[name](options.binary.resolve()):
            print(f"| {row.case} | {row.figure} | {row.bar} | {'yes' if row.met else '**no**'} |", flush=True)
            missed |= not row.met
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(asyncio.run(main()))
