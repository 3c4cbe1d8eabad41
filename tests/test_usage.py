"""The usage ledger and `tidegate usage`, against a provider that keeps its own bill."""

import csv
import io
import json
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from http.client import HTTPException

import pytest
from conftest import BINARY, create_key, run_command
from helpers import MESSAGES, chat, free_port, get, respond, until
from stored.programs import clock_at, running

PRICES = "[prices.'*']\ninput = 2.5\ncache_read = 0.25\noutput = 15\n[guards]\noff = ['loop', 'cost_velocity']\n"
FIGURES = ("calls", "input_tokens", "cached_tokens", "output_tokens", "usd")


@pytest.fixture
def provider(serve_http):
    """Bills each answer to the call's `user`, with the time and the gateway that `metadata` names."""

    def answer(request):
        body = json.loads(request.rfile.read(int(request.headers["content-length"])))
        del request.headers["content-length"]
        if random.random() < answer.error_rate:
            return respond(request, {"error": {"message": "busy"}}, 503, {"retry-after-ms": "10"})
        tokens_in, cached, out = random.randint(1000, 2000), random.randint(0, 1000), random.randint(1, 500)
        usd = (Decimal("2.5") * (tokens_in - cached) + Decimal("0.25") * cached + 15 * out) / 10**6
        figures = Counter(dict(zip(FIGURES, (1, tokens_in, cached, out, usd), strict=True)))
        answer.bill.append((body.get("user"), body.get("metadata"), time.monotonic(), figures))
        usage = {"prompt_tokens": tokens_in, "completion_tokens": out}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        with suppress(OSError):
            respond(request, {"choices": [{"message": {"content": "At noon."}}], "usage": usage})

    answer.bill, answer.error_rate = [], 0
    answer.url = f"http://127.0.0.1:{serve_http(answer)}"
    return answer


def report(*flags, env=None):
    return list(csv.DictReader(io.StringIO(run_command("usage", "--format", "csv", *flags, env=env))))


def figures_of(rows):
    return sum((Counter({name: Decimal(row[name]) for name in FIGURES}) for row in rows), Counter())


@pytest.fixture(params=["sqlite", "redis"])
def fake_time(request, tmp_path):
    """Returns the flags of a store and an environment, whose clocks are 8 s before the end of a month."""
    clock = clock_at(datetime(2031, 1, 31, 23, 59, 52, tzinfo=UTC).timestamp())
    if request.param == "sqlite":
        yield ("--data-dir", tmp_path / "state"), clock
        return
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with running(command, clock | {"LD_PRELOAD": f"{clock['LD_PRELOAD']} libc.so.6"}):
        yield ("--redis", f"redis://127.0.0.1:{port}"), clock


def test_three_replicas_match_the_bill_through_a_months_end_two_restarts_and_a_kill(
    start, provider, fake_time, tmp_path
):
    (store, clock), provider.error_rate = fake_time, 0.05
    keys = {team: create_key(tmp_path / "keys.toml", f"{team}-key", "--team", team, "--shared") for team in "ab"}
    viewer = {"TIDEGATE_KEY": create_key(tmp_path / "keys.toml", "viewer", "--role", "viewer")}

    def serve():
        flags = ("--upstream", provider.url, "--keys", tmp_path / "keys.toml", *store)
        return start("serve", *flags, config=PRICES, env=clock)

    def call_steadily(index):
        while not done.wait(0.01):
            team, agent, gateway = random.choice("ab"), f"agent-{random.randrange(5)}", gateways[index]
            headers = {"authorization": f"Bearer {keys[team]}", "x-tidegate-agent": agent}
            with suppress(OSError, HTTPException):
                chat(gateway, headers, user=f"{team} {agent}", metadata=gateway.url)

    gateways, done = [serve() for _ in range(3)], threading.Event()
    with ThreadPoolExecutor(6) as callers:
        try:
            calling = [callers.submit(call_steadily, index % 3) for index in range(6)]
            for index, how in enumerate([signal.SIGTERM, signal.SIGTERM, signal.SIGKILL]):
                time.sleep(2)
                stopped, stopped_at = gateways[index], time.monotonic()
                stopped.process.send_signal(how)
                assert stopped.process.wait(30) == (0 if how == signal.SIGTERM else -how)
                gateways[index] = serve()
            until(lambda: report(*store, "--since", "2031-02"))
            time.sleep(1)
        finally:
            done.set()
    [each.result() for each in calling]
    time.sleep(1)

    rows = report(*store, "--by", "month,team,agent")
    assert rows == report("--url", gateways[0].url, "--by", "month,team,agent", env=viewer)
    assert {row["month"] for row in rows} == {"2031-01", "2031-02"} and len(provider.bill) > 300
    for user in {user for user, *_ in provider.bill}:
        billed = [entry[1:] for entry in provider.bill if entry[0] == user]
        at_risk = [figures for url, at, figures in billed if url == stopped.url and at > stopped_at - 1]
        whole = sum((figures for *_, figures in billed), Counter())
        recorded = figures_of(row for row in rows if f"{row['team']} {row['agent']}" == user)
        assert whole - sum(at_risk, Counter()) <= recorded <= whole, user
    print(f"{len(provider.bill) - figures_of(rows)['calls']} of {len(provider.bill)} calls were lost")
    january = report(*store, "--since", "2031-01-31", "--until", "2031-01-31", "--by", "team")
    assert figures_of(january) == figures_of(row for row in rows if row["month"] == "2031-01")


def test_run_batch_and_the_library_are_in_the_ledger(provider, tmp_path):
    (tmp_path / "tidegate.toml").write_text(f"[providers.main]\nkind = 'openai'\nbase_url = '{provider.url}'\n{PRICES}")
    config = ("--config", tmp_path / "tidegate.toml")
    sdk = "import openai; openai.OpenAI(api_key='k').chat.completions.create(model='by-run', messages=[])"
    run_command("run", *config, "--", sys.executable, "-c", sdk)
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions"}
    (tmp_path / "in.jsonl").write_text(json.dumps(line | {"body": {"model": "by-batch", "messages": MESSAGES}}))
    run_command("batch", tmp_path / "in.jsonl", tmp_path / "out.jsonl", *config)
    # The program exits without closing anything.
    library = f"""
import asyncio, tidegate
tidegate.configure({str(config[1])!r})
with tidegate.scope(agent="=cmd|calc"):
    backend = tidegate.OpenAIBackend("by-library", base_url="{provider.url}/v1", api_key="k")
    asyncio.run(backend.complete({MESSAGES}))
"""
    subprocess.run([sys.executable, "-c", library], check=True, timeout=60)

    rows = report("--by", "model,agent")
    agents = {row["model"].partition("/")[2]: row["agent"] for row in rows}
    assert agents.keys() == {"by-run", "by-batch", "by-library"} and agents["by-library"] == "'=cmd|calc"
    assert figures_of(rows) == sum((figures for *_, figures in provider.bill), Counter())
    assert len(report("--model", "by-run")) == len(report("--model", "main/by-run")) == 1
    total = json.loads(run_command("usage", "--format", "json"))["total"]
    assert total["saved_usd"] == pytest.approx(total["cached_tokens"] * 2.25e-6)
    assert f"${total['usd']:.4f}" in run_command("usage", "--by", "model").splitlines()[-1]


def test_usage_made_while_redis_is_frozen_is_recorded_once(start, provider, redis):
    store = redis()
    gateway = start("serve", "--upstream", provider.url, "--redis", store.url, config=PRICES)
    assert chat(gateway)[0] == 200
    until(lambda: report("--redis", store.url))
    store.process.send_signal(signal.SIGSTOP)
    # This outlasts the ledger's timeout, so Redis runs a write that the gateway has given up on and then repeats.
    for _ in range(8):
        assert chat(gateway)[0] == 200
        time.sleep(0.5)
    store.process.send_signal(signal.SIGCONT)
    until(lambda: get(gateway, "/healthz")["status"] == "ok")
    assert figures_of(report("--url", gateway.url)) == sum((figures for *_, figures in provider.bill), Counter())


def test_a_report_says_when_redis_has_lost_its_data(start, provider, redis):
    store = redis()
    gateway = start("serve", "--upstream", provider.url, "--redis", store.url, config=PRICES)
    assert chat(gateway)[0] == 200 and get(gateway, "/tidegate/v1/usage")["warning"] is None
    store.ask("flushall")
    until(lambda: get(gateway, "/tidegate/v1/usage")["warning"])
    assert "The store lost data" in run_command("status", "--url", gateway.url).partition("NEEDS A PERSON")[2]
    for source in (("--redis", store.url), ("--url", gateway.url)):
        done = subprocess.run([BINARY, "usage", "--format", "csv", *source], capture_output=True, text=True, timeout=30)
        assert "usage before then may be missing" in done.stderr
    assert get(gateway, "/tidegate/v1/usage?since=2999-01")["warning"] is None


def test_a_damaged_ledger_is_reported_and_stops_no_call(start, provider, tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "usage.db").write_text("not a database, but precious to someone")
    gateway = start("serve", "--upstream", provider.url, "--data-dir", tmp_path / "state", config=PRICES)
    assert chat(gateway)[0] == 200
    until(lambda: "usage ledger cannot be written" in run_command("status", "--url", gateway.url))
    assert "usage.db" in run_command("usage", "--data-dir", tmp_path / "state", status=1)
    (tmp_path / "state" / "usage.db").rename(tmp_path / "damaged.db")
    until(lambda: get(gateway, "/healthz")["status"] == "ok")
    assert figures_of(report("--data-dir", tmp_path / "state"))["calls"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--by", "colour"], "there are: hour, day"),
        (["--since", "01/02/2027"], "must look like 2027-01"),
        (["--since", "2027-02", "--until", "2027-01"], "no time between"),
        (["--data-dir", "no/such/folder"], "has no data"),
    ],
)
def test_a_mistake_is_an_error_and_not_an_empty_report(flags, message):
    assert message in run_command("usage", *flags, status=1)
