"""CPU per call from Python, beside the official OpenAI SDK and Tenacity: `bench/run library`. Needs Linux, two cores.

The client runs pinned to one core and the upstream to another. CPU is that of the whole process, all threads included.
"""

from __future__ import annotations

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import openai
import tenacity
import tidegate

from bench.common.harness import ROOT, conversation, free_port, running

ROUNDS = 5
SECONDS = 1.0
AT_ONCE = 16
Call: TypeAlias = Callable[[], Awaitable[object]]


async def microseconds(call: Call, at_once: int) -> float:
    done, end = 0, time.monotonic() + SECONDS

    async def repeat() -> None:
        nonlocal done
        while time.monotonic() < end:
            await call()
            done += 1

    before = time.process_time()
    await asyncio.gather(*(repeat() for _ in range(at_once)))
    return (time.process_time() - before) / done * 1e6


async def compare(name: str, theirs: Call, ours: Call, at_once: int = 1, calls_in_each: int = 1) -> None:
    rounds = [[await microseconds(call, at_once) for call in (theirs, ours)] for _ in range(ROUNDS + 1)][1:]
    peer, cost = (statistics.median(column) / calls_in_each for column in zip(*rounds, strict=True))
    print(f"| {name} | {peer:,.1f} µs | {cost:,.1f} µs | {cost / peer:.2f} |", flush=True)


def whole(text: str | None) -> None:
    if text != "word " * 200:
        raise SystemExit(f"a wrong answer: {text!r}")


async def compare_calls(url: str, size: int, label: str) -> None:
    messages: list[Any] = json.loads(conversation(size, False))["messages"]
    sdk, blocking_sdk = openai.AsyncOpenAI(base_url=url, api_key="k"), openai.OpenAI(base_url=url, api_key="k")
    llm = tidegate.OpenAIBackend("bench", base_url=url, api_key="k")

    async def sdk_whole() -> None:
        whole((await sdk.chat.completions.create(model="bench", messages=messages)).choices[0].message.content)

    async def our_whole() -> None:
        whole((await llm.complete(messages, stream=False)).text)

    async def sdk_blocking() -> None:
        whole(blocking_sdk.chat.completions.create(model="bench", messages=messages).choices[0].message.content)

    async def our_blocking() -> None:
        whole(llm.complete_sync(messages, stream=False).text)

    def streams(mode: str) -> tuple[Call, Call]:
        headers = {"x-bench": mode}

        async def theirs() -> None:
            stream = await sdk.chat.completions.create(
                model="bench", messages=messages, stream=True, extra_headers=headers
            )
            whole("".join([chunk.choices[0].delta.content or "" async for chunk in stream]))

        async def ours() -> None:
            events = llm.chat(messages, headers=headers)
            whole("".join([event.text async for event in events if isinstance(event, tidegate.Text)]))

        return theirs, ours

    await compare(f"{label}, not streamed", sdk_whole, our_whole)
    await compare(f"{label}, not streamed, blocking", sdk_blocking, our_blocking)
    await compare(f"{label}, 200 chunks at once", *streams("burst"))
    await compare(f"{label}, 200 chunks 5 ms apart, {AT_ONCE} at a time", *streams("paced"), at_once=AT_ONCE)


async def compare_retries() -> None:
    batch = 1000

    async def node() -> None:
        pass

    def awaiting(wrapped: Callable[[], Awaitable[None]]) -> Call:
        async def run() -> None:
            for _ in range(batch):
                await wrapped()

        return run

    def blocking(wrapped: Callable[[], None]) -> Call:
        async def run() -> None:
            for _ in range(batch):
                wrapped()

        return run

    theirs = tenacity.retry(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_exponential())
    await compare("async", awaiting(theirs(node)), awaiting(tidegate.with_retry(node)), calls_in_each=batch)
    pair = blocking(theirs(lambda: None)), blocking(tidegate.with_retry(lambda: None))
    await compare("blocking", *pair, calls_in_each=batch)


def import_milliseconds(module: str) -> float:
    code = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)) * 1e3


async def main() -> None:
    port = free_port()
    with running(1, port, [sys.executable, str(ROOT / "bench/common/upstream.py"), str(port)]):
        os.sched_setaffinity(0, {0})
        print("| | OpenAI SDK | Tidegate | ratio |\n|---|---|---|---|")
        for size, label in ((1000, "1 KB"), (100_000, "100 KB")):
            await compare_calls(f"http://127.0.0.1:{port}/v1", size, label)
        theirs, ours = import_milliseconds("openai"), import_milliseconds("tidegate")
        print(f"| import | {theirs:.0f} ms | {ours:.0f} ms | {ours / theirs:.2f} |")
        print("\n| A call that succeeds | Tenacity | `with_retry` | ratio |\n|---|---|---|---|")
        await compare_retries()


if __name__ == "__main__":
    asyncio.run(main())
