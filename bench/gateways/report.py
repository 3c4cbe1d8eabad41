"""The tables, and their places in the docs."""

from __future__ import annotations

import re

from bench.common.harness import ROOT, against, table
from bench.common.peers import BARE, OURS
from bench.gateways.cases import CASES
from bench.gateways.fleet import AGENTS, Outcome
from bench.gateways.overhead import TIMED, Overhead

PAGE = ROOT / "docs/benchmarks.md"
MEMORY_GOAL = 20


def duration(microseconds: float) -> str:
    return f"{microseconds:,.0f} µs" if microseconds < 10_000 else f"{microseconds / 1000:,.1f} ms"


def cpu_table(results: dict[str, Overhead], versions: dict[str, str]) -> str:
    rows = [
        [CASES[case].label, *(duration(result.cpu[case]) if case in result.cpu else "" for result in results.values())]
        for case in results[OURS].cpu
    ]
    memory = (
        against(f"{result.idle_megabytes:.1f} MB", result.idle_megabytes, MEMORY_GOAL if name == OURS else None)
        for name, result in results.items()
    )
    head = ["CPU per request", *(f"{name} {versions.get(name, '')}" for name in results)]
    return table(head, [*rows, ["Idle memory", *memory]])


def ratio_table(results: dict[str, Overhead]) -> str:
    others = {name: result.cpu for name, result in results.items() if name not in (OURS, BARE) and result.cpu}

    def cell(case: str, name: str) -> str:
        if case not in others[name]:
            return ""
        ratio = results[OURS].cpu[case] / others[name][case]
        return against(f"{ratio:.{2 if ratio >= 0.1 else 3}f}", ratio, CASES[case].goals.get(name))

    rows = ([CASES[case].label, *(cell(case, name) for name in others)] for case in results[OURS].cpu)
    return table([f"{OURS}'s CPU", *(f"÷ {name}" for name in others)], rows) if others else ""


def latency_table(results: dict[str, Overhead]) -> str:
    cases = results[OURS].added_p50
    head = [f"{TIMED[case]}, {percentile}" for case in cases for percentile in ("p50", "p99")]
    rows = (
        [name, *(duration(added[case]) for case in cases for added in (result.added_p50, result.added_p99))]
        for name, result in results.items()
        if result.added_p50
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
