"""A real llama.cpp server that has more conversations than slots, with and without Tidegate."""

from __future__ import annotations

import contextlib
import http.client
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.cache.workload import BATCH, Task, Workload, run
from bench.common.peers import Launch, Site, tidegates
from bench.common.servers import START_SECONDS, serving

CONTESTANTS = {"direct": "Direct", "batch": "Tidegate, `batch`", "no-profile": "Tidegate, no profile"}


@dataclass(frozen=True)
class Llama:
    program: Path
    model: Path
    slots: int
    cache_ram: str  # MiB of host memory for conversations that lose their slot, or "default"


def healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


@contextlib.contextmanager
def loaded(llama: Llama, workload: Workload) -> Iterator[int]:
    """Yields a new server's port. It listens before it has loaded the model."""

    def launch(site: Site) -> Launch:
        command = [str(llama.program), "--offline", "--host", "127.0.0.1", "--port", str(site.port)]
        command += ["--model", str(llama.model), "--threads", "1", "--parallel", str(llama.slots)]
        # Sizes are estimated from characters, so each slot gets room to spare.
        command += ["--ctx-size", str(4 * workload.final_tokens * llama.slots)]
        return Launch(command + ([] if llama.cache_ram == "default" else ["--cache-ram", llama.cache_ram]))

    with serving(launch) as server:
        deadline = time.monotonic() + START_SECONDS
        while not healthy(server.port):
            if time.monotonic() > deadline:
                raise SystemExit(f"{llama.program} did not load {llama.model}")
            time.sleep(0.1)
        yield server.port


def measure(binary: Path, llama: Llama, workload: Workload, contestants: list[str]) -> dict[str, list[Task]]:
    """One contestant at a time, since the server is bound by the CPU."""
    _, bare = tidegates(binary)
    results = {}
    for name in contestants:
        with contextlib.ExitStack() as stack:
            port = stack.enter_context(loaded(llama, workload))
            if name != "direct":
                port = stack.enter_context(serving(bare.launch, port)).port
            headers = BATCH if name == "batch" else {}
            # Every reply runs to its cap, so that each contestant does the same work.
            results[CONTESTANTS[name]] = run(workload, port, headers, ignore_eos=True, temperature=0)
    return results
