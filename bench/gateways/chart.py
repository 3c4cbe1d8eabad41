"""CPU per request as an SVG: a panel for each of a few cases, on one logarithmic scale."""

from __future__ import annotations

import math

from bench.common.peers import BARE, OURS
from bench.gateways.cases import CASES
from bench.gateways.overhead import Overhead
from bench.gateways.report import duration

SHOWN = ("1kb", "100kb", "agent", "paced", "translated-agent")
WIDTH, LEFT, RIGHT, ROW = 860, 320, 80, 18
# The chart brings its own background, since a page's theme need not be the system's.
STYLE = """
svg { --paper: #fff; --ink: #1f2328; --rule: #d8dee4; --peer: #6e7781; --ours: #0969da }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --rule: #30363d; --peer: #9198a1; --ours: #58a6ff }
}
rect { fill: var(--paper) }
line { stroke: var(--rule) }
circle { fill: var(--peer) }
text { fill: var(--ink); font: 12px system-ui, sans-serif; dominant-baseline: central }
.value { stroke: var(--paper); stroke-width: 4; paint-order: stroke }
.heading { font-size: 13px; font-weight: 600 }
.ours circle, .ours text { fill: var(--ours); font-weight: 600 }
"""
TITLE = "CPU per request, on a logarithmic scale. Further left is better."


def chart(results: dict[str, Overhead]) -> str:
    panels = {
        case: {name: result.cpu[case] for name, result in results.items() if case in result.cpu and name != BARE}
        for case in SHOWN
    }
    powers = [math.log10(cost) for costs in panels.values() for cost in costs.values()]
    low, high = math.floor(min(powers)), max(powers)

    def x(power: float) -> int:
        return round(LEFT + (power - low) / (high - low) * (WIDTH - LEFT - RIGHT))

    ticks = range(low, math.floor(high) + 1)
    parts = [f'<text class="heading" x="16" y="22">{TITLE}</text>']
    y = 54
    for case, costs in panels.items():
        parts.append(f'<text class="heading" x="16" y="{y}">{CASES[case].label}</text>')
        for power in ticks:
            label = f"{10**power} µs" if power < 3 else f"{10 ** (power - 3):,} ms"
            parts.append(f'<text x="{x(power)}" y="{y}" text-anchor="middle" opacity=".7">{label}</text>')
            parts.append(f'<line x1="{x(power)}" x2="{x(power)}" y1="{y + 9}" y2="{y + ROW * len(costs) + 9}"/>')
        for name, cost in costs.items():
            y += ROW
            dot = x(math.log10(cost))
            parts.append(
                f'<g class="{"ours" if name == OURS else "peer"}"><text x="16" y="{y}">{name}</text>'
                f'<line x1="{LEFT}" x2="{dot}" y1="{y}" y2="{y}"/><circle cx="{dot}" cy="{y}" r="4.5"/>'
                f'<text class="value" x="{dot + 10}" y="{y}">{duration(cost)}</text></g>'
            )
        y += 2 * ROW
    size = f'width="{WIDTH}" height="{y - ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y - ROW}" role="img">'
    return "\n".join([head, f'<title>{TITLE}</title><style>{STYLE}</style><rect {size} rx="6"/>', *parts, "</svg>\n"])
