"""The tables, and their places in the docs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from bench.common.harness import ROOT
from bench.gateways.fleet import AGENTS, Outcome
from bench.gateways.overhead import CASES, Overhead

PAGE = ROOT / "docs/benchmarks.md"
OURS = "Tidegate"
# The most that Tidegate should cost, as a ratio to a peer.
BARS = {"vllm-router": {"1kb": 0.5, "100kb": 0.45, "burst": 0.5, "split": 0.5}, "nginx": {"paced": 1.2}}
MEMORY_BAR = 20


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |".replace("|  |", "| |") for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def duration(microseconds: float) -> str:
    return f"{microseconds:,.0f} µs" if microseconds < 10_000 else f"{microseconds / 1000:,.1f} ms"


def cpu_table(results: dict[str, Overhead], versions: dict[str, str]) -> str:
    ours = results[OURS]
    rows = []
    for name, result in results.items():
        memory = f"{result.idle_megabytes:.0f} MB" + (f" (goal {MEMORY_BAR})" if name == OURS else "")
        rows.append([f"{name} {versions.get(name, '')}".strip(), *map(duration, result.cpu.values()), memory])
    for name, bars in BARS.items():
        if peer := results.get(name):
            ratios = [
                f"{cost / peer.cpu[case]:.2f}" + (f" (goal {bars[case]})" if case in bars else "")
                for case, cost in ours.cpu.items()
            ]
            rows.append([f"**{OURS} ÷ {name}**", *ratios, f"{ours.idle_megabytes / peer.idle_megabytes:.2f}"])
    return table(["CPU per request", *(CASES[case].label for case in ours.cpu), "Idle memory"], rows)


def latency_table(results: dict[str, Overhead]) -> str:
    cases = results[OURS].added_p50
    head = [f"{CASES[case].label}, {percentile}" for case in cases for percentile in ("p50", "p99")]
    rows = (
        [name, *(duration(added[case]) for case in cases for added in (result.added_p50, result.added_p99))]
        for name, result in results.items()
    )
    return table(["Added latency", *head], rows) if cases else ""


def fleet_table(outcomes: dict[str, Outcome]) -> str:
    head = ["", f"Tasks done, of {AGENTS}", "429s at the provider", "Peak retries a second"]
    head += ["Tokens spent on failed tasks", "Time", "Time ÷ the least possible"]
    rows = (
        [
            name,
            *(f"{count:,}" for count in (outcome.done, outcome.refusals, outcome.peak_retries, outcome.wasted_tokens)),
            f"{outcome.seconds:.0f} s",
            f"{outcome.seconds / outcome.floor:.2f}" if outcome.floor else "unfinished",
        ]
        for name, outcome in outcomes.items()
    )
    return table(head, rows)


def rewrite(section: str, text: str) -> None:
    """Replaces what stands between the section's marks."""
    start, end = f"<!-- generated: {section} -->\n", "<!-- end -->"
    page, found = re.subn(f"{start}.*?{end}", lambda _: f"{start}\n{text}\n\n{end}", PAGE.read_text(), flags=re.DOTALL)
    if found != 1:
        raise SystemExit(f"{PAGE} must have one section marked {start}")
    PAGE.write_text(page)
