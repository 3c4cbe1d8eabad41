"""What is sent, which gateways get it, and the goals for Tidegate's cost."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from bench.common import agent
from bench.common.peers import BARE, BASELINE, OURS, TRANSLATED
from bench.common.script import MARK, Script
from bench.common.texts import KINDS, MIXED, Kind, messages
from bench.common.upstream import MODEL, TEXT, TRANSLATED_TEXT

AGENT_BYTES = 300_000
FAST = (OURS, "nginx", "vllm-router")
ALL = (*FAST, BARE, "Portkey", "LiteLLM")
TRANSLATORS = (OURS, BASELINE, "LiteLLM")


@dataclass(frozen=True)
class Case:
    """`script` takes a seed. A goal is the most that Tidegate should cost, as a ratio to that gateway."""

    label: str
    script: Callable[[int], Script]
    gateways: tuple[str, ...] = ALL
    goals: dict[str, float] = field(default_factory=dict)
    streamed: bool = False
    answer: str = TEXT


def prompt(size: int, seed: int, kind: Kind = MIXED, mode: str = "whole", model: str = MODEL) -> Script:
    turns = messages(round(size * random.Random(seed).uniform(0.8, 1.2)) - 140, seed, kind)
    turns.insert(0, {"role": "system", "content": f"Question {MARK}. x-bench: {mode}"})
    return Script.of(kind.dumps({"messages": turns, "model": model, "stream": mode != "whole"}))


def large(kind: Kind, gateways: tuple[str, ...]) -> Case:
    script = functools.partial(prompt, 100_000, kind=kind)
    return Case(f"100 KB of {kind.label}", script, gateways, {"nginx": 2.5, "vllm-router": 0.3})


def stream(label: str, mode: str, **goals: float) -> Case:
    return Case(label, functools.partial(prompt, 1000, mode=mode), goals=goals, streamed=True)


def translated(label: str, script: Callable[..., Script]) -> Case:
    script = functools.partial(script, model=TRANSLATED)
    return Case(f"{label}, translated", script, TRANSLATORS, {BASELINE: 0.5, "LiteLLM": 0.1}, answer=TRANSLATED_TEXT)


AGENT = functools.partial(agent.conversation, agent.CHAT, AGENT_BYTES, model=MODEL)
CASES = {
    "1kb": Case("1 KB", functools.partial(prompt, 1000), goals={"nginx": 1.5}),
    "100kb": large(MIXED, ALL),
    **{f"100kb-{name}": large(kind, FAST) for name, kind in KINDS.items()},
    "agent": Case("An agent's 300 KB conversation", AGENT),
    "burst": stream("200 chunks in one write", "burst"),
    "split": stream("200 chunks in 200 writes", "split"),
    "paced": stream("200 chunks, 5 ms apart", "paced", nginx=1.2),
    "translated-1kb": translated("1 KB", functools.partial(prompt, 1000)),
    "translated-100kb": translated("100 KB", functools.partial(prompt, 100_000)),
    "translated-agent": translated("An agent's 300 KB conversation", AGENT),
}
