"""Real clients survive an outage. This is a part of the matrix, and bench/agents.py runs all of it."""

import os
from pathlib import Path

import pytest
from cell import Cell, run
from matrix import CLIS, SDKS

BINARY = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target")) / "debug" / "tidegate"
CELLS = [
    Cell("claude-code", "openai", "middle", "planted"),
    Cell("claude-code", "gemini", "one-turn"),
    Cell("claude-code", "second-key", "middle"),
    Cell("claude-code", "deepseek", "middle"),
    Cell("claude-code", "openai", "start", "cache"),
    Cell("codex", "anthropic", "one-turn"),
    Cell("codex", "gemini", "middle", "planted"),
    Cell("codex", "anthropic", "start", "cache"),
    Cell("codex-older", "gemini", "start"),
    Cell("codex-ws", "anthropic", "middle"),
    Cell("codex-ws", "second-key", "one-turn"),
    Cell("gemini-cli", "anthropic", "middle", "planted"),
    Cell("gemini-cli", "openai", "one-turn"),
    Cell("gemini-cli", "deepseek", "start"),
    Cell("sdk-chat", "gemini", "start"),
    Cell("sdk-chat", "mistral", "middle"),
    Cell("sdk-responses", "anthropic", "middle"),
    Cell("sdk-responses", "second-key", "one-turn"),
    Cell("sdk-anthropic", "openai", "one-turn"),
    Cell("sdk-google", "openai", "middle", "planted"),
    Cell("sdk-google", "second-key", "middle"),
]


@pytest.mark.parametrize("client", [*CLIS, *SDKS, "codex-ws"])
def test_a_client_ends_its_session_at_its_own_vendor(client):
    result = run(Cell(client), BINARY)
    assert not result.faults and not result.rejections, result.explain()


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_a_session_survives_an_outage(cell):
    result = run(cell, BINARY.resolve())
    assert not result.faults, result.explain()
