"""The prompt cache's figures agree in the dashboard, `tidegate status` and the summary of `tidegate run`."""

import json
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import BINARY
from playwright.sync_api import expect

from .workload import call

# 10,000 tokens, so that a write costs $0.03 extra and a read saves $0.09.
PROMPT = "tide" * 9996
PRICES = "[prices.priced]\ninput = 10\ncache_read = 1\ncache_write = 13\noutput = 0\n"
PROGRAM = """
import os, sys, types
from helpers import chat
gateway = types.SimpleNamespace(url=os.environ["OPENAI_BASE_URL"])
for _ in range(int(sys.argv[2])):
    chat(gateway, model=sys.argv[1], messages=[{"role": "user", "content": sys.argv[3]}])
"""


@pytest.mark.parametrize(
    ("model", "calls", "on_page", "in_terminal"),
    [
        ("priced", 4, "75%, saved $0.24", "75% of input read from the prompt cache, which saved $0.2400\n"),
        ("priced", 1, "0%, cost $0.03 extra", "0% of input read from the prompt cache, which cost $0.0300 more than"),
        ("unpriced", 2, "50%", "50% of input read from the prompt cache\n"),
    ],
)
def test_every_place_shows_the_same_figures(start, visit, tmp_path, model, calls, on_page, in_terminal):
    def upstream():
        return "--upstream", start("sim", "--latency", "0.02", "--prompt-cache", "hosted").url

    gateway = start("serve", *upstream(), config=PRICES)
    assert [call(gateway, "reader", PROMPT, model=model) for _ in range(calls)] == [200] * calls
    expect(visit(gateway).get_by_role("region", name="Totals").get_by_text(on_page, exact=True)).to_be_visible()
    agent = visit(gateway, "agents").get_by_role("row").filter(has_text="reader")
    expect(agent.locator("[data-title='Prompt cache']")).to_have_text(on_page.replace(", ", ""))
    assert in_terminal in subprocess.check_output([BINARY, "status", "--url", gateway.url], text=True)

    (tmp_path / "prices.toml").write_text(PRICES)
    program = [sys.executable, "-c", PROGRAM, model, str(calls), PROMPT]
    command = [BINARY, "run", *upstream(), "--config", tmp_path / "prices.toml", "--", *program]
    run = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, check=True)
    assert in_terminal in run.stderr


def test_a_call_shows_its_own_figures_and_none_if_it_used_no_cache(start, visit):
    sim = start("sim", "--latency", "0.02", "--prompt-cache", "hosted")
    gateway = start("serve", "--upstream", sim.url, config=PRICES)
    for agent, text in [("writer", PROMPT), ("reader", PROMPT), ("brief", "Hello")]:
        assert call(gateway, agent, text, model="priced") == 200
    rows = visit(gateway, "calls").get_by_role("group")
    expect(rows).to_have_count(3)
    for row in rows.all():
        row.locator("summary").click()
    expect(rows).to_have_text(
        [
            re.compile(r"brief(?!.*Prompt cache).*Cost"),
            re.compile(r"reader.*Prompt cache100%, saved \$0\.09"),
            re.compile(r"writer.*Prompt cache0%, cost \$0\.03 extra"),
        ]
    )


def test_a_call_that_waits_for_the_cache_says_so(start, visit):
    sim = start("sim", "--latency", "4", "--spread", "0", "--prompt-cache", "hosted")
    gateway = start("serve", "--upstream", sim.url)
    page = visit(gateway, "calls")
    expect(page.get_by_role("main")).to_contain_text("No calls yet")
    system = [{"type": "text", "text": PROMPT, "cache_control": {"type": "ephemeral"}}]

    def ask(number):
        messages = [{"role": "user", "content": f"Question {number}"}]
        body = json.dumps({"model": "claude-sonnet-4-6", "max_tokens": 9, "system": system, "messages": messages})
        urllib.request.urlopen(f"{gateway.url}/v1/messages", body.encode(), timeout=30).close()

    with ThreadPoolExecutor(8) as callers:
        callers.map(ask, range(8))
        expect(page.get_by_role("group").first).to_contain_text("Waiting for the cache")
    page.get_by_role("group").first.locator("summary").click()
    expect(page.get_by_role("list", name="Timeline")).to_contain_text(re.compile("Held.*waiting for the cache.*Sent"))
