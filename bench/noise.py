"""Answers that the official SDKs get from an untidy provider, directly and through Tidegate: `bench/run noise`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import json
import random
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

import anthropic
import openai

from bench.common.harness import free_port
from bench.common.upstream import read_request

CALLERS = 20
LATENCY = 1.0
NOISE_SECONDS = 40
ODD_AT = 30  # the number of the request that gets the odd reply
# One body that both SDKs can read.
ANSWER = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Ahoy."}, "finish_reason": "stop"}],
    "content": [{"type": "text", "text": "Ahoy."}],
    "usage": {"prompt_tokens": 150, "completion_tokens": 2, "input_tokens": 150, "output_tokens": 2},
}


@dataclass(frozen=True)
class Reply:
    status: int = 200
    message: str = "Too many requests."
    headers: dict[str, str] = field(default_factory=dict)

    def encode(self) -> bytes:
        body = json.dumps(ANSWER if self.status == 200 else {"error": {"message": self.message}})
        headers = self.headers | {"content-type": "application/json", "content-length": str(len(body))}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"HTTP/1.1 {self.status} \r\n{lines}\r\n{body}".encode()


def limit_headers(resource: str, limit: int, remaining: int, reset: str) -> dict[str, str]:
    fields = {"limit": limit, "remaining": remaining, "reset": reset}
    return {f"x-ratelimit-{name}-{resource}": str(value) for name, value in fields.items()}


ODD_REPLIES = {
    "`Retry-After` of a day": Reply(429, headers={"retry-after": "86400"}),
    "nothing left for 24 hours": Reply(headers=limit_headers("requests", 10_000, 0, "24h")),
    "a 429 that names 3 a minute": Reply(429, "Limit 3 on requests per min (RPM), Used 3. Please try again in 20s."),
    "a token limit of 100": Reply(headers=limit_headers("tokens", 100, 50, "30s")),
    "no credit": Reply(402, "Insufficient balance."),
}


@contextlib.asynccontextmanager
async def provider(reply_to: Callable[[int], Reply]) -> AsyncIterator[str]:
    numbers = itertools.count()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            contextlib.suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError),
            contextlib.closing(writer),
        ):
            while True:
                await read_request(reader)
                reply = reply_to(next(numbers))
                await asyncio.sleep(LATENCY if reply.status == 200 else 0.02)
                writer.write(reply.encode())

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@contextlib.asynccontextmanager
async def gateway(upstream: str) -> AsyncIterator[str]:
    port = free_port()
    with tempfile.TemporaryDirectory() as state:
        flags = ["--listen", str(port), "--upstream", upstream, "--data-dir", state]
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "tidegate", "serve", *flags, stderr=asyncio.subprocess.DEVNULL
        )
        try:
            for _ in range(200):
                with contextlib.suppress(OSError):
                    (await asyncio.open_connection("127.0.0.1", port))[1].close()
                    break
                await asyncio.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            await process.wait()


async def answer_times(sdk: str, reply_to: Callable[[int], Reply], seconds: float, direct: bool) -> list[float]:
    """When each answer came, for callers that each send one call after another."""
    async with contextlib.AsyncExitStack() as stack:
        url = await stack.enter_async_context(provider(reply_to))
        url = url if direct else await stack.enter_async_context(gateway(url))
        create: Callable[..., Awaitable[object]]
        if sdk == "openai":
            create = (
                await stack.enter_async_context(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k"))
            ).chat.completions.create
        else:
            create = (
                await stack.enter_async_context(anthropic.AsyncAnthropic(base_url=url, api_key="k"))
            ).messages.create
        started, numbers = time.monotonic(), itertools.count()
        times: list[float] = []

        async def call_on() -> None:
            for number in numbers:
                try:
                    prompt = f"Question {number}: {'word ' * 150}"
                    await create(model="m", max_tokens=20, messages=[{"role": "user", "content": prompt}])
                    times.append(time.monotonic() - started)
                except (openai.APIError, anthropic.APIError):
                    await asyncio.sleep(LATENCY)

        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(call_on() for _ in range(CALLERS))), seconds)
        return times


def noisy(share: float, number: int) -> Reply:
    return Reply(429) if random.Random(number).random() < share else Reply()


def odd_once(odd: Reply, number: int) -> Reply:
    return odd if number == ODD_AT else Reply()


async def main() -> None:
    print("| SDK | 429s | Answers, direct | Through Tidegate | Share |\n|---|---|---|---|---|")
    for sdk, share in itertools.product(("openai", "anthropic"), (0.01, 0.05, 0.2)):
        runs = (answer_times(sdk, functools.partial(noisy, share), NOISE_SECONDS, direct) for direct in (True, False))
        alone, through = map(len, await asyncio.gather(*runs))
        print(f"| {sdk} | {share:.0%} | {alone} | {through} | {through / alone:.2f} |", flush=True)
    print("\n| One odd reply | Next minute, direct | Tidegate | 10 s after that, direct | Tidegate |")
    print("|---|---|---|---|---|")
    for name, odd in ODD_REPLIES.items():
        runs = (answer_times("openai", functools.partial(odd_once, odd), 73, direct) for direct in (True, False))
        both = await asyncio.gather(*runs)
        counts = [sum(start <= at < end for at in times) for start, end in ((2, 62), (62, 72)) for times in both]
        print(f"| {name} | {' | '.join(map(str, counts))} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
