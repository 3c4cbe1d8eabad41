"""What sharing a limit costs Redis, as processes and calls are added: `bench/run replicas`. Stays on loopback."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path

from bench.common.harness import compact, free_port, release_binary, running

AGENTS = 200
# Far above the load, as most limits and budgets are most of the time.
CONFIGURATION = """
[providers.main]
kind = "openai"
[[providers.main.limits]]
rpm = 600_000
tpm = 600_000_000
[[budgets]]
scope = "fleet"
period = "day"
tokens = 100_000_000_000
"""


async def call(port: int, agent: int, draw: random.Random) -> bool:
    words = " ".join(draw.choices(["tide", "gate", "moon", "harbour", "ebb"], k=draw.randint(20, 400)))
    body = compact({"model": "sim", "messages": [{"role": "user", "content": words}]})
    head = f"host: 127.0.0.1\r\nconnection: close\r\nx-tidegate-agent: agent-{agent}\r\ncontent-length: {len(body)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    return reply.startswith(b"HTTP/1.1 200")


async def call_steadily(ports: list[int], rate: int, seconds: float) -> int:
    """Each agent keeps to one process, as a worker's agents do. Returns the number of calls that were answered."""
    draw, began, calls = random.Random(rate), time.monotonic(), []
    for number in range(round(rate * seconds)):
        await asyncio.sleep(began + number / rate - time.monotonic())
        agent = draw.randrange(AGENTS)
        calls.append(asyncio.create_task(call(ports[agent % len(ports)], agent, draw)))
    return sum(await asyncio.gather(*calls))


def redis_counts(port: int) -> list[float]:
    info = subprocess.check_output(["redis-cli", "-p", str(port), "info", "all"], text=True)
    patterns = [
        r"cmdstat_eval(?:sha)?:calls=(\d+)",
        r"total_net_(?:in|out)put_bytes:(\d+)",
        r"used_cpu_(?:sys|user):(.+)",
    ]
    return [time.monotonic(), *(sum(map(float, re.findall(pattern, info))) for pattern in patterns)]


def measure(name: str, binary: Path, simulator: Path, processes: int, rates: list[int], seconds: float) -> None:
    with contextlib.ExitStack() as stack:
        configuration = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "tidegate.toml"
        configuration.write_text(CONFIGURATION)
        redis, upstream, ports = free_port(), free_port(), []
        server = ["redis-server", "--bind", "127.0.0.1", "--port", str(redis), "--save", "", "--logfile", "/dev/null"]
        stack.enter_context(running(1, redis, server))
        sim = [str(simulator), "sim", "--listen", f"127.0.0.1:{upstream}", "--latency", "0.2", "--reply-tokens", "20"]
        stack.enter_context(running(1, upstream, sim))
        for index in range(processes):
            ports.append(free_port())
            serve = [str(binary), "serve", "--listen", f"127.0.0.1:{ports[-1]}", "--config", str(configuration)]
            serve += ["--upstream", f"http://127.0.0.1:{upstream}/v1", "--redis", f"redis://127.0.0.1:{redis}"]
            stack.enter_context(running(index % 2, ports[-1], serve))
        asyncio.run(call_steadily(ports, rates[0], 3))
        for rate in rates:
            before = redis_counts(redis)
            calls = asyncio.run(call_steadily(ports, rate, seconds))
            took, scripts, sent, cpu = (
                after - earlier for earlier, after in zip(before, redis_counts(redis), strict=True)
            )
            assert calls == round(rate * seconds), f"{name} answered only {calls} calls"
            print(
                f"| {name} | {processes} | {calls / took:,.0f} | {sent / calls:,.0f} | {sent / took / 1e6:.2f} |",
                f"{scripts / took:,.0f} | {cpu / took:.0%} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run replicas", description=__doc__)
    parser.add_argument("--binary", type=Path, help="a tidegate to measure, in place of a new release build")
    parser.add_argument("--baseline", type=Path, help="another tidegate to measure in the same way")
    parser.add_argument("--processes", type=int, nargs="+", default=[10, 50])
    parser.add_argument("--rates", type=int, nargs="+", default=[100, 200, 400], help="calls a second in all")
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    binary = release_binary(arguments.binary)
    print("| Build | Processes | Calls a second | Bytes per call | MB a second | Scripts a second | Redis CPU |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for processes in arguments.processes:
        for name, program in (("This", binary), ("Baseline", arguments.baseline)):
            if program:
                measure(name, program, binary, processes, arguments.rates, arguments.seconds)


if __name__ == "__main__":
    main()
