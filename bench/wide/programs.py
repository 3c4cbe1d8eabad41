"""The CPU of whole programs that use the libraries, tasks or `tidegate batch`. Run alone, it is one of them."""

from __future__ import annotations

import asyncio
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tidegate

from bench.common.harness import ROOT, compact
from bench.common.texts import messages
from bench.wide.process import cost_of, measured, python
from bench.wide.servers import Cost, Options, Row, simulated

CALLS = 500
STEPS = 100


@tidegate.step(effect="idempotent")
async def echo(step: tidegate.StepInfo, text: str) -> str:
    return text


@tidegate.task
async def relay(ctx: tidegate.Context, text: str) -> None:
    for number in range(STEPS):
        await ctx.step(str(number), echo, f"{number}{text}")


async def program(name: str, size: int) -> None:
    turns: list[Any] = messages(size)
    if name == "calls":
        backend = tidegate.OpenAIBackend("m")
        with measured():
            for number in range(CALLS):
                if not (await backend.complete([{"role": "user", "content": f"Question {number}."}, *turns])).text:
                    raise SystemExit("an empty answer")
    else:
        async with tidegate.Tasks([relay], data_dir="state") as tasks:
            with measured():
                await (await tasks.start(relay, compact(turns), id="relay")).result()


def batch_file(lines: int) -> str:
    bodies = ({"model": "m", "messages": messages(1000, seed)} for seed in range(lines))
    requests = ({"custom_id": str(n), "url": "/v1/chat/completions", "body": body} for n, body in enumerate(bodies))
    return "\n".join(map(compact, requests))


def rust_program(options: Options) -> str:
    if not options.rust_calls:
        build = ["cargo", "build", "--quiet", "--release", "--locked", "-p", "tidegate-bench", "--example", "calls"]
        subprocess.run(build, cwd=ROOT, check=True)
    return str((options.rust_calls or ROOT / "target/release/examples/calls").resolve())


def rows(options: Options) -> Iterator[Row]:
    def from_rust(size: int) -> Cost:
        return cost_of([rust_program(options), str(CALLS)], url, {"messages.json": compact(messages(size))}, CALLS)

    def from_python(name: str, times: int) -> Callable[[int], Cost]:
        return lambda size: cost_of(python(__name__, name, size), url, times=times)

    def batch(lines: int) -> Cost:
        return cost_of([str(options.binary), "batch", "in.jsonl", "out.jsonl"], url, {"in.jsonl": batch_file(lines)})

    programs = [
        ("A call from Rust, with earlier turns repeated", 100_000, "KB", from_rust),
        ("A call from Python", 100_000, "KB", from_python("calls", CALLS)),
        ("A step's input and result", 100_000, "KB", from_python("steps", STEPS)),
        ("`tidegate batch`", 2000, "lines", batch),
    ]
    with simulated(options.binary) as provider:
        url = provider.base_url
        yield from (Row.of(*row) for row in programs if options.wants(row[0]))


if __name__ == "__main__":
    asyncio.run(program(sys.argv[1], int(sys.argv[2])))
