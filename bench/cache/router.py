"""Tidegate beside vllm-router, in front of simulated servers."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.cache.workload import BATCH, MODEL, Task, Workload, run
from bench.common.harness import free_port
from bench.common.peers import Launch, Site, from_pypi, tidegates
from bench.common.servers import serving

CONTESTANTS = ["direct", "vllm-router", "tidegate"]


@dataclass(frozen=True)
class Simulator:
    program: Path
    cache_tokens: int
    slots: int
    prefill: int
    latency: float

    def launch(self, site: Site) -> Launch:
        command = [str(self.program), "sim", f"--listen=127.0.0.1:{site.port}", "--prompt-cache=server"]
        command += [f"--cache-tokens={self.cache_tokens}", f"--slots={self.slots}", f"--prefill={self.prefill}"]
        return Launch([*command, f"--latency={self.latency}", "--spread=0"])


def settings(server: Simulator, workload: Workload) -> dict[str, dict[str, object]]:
    """Program scheduling is the router's only mode that holds calls back. The simulator gives it no engine metrics.

    Its policies alone (cache_aware, consistent_hash, sticky_least_loaded) only choose a server. These were also tried,
    and were no faster: binding by hash or in turn, a global queue, first-come resumption, a lower watermark, no
    batch-gain admission, longer windows, and a retention time and end-of-task hint in each request.
    """
    told: dict[str, object] = {"token_capacity_per_dp_rank": server.cache_tokens}
    balanced: dict[str, object] = {"binding_strategy": "least_program_count"}
    tuned = balanced | {
        # A program loses its place after every call until this many pauses are sampled, by default 100.
        "stats_window_size": 1,
        # A finished program keeps its place for this long, and the router looks for free places this often.
        "max_acting_ttl_seconds": workload.pause + 0.15,
        "metrics_interval_seconds": 0.05,
    }
    fitting = max(1, round(server.cache_tokens / workload.final_tokens))
    return {
        "told the capacity": balanced | told,
        "tuned, told the capacity": tuned | told,
        "tuned, told how many tasks fit": tuned | {"max_active_programs_per_target": fitting},
    }


def launch_router(program: str, scheduling: dict[str, object], urls: list[str], site: Site) -> Launch:
    command = [program, "--host=127.0.0.1", f"--port={site.port}", "--log-level=error", "--listen-backlog=4096"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}", "--worker-startup-check-interval=1"]
    # `auto` lets the session header name a program.
    config = json.dumps({"enable_key": "auto", "token_count_mode": "estimated"} | scheduling)
    command += ["--policy=consistent_hash", "--enable-program-scheduling", f"--program-scheduling-config-json={config}"]
    return Launch([*command, "--worker-urls", *urls], {"HF_HUB_OFFLINE": "1"})


def launch_tidegate(binary: Path, urls: list[str], site: Site) -> Launch:
    if len(urls) == 1:
        return tidegates(binary)[1].launch(site)
    config = [f'[providers.s{index}]\nkind = "openai"\nbase_url = "{url}"' for index, url in enumerate(urls)]
    config += [f"[routes.{MODEL}]\ntargets = {json.dumps([[f's{index}/{MODEL}' for index in range(len(urls))]])}"]
    (site.folder / "tidegate.toml").write_text("\n".join(config))
    command = [str(binary), "serve", f"--listen=127.0.0.1:{site.port}", "--data-dir=data"]
    return Launch([*command, "--config=tidegate.toml"])


def measure(binary: Path, server: Simulator, count: int, workload: Workload, only: list[str]) -> dict[str, list[Task]]:
    """One contestant at a time, on new servers, since fleets that run side by side compete for the CPU."""

    def contest(gateway: Callable[[list[str], Site], Launch] | None, fleets: int = 1) -> list[list[Task]]:
        with contextlib.ExitStack() as stack:
            ports = [stack.enter_context(serving(server.launch)).port for _ in range(count)]
            urls = [f"http://127.0.0.1:{port}" for port in ports]
            port = stack.enter_context(serving(partial(gateway, urls), ports[0])).port if gateway else ports[0]
            return [run(workload, port, BATCH, fleet) for fleet in range(fleets)]

    results = {}
    if "direct" in only and count == 1:
        results["Direct"] = contest(None)[0]
    if "vllm-router" in only:
        program, version = from_pypi("vllm-router")
        for name, config in settings(server, workload).items():
            results[f"vllm-router {version}, {name}"] = contest(partial(launch_router, program, config))[0]
    if "tidegate" in only:
        # Tidegate is told nothing, so the first fleet pays for what it learns.
        results["Tidegate"], results["Tidegate, next fleet"] = contest(partial(launch_tidegate, binary), fleets=2)
    return results
