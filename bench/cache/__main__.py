"""Agents whose conversations overfill a server's prefix cache: `bench/run cache router|llama`. Stays on loopback."""

from __future__ import annotations

import argparse
from dataclasses import fields, replace
from pathlib import Path

from bench.cache import llama, router
from bench.cache.workload import Workload, table
from bench.common.harness import release_binary, stop_on_signals


def absolute(path: str) -> Path:
    return Path(path).absolute()


def add_shared(parser: argparse.ArgumentParser, sizes: Workload, slots: int) -> None:
    parser.add_argument("--binary", type=absolute, help="a tidegate to measure, in place of a new release build")
    parser.add_argument("--agents", type=int, default=sizes.agents, help="conversations for each server")
    parser.add_argument("--turns", type=int, default=sizes.turns)
    parser.add_argument("--first-tokens", type=int, default=sizes.first_tokens, help="size of the first message")
    parser.add_argument("--step-tokens", type=int, default=sizes.step_tokens, help="size of each later one")
    parser.add_argument("--reply-tokens", type=int, default=sizes.reply_tokens)
    parser.add_argument("--pause", type=float, default=sizes.pause, help="seconds between an agent's calls")
    parser.add_argument("--slots", type=int, default=slots, help="calls that a server runs at once")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run cache", description=__doc__)
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)

    simulated = benchmarks.add_parser("router", help=router.__doc__)
    add_shared(simulated, Workload(42, 9, first_tokens=7000, step_tokens=250, reply_tokens=50, pause=0.15), slots=24)
    simulated.add_argument("--sim-binary", type=absolute, help="another tidegate to simulate the servers")
    simulated.add_argument("--servers", type=int, nargs="+", default=[1, 4])
    simulated.add_argument("--cache-tokens", type=int, default=132_000, help="size of each server's prefix cache")
    simulated.add_argument("--prefill", type=int, default=36_000, help="uncached tokens that a server reads a second")
    simulated.add_argument("--latency", type=float, default=0.35, help="seconds that a reply takes after that")
    simulated.add_argument("--only", nargs="+", choices=router.CONTESTANTS, default=router.CONTESTANTS)

    real = benchmarks.add_parser("llama", help=llama.__doc__)
    # Without AVX, llama.cpp reads a batch of under 64 tokens about ten times slower per token, so steps are longer.
    add_shared(real, Workload(8, 6, first_tokens=260, step_tokens=68, reply_tokens=3, pause=0.1), slots=2)
    real.add_argument("--server", type=absolute, required=True, help="llama-server")
    real.add_argument("--model", type=absolute, required=True, help="a GGUF file")
    real.add_argument("--cache-ram", nargs="+", default=["0", "default"], help="MiB of host-memory cache, or `default`")
    real.add_argument("--only", nargs="+", choices=list(llama.CONTESTANTS), default=list(llama.CONTESTANTS))
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    stop_on_signals()
    binary = release_binary(arguments.binary)
    workload = Workload(*(getattr(arguments, field.name) for field in fields(Workload)))

    if arguments.benchmark == "router":
        sim = arguments.sim_binary or binary
        server = router.Simulator(sim, arguments.cache_tokens, arguments.slots, arguments.prefill, arguments.latency)
        for count in arguments.servers:
            fleet = replace(workload, agents=workload.agents * count)
            results = router.measure(binary, server, count, fleet, arguments.only)
            print(table(f"{count} server{'s' * (count > 1)}", results), end="\n\n", flush=True)
    else:
        for size in arguments.cache_ram:
            real = llama.Llama(arguments.server, arguments.model, arguments.slots, size)
            results = llama.measure(binary, real, workload, arguments.only)
            print(table(f"llama.cpp, host-memory cache: {size}", results), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
