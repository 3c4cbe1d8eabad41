"""What a gateway adds to a call. Each is pinned to one core, and wrk and the upstream share another."""

from __future__ import annotations

import contextlib
import http.client
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from bench.common.harness import ROOT, compact, messages
from bench.common.peers import Gateway, Launch, Site, install_wrk
from bench.common.servers import Server, serving
from bench.common.upstream import MODEL, TEXT

CONNECTIONS = 16
PROMPTS = 64
GATEWAY_CORE, LOAD_CORE = 0, 1
DIRECT = "direct"


@dataclass(frozen=True)
class Case:
    label: str
    size: int
    mode: str

    @property
    def streamed(self) -> bool:
        return self.mode != "whole"

    def body(self, seed: int) -> str:
        turns = messages(round(self.size * random.Random(seed).uniform(0.8, 1.2)) - 120, seed)
        turns.insert(0, {"role": "system", "content": f"x-bench: {self.mode}"})
        return compact({"messages": turns, "model": MODEL, "stream": self.streamed})


CASES = {
    "1kb": Case("1 KB", 1000, "whole"),
    "100kb": Case("100 KB", 100_000, "whole"),
    "burst": Case("200 chunks in one write", 1000, "burst"),
    "split": Case("200 chunks in 200 writes", 1000, "split"),
    "paced": Case("200 chunks, 5 ms apart", 1000, "paced"),
}


@dataclass(frozen=True)
class Overhead:
    """Times are microseconds, by the name of the case."""

    cpu: dict[str, float]
    added_p50: dict[str, float]
    added_p99: dict[str, float]
    idle_megabytes: float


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
        connection.request("POST", "/v1/chat/completions", case.body(PROMPTS).encode(), headers(server))
        reply = connection.getresponse()
        answer = reply.read()
    if reply.status != 200 or text_of(answer.decode(), case.streamed) != TEXT:
        raise SystemExit(f"{name}, {case.label}: a wrong answer, with status {reply.status}: {answer[-500:]!r}")
    return len(answer)


class Load:
    """wrk, set up for one server and one case."""

    def __init__(self, name: str, server: Server, case: Case, bodies: Path) -> None:
        self.label, self.server, self.bodies = f"{name}, {case.label}", server, bodies
        # Ids and timings may differ in length, but by less than a chunk.
        self.shortest = whole_answer_bytes(name, server, case) - 32

    def run(self, seconds: float, connections: int) -> tuple[int, list[float]]:
        """The number of answers, and with one connection their latencies."""
        patience = f"{seconds + 60:.0f}s"
        command = ["taskset", "-c", str(LOAD_CORE), "wrk", "-t1", f"-c{connections}", f"-d{patience}"]
        command += [f"--timeout={patience}", f"--script={ROOT}/bench/gateways/requests.lua"]
        command += [f"--header={name}: {value}" for name, value in headers(self.server).items()]
        command += [f"{self.server.base_url}/chat/completions", "--"]
        command += map(str, (self.bodies, seconds, connections, self.shortest))
        report = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        match report.partition("result")[2].split():
            case [good, "0", *latencies]:
                return int(good), [float(latency) for latency in latencies]
            case [good, bad, *_]:
                raise SystemExit(f"{self.label}: {bad} answers were refused or cut short, and {good} whole")
        raise SystemExit(f"{self.label}: calls did not end\n{report}")

    def cpu_microseconds(self, seconds: float) -> float:
        before = self.server.cpu_seconds()
        answers, _ = self.run(seconds, CONNECTIONS)
        time.sleep(0.1)  # for bookkeeping that is done after the answer
        return (self.server.cpu_seconds() - before) / answers * 1e6


def static_upstream(site: Site) -> Launch:
    return Launch([sys.executable, str(ROOT / "bench/common/upstream.py"), str(site.port)])


def measure(gateways: list[Gateway], cases: list[str], seconds: float, rounds: int) -> dict[str, Overhead]:
    install_wrk()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        upstream = stack.enter_context(serving(static_upstream, core=LOAD_CORE))
        servers = {
            gateway.name: stack.enter_context(serving(gateway.launch, upstream.port, GATEWAY_CORE))
            for gateway in gateways
        }
        time.sleep(1.5)  # some go on starting after they listen
        idle = {name: server.resident_megabytes() for name, server in servers.items()}
        print("process ids:", {name: server.pid for name, server in servers.items()}, file=sys.stderr)

        loads: dict[tuple[str, str], Load] = {}
        for case in cases:
            (folder / case).write_text("\n".join(map(CASES[case].body, range(PROMPTS))), encoding="utf-8")
            for name, server in (servers | {DIRECT: upstream}).items():
                loads[name, case] = Load(name, server, CASES[case], folder / case)
                if name != DIRECT:
                    loads[name, case].run(seconds / 2, CONNECTIONS)  # warms pools and compilers

        timed = [case for case in cases if not CASES[case].streamed]
        cpu: dict[tuple[str, str], list[float]] = defaultdict(list)
        latencies: dict[tuple[str, str], list[float]] = defaultdict(list)
        for number in range(1, rounds + 1):
            for case in cases:
                for name in servers:
                    cpu[name, case].append(loads[name, case].cpu_microseconds(seconds))
                costs = "; ".join(f"{name} {cpu[name, case][-1]:,.0f}" for name in servers)
                print(f"round {number}, {CASES[case].label}, µs: {costs}", file=sys.stderr)
            for case in timed:
                for name in (*servers, DIRECT):
                    latencies[name, case] += loads[name, case].run(seconds / 2, 1)[1]

    def added(name: str, percentile: int) -> dict[str, float]:
        def of(samples: list[float]) -> float:
            return sorted(samples)[len(samples) * percentile // 100]

        return {case: of(latencies[name, case]) - of(latencies[DIRECT, case]) for case in timed}

    return {
        name: Overhead(
            {case: statistics.median(cpu[name, case]) for case in cases}, added(name, 50), added(name, 99), idle[name]
        )
        for name in servers
    }
