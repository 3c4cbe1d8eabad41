"""Billing and key handling, through the vendors' own SDKs."""

import json
import os
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime

import anthropic
import openai
import pytest
from conftest import BINARY, ROOT
from google import genai
from helpers import MESSAGES, get, until
from websockets.exceptions import ConnectionClosedError
from websockets.sync.server import serve

from .conftest import ANSWER, USAGE, budget

PRICES = "[prices.m]\ninput = 2\noutput = 8\n"


def spent(gateway):
    return round(get(gateway, "/tidegate/v1/budgets")["budgets"][0]["spent"]["usd"], 6)


@pytest.mark.parametrize(
    ("more", "each", "refusal"),
    [(budget(0.02), "", "budget of"), (budget(5), "limits = [{ rpd = 2 }]", "limit of 2")],
)
def test_interactions_obey_budgets_and_limits(vendors, more, each, refusal):
    usage = {"total_input_tokens": 1000, "total_output_tokens": 400, "total_thought_tokens": 600}
    steps = [{"type": "model_output", "content": [{"type": "text", "text": "Ahoy"}]}]
    vendors.reply = lambda _: {"id": "i", "status": "completed", "steps": steps, "usage": usage}
    gateway = vendors.behind(PRICES + more, each)
    with genai.Client(api_key="key", http_options={"base_url": gateway.url}) as client:
        assert [client.interactions.create(model="m", input=text).output_text for text in "ab"] == ["Ahoy"] * 2
        with pytest.raises(Exception, match=refusal):
            client.interactions.create(model="m", input="c")
    assert (len(vendors.seen), spent(gateway)) == (2, 0.02)


def test_a_cut_interaction_ends_in_an_error_event(start, serve_http):
    def cut(request):
        request.rfile.read(int(request.headers["content-length"]))
        delta = {"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": "Ah"}}
        request.wfile.write(
            f"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: {json.dumps(delta)}\n\n".encode()
        )

    gateway = start("serve", "--upstream", f"http://127.0.0.1:{serve_http(cut)}")
    with genai.Client(api_key="key", http_options={"base_url": gateway.url}) as client:
        events = list(client.interactions.create(model="m", input="hi", stream=True))
    assert [event.event_type for event in events] == ["step.delta", "error"]


def test_fifty_uncapped_calls_overlap_under_a_small_budget(vendors):
    running, most, lock = 0, 0, threading.Lock()

    def slowly(_):
        nonlocal running, most
        with lock:
            running += 1
            most = max(most, running)
        time.sleep(1)
        with lock:
            running -= 1
        return ANSWER

    vendors.reply = slowly
    client = openai.OpenAI(api_key="key", base_url=vendors.behind(budget(5)).url + "/v1")
    with ThreadPoolExecutor(50) as threads:
        list(threads.map(lambda n: client.responses.create(model="gpt-6.1-sol", input=str(n)), range(50)))
    assert most >= 17


def test_a_background_response_is_charged_even_if_the_caller_never_polls_it(vendors):
    vendors.reply = lambda request: {"id": "resp_1", "status": "queued"} if request.command == "POST" else ANSWER
    gateway = vendors.behind(PRICES + budget(5))
    openai.OpenAI(api_key="key", base_url=gateway.url + "/v1").responses.create(model="m", input="hi", background=True)
    until(lambda: spent(gateway) == 0.01)
    assert vendors.seen[-1][2] == "/v1/responses/resp_1" and vendors.seen[-1][3]["authorization"] == "Bearer key"


def test_a_websocket_is_charged_and_is_closed_when_the_budget_is_spent(start):
    def answer(socket):
        for _ in socket:
            socket.send(json.dumps({"type": "response.done", "response": {"status": "completed", "usage": USAGE}}))

    with serve(answer, "127.0.0.1", 0) as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        upstream = f"http://127.0.0.1:{provider.socket.getsockname()[1]}"
        gateway = start("serve", "--upstream", upstream, config=PRICES + budget(0.015))
        client = openai.OpenAI(api_key="key", base_url=gateway.url + "/v1")
        with client.realtime.connect(model="m") as connection:
            for _ in range(2):
                connection.response.create()
                assert connection.recv().type == "response.done"
            connection.response.create()
            with pytest.raises(ConnectionClosedError, match="1008.*budget"):
                connection.recv()
        with pytest.raises(Exception, match="429"), client.realtime.connect(model="m"):
            pass
    assert spent(gateway) == 0.02


def test_tidegate_run_sends_an_identity_token_only_to_anthropic(vendors, tmp_path):
    message = ANSWER | {"content": [{"type": "text", "text": "Ahoy"}]}
    token = {"access_token": "sk-ant-oat01-x", "token_type": "Bearer", "expires_in": 3600}
    vendors.reply = lambda request: token if "oauth" in request.path else message
    (tmp_path / "identity").write_text("an-identity-token")
    env = os.environ | {
        "OPENAI_BASE_URL": vendors.urls["openai"],
        "ANTHROPIC_BASE_URL": vendors.urls["anthropic"],
        "GOOGLE_GEMINI_BASE_URL": vendors.urls["gemini"],
        "ANTHROPIC_IDENTITY_TOKEN_FILE": str(tmp_path / "identity"),
        "ANTHROPIC_FEDERATION_RULE_ID": "fdrl_1",
        "ANTHROPIC_ORGANIZATION_ID": "org_1",
    }
    program = f"import anthropic; anthropic.Anthropic().messages.create(model='m', max_tokens=9, messages={MESSAGES})"
    subprocess.run([BINARY, "run", "--", sys.executable, "-c", program], env=env, check=True, timeout=60)
    assert [(vendor, path) for vendor, _, path, _ in vendors.seen] == [
        ("anthropic", "/v1/oauth/token"),
        ("anthropic", "/v1/messages"),
    ]


def test_fetching_batch_results_never_sends_a_tidegate_key_to_anthropic(vendors, tmp_path):
    def reply(request):
        address = vendors.urls["anthropic"] + "/v1/messages/batches/b1/results"
        ended = {"id": "b1", "processing_status": "ended", "results_url": address}
        return {"custom_id": "a", "result": {"type": "expired"}} if request.path.endswith("results") else ended

    vendors.reply, keys = reply, tmp_path / "keys.toml"
    made = subprocess.run(
        [BINARY, "keys", "create", "a", "--passthrough", "--keys", keys], capture_output=True, text=True
    )
    gateway = vendors.behind(f"[server]\nkeys = '{keys}'", "api_key_env = 'KEY'", {"KEY": "the-providers"})
    client = anthropic.Anthropic(api_key=made.stdout.strip(), base_url=gateway.url)
    assert [result.custom_id for result in client.messages.batches.results("b1")] == ["a"]
    assert [headers["x-api-key"] for *_, headers in vendors.seen] == ["the-providers"] * 2


def test_database_files_are_private_even_in_a_world_readable_folder(start, sim, tmp_path):
    folder = tmp_path / "shared"
    folder.mkdir(mode=0o755)
    (folder / "tidegate.db").touch(mode=0o644)
    start("serve", "--upstream", sim.url, "--data-dir", str(folder))
    program = f"import asyncio, tidegate; asyncio.run(tidegate.Tasks([], data_dir='{folder}').__aenter__())"
    subprocess.run([sys.executable, "-c", program], check=True)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.glob("*.db*")}
    assert {"tidegate.db", "tidegate.db-wal", "tasks.db"} <= set(modes) and set(modes.values()) == {0o600}


def test_check_reports_the_age_of_the_prices_and_retiring_models(tmp_path):
    (tmp_path / "c.toml").write_text("[providers.a]\nkind = 'openai'\n[routes.r]\ntargets = ['a/gpt-4o', 'a/new']")
    said = subprocess.run([BINARY, "check", "--config", tmp_path / "c.toml"], capture_output=True, text=True).stdout
    renewed = json.loads((ROOT / "crates/engine/src/config/prices.json").read_text())["renewed"]
    days = (datetime.now(UTC).date() - date.fromisoformat(renewed)).days
    assert f"renewed {renewed}, {days} day" in said
    assert "a/gpt-4o (shuts down on 2027-01-14" in said and "a/new (no known price)" in said
