"""CPU per call from Python, beside the official OpenAI SDK and Tenacity: `bench/run library`. Needs Linux, two cores.

The client runs pinned to one core and the upstream to another. CPU is that of the whole process, all threads included.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import openai
import tenacity
import tidegate

from bench.common import agent
from bench.common.harness import against, stop_on_signals
from bench.common.script import MARK
from bench.common.servers import serving, static_upstream
from bench.common.texts import KINDS, MIXED, Kind, messages
from bench.common.upstream import TEXT

AT_ONCE = 16
PROMPTS = 16
GOAL = 0.25  # the most that a call of 100 KB should cost, as a ratio to the SDK
Request: TypeAlias = dict[str, Any]
Call: TypeAlias = Callable[[Request], Awaitable[object]]
Pair: TypeAlias = tuple[Call, Call]


def prompts(size: int, kind: Kind = MIXED) -> Iterator[Request]:
    """Every string is a new object with new text, since Python keeps a string's UTF-8 once it has been asked for."""
    pool = [messages(size, seed, kind) for seed in range(PROMPTS)]
    for number, turns in enumerate(itertools.cycle(pool)):
        yield {"messages": [turn | {"content": f"{number}. {turn['content']}"} for turn in turns]}


def conversation(size: int) -> Iterator[Request]:
    """As in an agent's loop, the tools and the earlier turns are the same objects on each call."""
    script = agent.conversation(agent.CHAT, size)
    request = json.loads(script.start + script.end)
    opening = request["messages"]
    for number, turn in enumerate(itertools.cycle(script.turns)):
        earlier = request["messages"] if number % len(script.turns) else opening
        request = request | {"messages": earlier + json.loads(f"[{turn[1:].replace(MARK, str(number))}]")}
        yield request


@dataclass(frozen=True)
class Meter:
    seconds: float
    rounds: int

    async def microseconds(self, call: Call, requests: Iterator[Request], at_once: int) -> float:
        """The CPU for a call, less that for making up its request."""
        done, preparing, end = 0, 0.0, time.monotonic() + self.seconds

        async def repeat() -> None:
            nonlocal done, preparing
            while not done or time.monotonic() < end:
                began = time.thread_time()
                request = next(requests)
                preparing += time.thread_time() - began
                await call(request)
                done += 1

        before = time.process_time()
        await asyncio.gather(*(repeat() for _ in range(at_once)))
        return (time.process_time() - before - preparing) / done * 1e6

    async def compare(
        self,
        name: str,
        pair: Pair,
        requests: Iterator[Request],
        at_once: int = 1,
        calls_in_each: int = 1,
        goal: float | None = None,
    ) -> None:
        rounds = [[await self.microseconds(call, requests, at_once) for call in pair] for _ in range(self.rounds + 1)]
        peer, cost = (statistics.median(column) / calls_in_each for column in zip(*rounds[1:], strict=True))
        ratio = against(f"{cost / peer:.2f}", cost / peer, goal)
        print(f"| {name} | {peer:,.1f} µs | {cost:,.1f} µs | {ratio} |", flush=True)


def whole(text: str | None) -> None:
    if text != TEXT:
        raise SystemExit(f"a wrong answer: {text!r}")


async def compare_calls(meter: Meter, url: str) -> None:
    sdk, blocking_sdk = openai.AsyncOpenAI(base_url=url, api_key="k"), openai.OpenAI(base_url=url, api_key="k")
    llm = tidegate.OpenAIBackend("bench", base_url=url, api_key="k")

    async def sdk_whole(request: Request) -> None:
        whole((await sdk.chat.completions.create(model="bench", **request)).choices[0].message.content)

    async def our_whole(request: Request) -> None:
        whole((await llm.complete(stream=False, **request)).text)

    async def sdk_blocking(request: Request) -> None:
        whole(blocking_sdk.chat.completions.create(model="bench", **request).choices[0].message.content)

    async def our_blocking(request: Request) -> None:
        whole(llm.complete_sync(stream=False, **request).text)

    def streams(mode: str) -> Pair:
        headers = {"x-bench": mode}

        async def theirs(request: Request) -> None:
            stream = await sdk.chat.completions.create(model="bench", stream=True, extra_headers=headers, **request)
            whole("".join([chunk.choices[0].delta.content or "" async for chunk in stream]))

        async def ours(request: Request) -> None:
            events = llm.chat(headers=headers, **request)
            whole("".join([event.text async for event in events if isinstance(event, tidegate.Text)]))

        return theirs, ours

    plain = sdk_whole, our_whole
    for label, requests, goal in (("1 KB", prompts(1000), None), ("100 KB", prompts(100_000), GOAL)):
        await meter.compare(f"{label}, not streamed", plain, requests, goal=goal)
        await meter.compare(f"{label}, not streamed, blocking", (sdk_blocking, our_blocking), requests, goal=goal)
        await meter.compare(f"{label}, 200 chunks at once", streams("burst"), requests, goal=goal)
        paced = f"{label}, 200 chunks 5 ms apart, {AT_ONCE} at a time"
        await meter.compare(paced, streams("paced"), requests, AT_ONCE, goal=goal)
    for kind in KINDS.values():
        if not kind.ascii:  # how the JSON is written is up to the library
            await meter.compare(f"100 KB of {kind.label}, not streamed", plain, prompts(100_000, kind), goal=GOAL)
    await meter.compare("An agent's 300 KB conversation, not streamed", plain, conversation(300_000))


async def compare_retries(meter: Meter) -> None:
    batch = 1000

    async def node() -> None:
        pass

    def awaiting(wrapped: Callable[[], Awaitable[None]]) -> Call:
        async def run(request: Request) -> None:
            for _ in range(batch):
                await wrapped()

        return run

    def blocking(wrapped: Callable[[], None]) -> Call:
        async def run(request: Request) -> None:
            for _ in range(batch):
                wrapped()

        return run

    theirs = tenacity.retry(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_exponential())
    pairs = {
        "async": (awaiting(theirs(node)), awaiting(tidegate.with_retry(node))),
        "blocking": (blocking(theirs(lambda: None)), blocking(tidegate.with_retry(lambda: None))),
    }
    for name, pair in pairs.items():
        await meter.compare(name, pair, itertools.repeat({}), calls_in_each=batch)


def import_milliseconds(module: str) -> float:
    code = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)) * 1e3


async def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run library", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.6, help="length of each run")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each case; the median is reported")
    meter = Meter(**vars(parser.parse_args()))
    stop_on_signals()
    with serving(static_upstream, core=1) as upstream:
        os.sched_setaffinity(0, {0})
        print("| | OpenAI SDK | Tidegate | ratio |\n|---|---|---|---|")
        await compare_calls(meter, upstream.base_url)
        theirs, ours = import_milliseconds("openai"), import_milliseconds("tidegate")
        print(f"| import | {theirs:.0f} ms | {ours:.0f} ms | {ours / theirs:.2f} |")
        print("\n| A call that succeeds | Tenacity | `with_retry` | ratio |\n|---|---|---|---|")
        await compare_retries(meter)


if __name__ == "__main__":
    asyncio.run(main())
