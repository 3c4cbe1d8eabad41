"""Agents that each hold one growing conversation, and what becomes of them."""

from __future__ import annotations

import contextlib
import http.client
import json
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from bench.common.harness import compact
from bench.common.peers import PROVIDER_KEY
from bench.common.texts import licence

MODEL = "local"
BATCH = {"x-tidegate-profile": "batch"}
WORDS = licence()
CHARS_PER_TOKEN = 4
TIMEOUT = 600  # the OpenAI SDK's


@dataclass(frozen=True)
class Workload:
    agents: int
    turns: int
    first_tokens: int
    step_tokens: int
    reply_tokens: int
    pause: float

    @property
    def final_tokens(self) -> int:
        return self.first_tokens + (self.turns - 1) * self.step_tokens + self.turns * self.reply_tokens


@dataclass
class Task:
    input_tokens: int = 0
    cached_tokens: int = 0
    seconds: float | None = None  # only a task that finished has them


def prose(draw: random.Random, tokens: int) -> str:
    return " ".join(draw.choices(WORDS, k=2 * tokens))[: tokens * CHARS_PER_TOKEN]


def post(port: int, headers: dict[str, str], body: dict[str, object]) -> Any:
    # With hundreds of agents, the SDK's own CPU time would show in the results.
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        headers = headers | {"content-type": "application/json", "authorization": f"Bearer {PROVIDER_KEY}"}
        headers["x-stainless-read-timeout"] = str(TIMEOUT)
        connection.request("POST", "/v1/chat/completions", compact(body).encode(), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise http.client.HTTPException(response.status, response.read())
        return json.load(response)


def run(workload: Workload, port: int, headers: dict[str, str], fleet: int = 0, **fields: object) -> list[Task]:
    """All agents start together. A call is not retried, and a task ends at its first failure.

    Each `fleet` has texts of its own.
    """
    ready = threading.Barrier(workload.agents)

    def converse(agent: int) -> Task:
        task, session, draw = Task(), f"agent-{agent}", random.Random(fleet * workload.agents + agent)
        messages: list[dict[str, str]] = []
        ready.wait()
        start = time.monotonic()
        for turn in range(workload.turns):
            time.sleep(workload.pause if turn else 0)
            text = prose(draw, workload.step_tokens if turn else workload.first_tokens)
            messages.append({"role": "user", "content": text})
            body: dict[str, object] = {"model": MODEL, "messages": messages, "max_tokens": workload.reply_tokens}
            try:
                reply = post(port, headers | {"x-session-id": session}, body | fields)
            except (OSError, http.client.HTTPException) as error:
                print(f"{session} failed: {error!r}", file=sys.stderr)
                return task
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            task.input_tokens += reply["usage"]["prompt_tokens"]
            task.cached_tokens += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        task.seconds = time.monotonic() - start
        return task

    # Not `with`, which after an interrupt would wait for the agents before their servers are stopped.
    return list(ThreadPoolExecutor(workload.agents).map(converse, range(workload.agents)))


def table(title: str, results: dict[str, list[Task]]) -> str:
    rows = [f"| {title} | Seconds | Mean task, seconds | Input from cache | Tasks done |", "|---|--:|--:|--:|--:|"]
    for name, tasks in results.items():
        done = [task.seconds for task in tasks if task.seconds is not None]
        # A fleet that lost tasks did less work, so its times compare with nothing.
        times = f"{max(done):.1f} | {statistics.mean(done):.1f}" if len(done) == len(tasks) else "- | -"
        share = sum(task.cached_tokens for task in tasks) / max(1, sum(task.input_tokens for task in tasks))
        rows.append(f"| {name} | {times} | {share:.2f} | {len(done)} of {len(tasks)} |")
    return "\n".join(rows)
