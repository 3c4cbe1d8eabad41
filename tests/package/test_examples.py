import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BINARY, ROOT
from helpers import stats

FOUR_CALLS = r"plan: \w.*\ntool: tide: high water.*\nsummary: \w.*\nverdict: \w"


@pytest.mark.parametrize(
    ("command", "expected", "calls"),
    [
        ([Path(BINARY).parent / "examples" / "agent"], FOUR_CALLS, 4),
        ([sys.executable, ROOT / "examples" / "agent.py"], FOUR_CALLS, 4),
        ([sys.executable, ROOT / "examples" / "with_langgraph.py"], r"(\w+: approved=True: \w.*\n){2}", 2),
        ([sys.executable, ROOT / "examples" / "with_openai_agents.py"], r"tool: tide\nanswer: \w", 2),
    ],
)
def test_an_example_finishes_although_its_provider_fails_at_first(start, monkeypatch, command, expected, calls):
    sim = start("sim", "--latency", "0.02", "--reply-tokens", "8", "--fault-rate", "0.3", "--seed", "2")
    monkeypatch.setenv("OPENAI_BASE_URL", sim.url + "/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert re.match(expected, ran.stdout), ran.stdout + ran.stderr
    assert stats(sim)["served"] == calls and stats(sim)["faults"] > 0
