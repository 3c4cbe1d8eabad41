"""Sends a case to a server with wrk, and checks every answer."""

from __future__ import annotations

import contextlib
import http.client
import itertools
import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from bench.common.harness import ROOT
from bench.common.servers import Server
from bench.gateways.cases import Case

CONNECTIONS = 16
# More than the connections, so that a conversation's call has ended before its next is sent.
SCRIPTS = 32
RUNS = itertools.count(1)


@dataclass(frozen=True)
class Run:
    """The latencies are microseconds, and only a run on one connection has them."""

    answers: int
    seconds: float
    cpu_seconds: float
    latencies: list[float]

    @property
    def cpu_microseconds(self) -> float:
        return self.cpu_seconds / self.answers * 1e6


def write_scripts(case: Case, file: Path) -> Path:
    file.write_text("\n".join(case.script(seed).line() for seed in range(SCRIPTS)), encoding="utf-8")
    return file


def headers(server: Server) -> dict[str, str]:
    return {"content-type": "application/json", "authorization": f"Bearer {server.launch.key}"} | server.launch.headers


def text_of(answer: str, streamed: bool) -> str:
    if not streamed:
        return str(json.loads(answer)["choices"][0]["message"]["content"])
    *events, last = (line.removeprefix("data: ") for line in answer.splitlines() if line.startswith("data: "))
    choices = (choice for event in events for choice in json.loads(event)["choices"])
    return "".join(choice["delta"].get("content") or "" for choice in choices) if last == "[DONE]" else ""


def whole_answer_bytes(name: str, server: Server, case: Case) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", "/v1/chat/completions", next(case.script(SCRIPTS).bodies()), headers(server))
        reply = connection.getresponse()
        answer = reply.read()
    if reply.status != 200 or text_of(answer.decode(), case.streamed) != case.answer:
        raise SystemExit(f"{name}, {case.label}: a wrong answer, with status {reply.status}: {answer[-500:]!r}")
    return len(answer)


class Load:
    """wrk, set up for one server and one case, and pinned to `cores`."""

    def __init__(self, name: str, server: Server, case: Case, scripts: Path, cores: int | str) -> None:
        self.label, self.server, self.scripts, self.cores = f"{name}, {case.label}", server, scripts, cores
        # Ids and timings may differ in length, but by less than a chunk.
        self.shortest = whole_answer_bytes(name, server, case) - 32
        self.expected = "[DONE]" if case.streamed else case.answer

    def run(self, seconds: float, connections: int = CONNECTIONS) -> Run:
        patience = f"{seconds + 60:.0f}s"
        command = ["taskset", "-c", str(self.cores), "wrk", "-t1", f"-c{connections}", f"-d{patience}"]
        command += [f"--timeout={patience}", f"--script={ROOT}/bench/gateways/requests.lua"]
        command += [f"--header={name}: {value}" for name, value in headers(self.server).items()]
        command += [f"{self.server.base_url}/chat/completions", "--"]
        command += map(str, (self.scripts, next(RUNS), seconds, connections, self.shortest, self.expected))
        before = self.server.cpu_seconds()
        report = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        time.sleep(0.1)  # for bookkeeping that is done after the answer
        match report.partition("result")[2].split():
            case [good, "0", taken, *latencies]:
                return Run(int(good), float(taken), self.server.cpu_seconds() - before, [*map(float, latencies)])
            case [good, bad, *_]:
                raise SystemExit(f"{self.label}: {bad} answers were refused, slowed or cut short, and {good} whole")
        raise SystemExit(f"{self.label}: calls did not end\n{report}")
