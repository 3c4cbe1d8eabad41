"""The CPU of whole programs that use the libraries, tasks or `tidegate batch`. Run alone, it is one of them."""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tidegate

from bench.common.harness import ROOT, compact, messages
from bench.wide.servers import Cost, Row, simulated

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
        for number in range(CALLS):
            await backend.complete([*turns, {"role": "user", "content": "x" * (1 + number % 9 * 70)}])
    else:
        async with tidegate.Tasks([relay], data_dir="state") as tasks:
            await (await tasks.start(relay, compact(turns), id="relay")).result()


def cost_of(command: list[str], url: str, files: dict[str, str], times: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        environment = {"HOME": folder, "OPENAI_BASE_URL": url, "OPENAI_API_KEY": "key", "PATH": os.environ["PATH"]}
        environment["PYTHONPATH"] = str(ROOT)
        # `time` is a small parent. A child of this process would report this one's memory as its own peak.
        timed = ["/usr/bin/time", "--format=%U %S %M", "taskset", "-c", "0", *command]
        done = subprocess.run(timed, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    user, system, kilobytes = map(float, done.stderr.split()[-3:])
    return Cost((user + system) / times, kilobytes / 1024)


def batch_file(lines: int) -> str:
    bodies = ({"model": "m", "messages": messages(1000, seed)} for seed in range(lines))
    requests = ({"custom_id": str(n), "url": "/v1/chat/completions", "body": body} for n, body in enumerate(bodies))
    return "\n".join(map(compact, requests))


def rows(binary: Path) -> Iterator[Row]:
    build = ["cargo", "build", "--quiet", "--release", "--locked", "-p", "tidegate-bench", "--example", "calls"]
    subprocess.run(build, cwd=ROOT, check=True)
    rust, python = (
        [str(ROOT / "target/release/examples/calls"), str(CALLS)],
        [sys.executable, "-m", "bench.wide.programs"],
    )
    with simulated(binary) as provider:
        url = provider.base_url
        by_size: dict[str, Callable[[int], Cost]] = {
            "A call from Rust": lambda size: cost_of(rust, url, {"messages.json": compact(messages(size))}, CALLS),
            "A call from Python": lambda size: cost_of([*python, "calls", str(size)], url, {}, CALLS),
            "A step's input and result": lambda size: cost_of([*python, "steps", str(size)], url, {}, STEPS),
        }
        for label, measure in by_size.items():
            yield label, "100 and 1,000 KB", measure(100_000), measure(1_000_000)
        batch = [str(binary), "batch", "in.jsonl", "out.jsonl"]
        small, large = (cost_of(batch, url, {"in.jsonl": batch_file(lines)}, 1) for lines in (2000, 20_000))
        yield "`tidegate batch`", "2,000 and 20,000 lines", small, large


if __name__ == "__main__":
    asyncio.run(program(sys.argv[1], int(sys.argv[2])))
