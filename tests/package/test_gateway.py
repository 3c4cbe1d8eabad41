import asyncio
import json
import os
import socket
import subprocess
import sys
import urllib.request

import aiohttp
import anthropic
import httpx
import openai
import pytest
import requests
import tidegate
from conftest import BINARY
from google import genai
from helpers import MESSAGES, stats

BUDGETS = "[[budgets]]\nscope = 'agent'\nperiod = 'day'\ntokens = 1_000_000\n"


def spenders(url):
    with urllib.request.urlopen(url + "/tidegate/v1/budgets", timeout=5) as reply:
        return {budget["name"]: budget["spent"]["tokens"] for budget in json.load(reply)["budgets"]}


def test_concurrent_runs_on_one_client_keep_their_own_names(sim, configure):
    configure(BUDGETS)

    async def run(client, name, calls):
        with tidegate.scope(agent=name):
            replies = [await client.chat.completions.create(model="sim", messages=MESSAGES) for _ in range(calls)]
        return name, sum(reply.usage.total_tokens for reply in replies)

    async def main():
        async with tidegate.gateway(upstream=sim.url) as gateway, openai.AsyncOpenAI(api_key="k") as client:
            used = await asyncio.gather(*(run(client, f"Zoë 潮 {number}", number) for number in range(1, 6)))
            assert spenders(gateway.url) == dict(used)

    asyncio.run(main())


def test_every_sdk_and_http_client_reaches_the_gateway_with_its_agent_name(sim, configure):
    configure(BUDGETS)

    async def with_aiohttp(url, json):
        async with aiohttp.ClientSession() as session, session.post(url, json=json) as response:
            await response.read()

    with tidegate.gateway(upstream=sim.url) as gateway, genai.Client(api_key="k") as google:
        url, body = gateway.base_url + "/chat/completions", {"model": "sim", "messages": MESSAGES}
        calls = {
            "openai": lambda: openai.OpenAI(api_key="k").responses.create(model="sim", input="Hello"),
            "anthropic": lambda: anthropic.Anthropic(api_key="k").messages.create(max_tokens=9, **body),
            "google": lambda: google.models.generate_content(model="sim", contents="Hello"),
            "google async": lambda: asyncio.run(google.aio.models.generate_content(model="sim", contents="Hello")),
            "httpx é": lambda: httpx.post(url, json=body),
            "requests é": lambda: requests.post(url, json=body, timeout=30),
            "aiohttp é": lambda: asyncio.run(with_aiohttp(url, body)),
        }
        for name, call in calls.items():
            with tidegate.scope(agent=name):
                call()
        assert spenders(gateway.url).keys() == calls.keys()


def test_scope_headers_are_sent_only_to_the_gateway(sim, provider):
    other = provider((200, {}))
    with tidegate.gateway(upstream=sim.url), tidegate.scope(agent="ada", task="t"):
        httpx.get(other.url)
        assert tidegate.headers() == {"x-tidegate-agent": "ada", "x-tidegate-task": "t"}
    assert "x-tidegate-agent" not in other.headers[0] and tidegate.headers() == {}


def test_the_gateway_shares_pools_with_backends_and_restores_the_environment(sim, monkeypatch, configure):
    configure(f"[providers.main]\nkind = 'openai'\nbase_url = '{sim.url}'\n[[providers.main.limits]]\nrpd = 2\n")
    monkeypatch.setenv("OPENAI_BASE_URL", sim.url + "/v1")
    before = dict(os.environ)
    with tidegate.gateway() as gateway:
        with tidegate.gateway() as inner:
            assert os.environ["OPENAI_BASE_URL"] == inner.base_url
        client, llm = openai.OpenAI(api_key="k"), tidegate.OpenAIBackend("sim")
        assert str(client.base_url).startswith(gateway.url) and llm.complete_sync(MESSAGES).served_by == "main/sim"
        client.chat.completions.create(model="sim", messages=MESSAGES)
        with pytest.raises(tidegate.QuotaExhaustedError):
            llm.complete_sync(MESSAGES)
    assert (dict(os.environ), stats(sim)["requests"]) == (before, 2)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(gateway.url.rsplit(":")[-1])))


def test_an_sdks_calls_draw_on_a_reservation(sim, configure):
    configure(f"[providers.main]\nkind = 'openai'\nbase_url = '{sim.url}'\n[[providers.main.limits]]\nrpd = 4\n")
    llm = tidegate.OpenAIBackend("sim", base_url=sim.url, api_key="k")
    with tidegate.gateway(), tidegate.reserve(llm, calls=3):
        openai.OpenAI(api_key="k").chat.completions.create(model="sim", messages=MESSAGES)
        with pytest.raises(tidegate.QuotaExhaustedError), tidegate.scope(task="other"), tidegate.reserve(llm, calls=2):
            pass
    with tidegate.reserve(llm, calls=3):
        assert llm.complete_sync(MESSAGES).text


def test_scope_names_calls_under_the_run_command(sim, tmp_path):
    (tmp_path / "budgets.toml").write_text(BUDGETS)
    program = (
        "import os, httpx, openai, tidegate\n"
        "with tidegate.scope(agent='ada'):\n"
        "    openai.OpenAI(api_key='k').responses.create(model='sim', input='Hello')\n"
        "print(httpx.get(os.environ['TIDEGATE_URL'] + '/tidegate/v1/budgets').json()['budgets'][0]['name'])"
    )
    command = [
        BINARY,
        "run",
        "--upstream",
        sim.url,
        "--config",
        tmp_path / "budgets.toml",
        sys.executable,
        "-c",
        program,
    ]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120).stdout == "ada\n"
