"""What becomes of a fleet on the OpenAI SDK that needs more tokens than its provider's limit has at once."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import json
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai
import tenacity

from bench.common.peers import PROVIDER_KEY, Gateway, Launch, Site
from bench.common.servers import serving
from bench.common.texts import messages
from bench.common.upstream import MODEL, read_request

AGENTS = 60
STEPS = 5
STEP_BYTES = 1600
TPM = 240_000  # the job is about one and a half times this, so its floor is about 30 s
LATENCY = 0.4
STAGGER = 4  # seconds between fleets, so that their first rushes do not compete for the CPU


@dataclass(frozen=True)
class Outcome:
    done: int
    refusals: int
    peak_retries: int
    wasted_tokens: int
    seconds: float
    floor: float | None  # only a fleet that finished has one


@dataclass(frozen=True)
class Contestant:
    name: str
    gateway: Gateway | None = None
    tenacity: bool = False


class Tap:
    """Stands before the provider and notes each call that comes again, whoever repeated it."""

    def __init__(self, provider: int) -> None:
        self.provider = provider
        self.seen: set[bytes] = set()
        self.retries: list[float] = []

    async def relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, provider = await asyncio.open_connection("127.0.0.1", self.provider)

        async def answer() -> None:
            while part := await answers.read(1 << 16):
                writer.write(part)

        answering = asyncio.create_task(answer())
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                headers, body = await read_request(reader)
                if headers.startswith(b"GET /health"):  # vllm-router waits for this, and the simulator lacks it
                    writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
                    continue
                provider.write(headers + body)
                if call := re.search(rb"Agent \d+, step \d+", body):
                    if call[0] in self.seen:
                        self.retries.append(time.monotonic())
                    self.seen.add(call[0])
        answering.cancel()
        provider.close()
        writer.close()

    def peak_retries(self) -> int:
        return max((sum(start <= at < start + 1 for at in self.retries) for start in self.retries), default=0)


async def work(agent: int, call: Callable[..., Awaitable[Any]], tokens: Counter[str]) -> bool:
    """One task: a conversation that grows with each step, and is lost if any call fails."""
    turns: list[dict[str, str]] = []
    spent = 0
    for step in range(STEPS):
        turns += messages(STEP_BYTES, agent * STEPS + step)
        system = {"role": "system", "content": f"Agent {agent}, step {step}"}
        try:
            reply = await call(model=MODEL, messages=[system, *turns], max_tokens=100)
        except openai.APIError:
            tokens["wasted"] += spent
            return False
        spent += reply.usage.total_tokens
        tokens["charged"] += reply.usage.prompt_tokens
    return True


def refusals_at(provider: int) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", provider)) as connection:
        connection.request("GET", "/sim/stats")
        return int(json.load(connection.getresponse())["throttled"])


async def run_fleet(contestant: Contestant, client: openai.AsyncOpenAI, tap: Tap, delay: float) -> Outcome:
    async def call(**request: Any) -> Any:
        return await client.chat.completions.create(**request)

    if contestant.tenacity:
        wait, stop = tenacity.wait_random_exponential(min=1, max=60), tenacity.stop_after_attempt(6)
        call = tenacity.retry(wait=wait, stop=stop, reraise=True)(call)
    await asyncio.sleep(delay)
    tokens: Counter[str] = Counter()
    start = time.monotonic()
    async with client:
        done = sum(await asyncio.gather(*(work(agent, call, tokens) for agent in range(AGENTS))))
    seconds = time.monotonic() - start
    floor = (tokens["charged"] - TPM) * 60 / TPM + LATENCY if done == AGENTS else None
    return Outcome(done, refusals_at(tap.provider), tap.peak_retries(), tokens["wasted"], seconds, floor)


async def measure(binary: Path, gateways: list[Gateway]) -> dict[str, Outcome]:
    def simulator(site: Site) -> Launch:
        return Launch([str(binary), "sim", f"--listen=127.0.0.1:{site.port}", f"--tpm={TPM}", f"--latency={LATENCY}"])

    messages(STEP_BYTES)  # the first use writes the corpus, which would hold up the first fleet
    contestants = [Contestant("The SDK's defaults"), Contestant("Tenacity", tenacity=True)]
    contestants += [Contestant(gateway.name, gateway) for gateway in gateways]
    with contextlib.ExitStack() as stack:
        ready = []
        for contestant in contestants:
            tap = Tap(stack.enter_context(serving(simulator)).port)
            listener = await asyncio.start_server(tap.relay, "127.0.0.1", backlog=1024)
            stack.callback(listener.close)
            port, key, headers = listener.sockets[0].getsockname()[1], PROVIDER_KEY, {}
            if contestant.gateway:
                # On a thread, since a gateway may probe the tap before it listens.
                starting = serving(contestant.gateway.launch, port, retries=True)
                server = await asyncio.to_thread(stack.enter_context, starting)
                port, key, headers = server.port, server.launch.key, server.launch.headers
            client = openai.AsyncOpenAI(
                base_url=f"http://127.0.0.1:{port}/v1",
                api_key=key,
                default_headers=headers,
                http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
            )
            ready.append((contestant, client, tap))
        outcomes = await asyncio.gather(*(run_fleet(*fleet, STAGGER * turn) for turn, fleet in enumerate(ready)))
    return {contestant.name: outcome for contestant, outcome in zip(contestants, outcomes, strict=True)}
