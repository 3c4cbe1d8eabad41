"""The real Codex, over WebSocket, is held to limits and budgets."""

import asyncio
import itertools
import time
from types import SimpleNamespace

import aiohttp
import pytest
from cell import gateway, running
from clients import CLIENTS
from test_matrix import BINARY
from vendors.openai_api import OpenAI
from vendors.script import ANSWER, Script
from vendors.vendor import OUTPUT_TOKENS, listening

CODEX = CLIENTS["codex-ws"]


class TimedOpenAI(OpenAI):
    def begin(self, call, history):
        call.at = time.monotonic()
        super().begin(call, history)


@pytest.fixture
def session(tmp_path):
    """Runs a session of three turns, up to Codex's first error. `settings` are added to the provider's table."""
    home, work, config, output = (tmp_path / name for name in ("home", "work", "tidegate.toml", "codex.log"))
    home.mkdir()
    work.mkdir()
    script = Script(work)
    script.write_files()
    vendor = TimedOpenAI(script)

    async def run(settings):
        async with listening(vendor.routes()) as vendor_url:
            config.write_text(f"[providers.main]\nkind = 'openai'\nbase_url = '{vendor_url}'\n{settings}")
            async with gateway(BINARY.resolve(), config, {"HOME": str(tmp_path)}, tmp_path / "gateway.log") as url:
                async with running(*CODEX.command(url, vendor.key, home), output, cwd=work) as codex:
                    status = await asyncio.wait_for(codex.wait(), 60)
                async with aiohttp.request("GET", f"{url}/tidegate/v1/calls") as reply:
                    recorded = [(call["error"], call["usd"]) for call in reversed((await reply.json())["calls"])]
        for call in vendor.calls:
            assert call.status == 200, call.error
            # Codex sends this only on a WebSocket, so the call did not come from its fallback to HTTP.
            assert "x-codex-ws-stream-request-start-ms" in call.body["client_metadata"]
        text = output.read_text()
        is_done = status == 0 and ANSWER in text and script.edited
        return SimpleNamespace(is_done=is_done, output=text, calls=vendor.calls, recorded=recorded)

    return lambda settings: asyncio.run(run(settings))


def reasoning_is_codexs_copy(call):
    """Codex adds a null `content` to the reasoning that it sends back, and the gateway's copy has none."""
    return any("content" in item for item in call.body["input"] if item["type"] == "reasoning")


def test_codex_waits_for_a_rate_limit_and_finishes(session):
    result = session("limits = [{ rpm = 15, refill = 'continuous', burst = 1 }]\n")
    assert result.is_done, result.output
    assert [call.turn for call in result.calls] == [0, 1, 2]
    for earlier, later in itertools.pairwise(result.calls):
        assert later.at - earlier.at > 3
        assert earlier.issued in later.returned and not reasoning_is_codexs_copy(later)


def test_codex_is_stopped_by_a_daily_limit(session):
    result = session("limits = [{ rpd = 2 }]\n")
    assert (result.is_done, len(result.calls)) == (False, 2), result.output
    assert [error for error, _ in result.recorded[:3]] == [None, None, "quota_exhausted"]
    assert "is used up" in result.output


def test_codex_is_stopped_by_a_budget(session):
    prices = f"[prices.'{CODEX.model}']\ninput = 0\noutput = {1_000_000 / OUTPUT_TOKENS}\n"
    result = session(f"{prices}[[budgets]]\nscope = 'fleet'\nperiod = 'month'\nusd = 1.5\n")
    assert (result.is_done, len(result.calls)) == (False, 2), result.output
    assert result.recorded[:3] == [(None, 1), (None, 1), ("budget", None)]
    assert "Tidegate: the budget of" in result.output


def test_codex_sends_the_whole_input_again_if_the_gateway_cannot_hold_it(session):
    result = session("[server]\nmax_body_memory = '100KB'\n")
    assert result.is_done and reasoning_is_codexs_copy(result.calls[-1]), result.output
