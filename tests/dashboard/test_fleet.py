"""The Overview, Agents and Calls pages under live traffic, mostly seen from the replica that does not serve it."""

import itertools
import json
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPException

import openai
import pytest
from conftest import BINARY, run_command
from helpers import MESSAGES, chat, fault, get, respond, until
from playwright.sync_api import expect

from .conftest import both_devices
from .workload import call

PROVIDER = "[providers.main]\nkind = 'openai'\n"
PROMPT = "The merger with Acme closes on Friday"
# One for each way in which providers wrap an error's message: the status, the body, and the words to be shown.
ERROR_BODIES = [
    (
        400,
        {"error": {"message": "Unknown parameter: 'max_completion_tokens'.", "code": None}},
        "'max_completion_tokens'",
    ),
    (
        400,
        {"type": "error", "error": {"type": "invalid_request_error", "message": "Roles must alternate"}},
        "must alter",
    ),
    (400, [{"error": {"code": 400, "message": "Top-k is <b>too</b> big", "status": "INVALID_ARGUMENT"}}], "<b>too</b>"),
    (404, {"object": "error", "message": "No such model is served", "type": "NotFoundError"}, "No such model"),
    (403, {"code": "permission-denied", "error": "This team is blocked"}, "team is blocked"),
    (400, {"message": "Malformed input request"}, "Malformed input"),
    (200, {"error": {"code": 400, "message": "The upstream host objected"}}, "host objected"),
    (400, "<html><head><title>Blocked at the edge</title></head></html>", "Blocked at the edge"),
    (400, "", "400 Bad Request with no message"),
    (400, {"error": {"message": f"Cannot parse '{PROMPT}' as a tool"}}, "Cannot parse '[…]' as a tool"),
]


@pytest.fixture
def pair(start, sim, redis):
    """Two replicas on Redis: one to send calls to, and one to look at."""

    def pair(*flags, config="", upstream=sim.url):
        flags = ("--upstream", upstream, "--redis", redis().url, *flags)
        gateways = [start("serve", *flags, config=f"{config}\n[guards]\nloop_calls = 3\n") for _ in range(2)]
        until(lambda: all(get(gateway, "/healthz")["replicas"] == 2 for gateway in gateways))
        return gateways

    return pair


@contextmanager
def traffic(gateway, *callers):
    """Each caller is a function of a serial number, and is called again and again. Kills the gateway at the end."""
    done, numbers = threading.Event(), itertools.count()

    def repeat(caller):
        while not done.wait(0.1):
            with suppress(OSError, HTTPException):
                caller(f"Question {next(numbers)}")

    with ThreadPoolExecutor(len(callers)) as pool:
        try:
            running = [pool.submit(repeat, caller) for caller in callers]
            yield
        finally:
            done.set()
            gateway.kill()
    [each.result() for each in running]


@pytest.mark.parametrize(
    ("limit", "measure"),
    [
        ("rpm = 12", "requests in the last minute"),
        ("tpm = 20_000", "tokens in"),
        ("concurrency = 3", "calls in flight"),
    ],
)
def test_the_heaviest_user_is_that_of_the_limit_that_binds_at_any_replica(pair, start, visit, limit, measure):
    slow = start("sim", "--latency", "5" if "concurrency" in limit else "0.02", "--reply-tokens", "8")
    busy, quiet = pair(config=f"{PROVIDER}limits = [{{ {limit} }}]", upstream=slow.url)
    # This agent finishes the most tokens by far, but the other's calls and output caps are what fill the limit.
    assert call(quiet, "wordy", "tide " * 2000, max_tokens=8) == 200
    page = visit(quiet)
    with traffic(busy, *[lambda text: call(busy, "greedy", text, max_tokens=3000)] * 4):
        verdict = page.get_by_role("region", name="What binds")
        expect(verdict).to_contain_text(re.compile(f"is holding calls back.*Heaviest user: greedy, with .* {measure}"))
        expect(page.get_by_role("region", name="Totals")).to_contain_text(re.compile("Waiting[1-4]"))
        assert re.search(f"{measure}.*: greedy", run_command("status", "--url", quiet.url))


@pytest.mark.parametrize(
    ("config", "headers", "matter"),
    [
        ("[[budgets]]\nscope = 'fleet'\nperiod = 'day'\ntokens = 50", {}, "1 spent budget"),
        (f"{PROVIDER}limits = [{{ rpd = 2 }}]", {}, "daily limit used up"),
        ("", fault("bad-key"), "failed as auth"),
    ],
)
def test_whatever_fails_calls_needs_a_person_at_any_replica(pair, visit, config, headers, matter):
    busy, quiet = pair(config=config)
    page = visit(quiet)
    attention = page.get_by_role("region", name="Needs a person")
    expect(attention).to_contain_text("Nothing")
    assert any(call(busy, "worker", f"Question {number}", headers) != 200 for number in range(6))
    expect(attention).to_contain_text(matter)
    expect(page.get_by_role("region", name="What binds")).not_to_have_class(re.compile("good"))
    assert matter in run_command("status", "--url", quiet.url).partition("NEEDS A PERSON")[2]
    if "budget" in matter:
        attention.get_by_role("link", name=matter).click()
        expect(page.get_by_role("region", name="Budgets")).to_contain_text(re.compile("Spent|Refusing calls"))


@both_devices
def test_a_rejected_call_shows_the_providers_reason_and_not_the_prompt(pair, serve_http, visit, press):
    def reject(request):
        status, body, _ = ERROR_BODIES[int(request.headers["x-case"])]
        if not isinstance(body, str):
            return respond(request, body, status)
        request.rfile.read(int(request.headers["content-length"]))
        request.send_response(status)
        request.send_header("content-length", str(len(body)))
        request.end_headers()
        request.wfile.write(body.encode())

    busy, quiet = pair(upstream=f"http://127.0.0.1:{serve_http(reject)}")
    for number in range(len(ERROR_BODIES)):
        assert call(busy, f"case-{number}", PROMPT, {"x-case": str(number)}, max_completion_tokens=5) != 200
    page = visit(quiet, "calls?outcome=failed")
    for number, (*_, words) in enumerate(ERROR_BODIES):
        row = page.get_by_role("group").filter(has_text=f"case-{number}")
        press(row.locator("summary"))
        expect(row.get_by_role("list", name="Timeline")).to_contain_text(words)
    assert page.locator("main b").count() == 0 and page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert "Acme" not in json.dumps([get(quiet, f"/tidegate/v1/{path}") for path in ("calls", "attention")])
    assert "must alternate" not in busy.log.read_text()


@both_devices
def test_resetting_one_keys_agent_twice_releases_no_other(pair, keys, visit, press):
    admin = keys.create("admin", "admin")
    headers = {name: {"authorization": f"Bearer {keys.create(name, 'agent', '--shared')}"} for name in ("east", "west")}
    busy, quiet = pair(*keys.flags)
    for each in headers.values():
        assert any(call(busy, "worker", headers=each, max_tokens=1) == 429 for _ in range(10))
    page = visit(quiet, "agents")
    page.get_by_label("Key").fill(admin)
    press(page.get_by_role("button", name="Sign in"))
    reset = page.get_by_role("button", name="Reset worker of key west")
    press(reset)
    place = reset.bounding_box()
    expect(page.get_by_role("row").filter(has=reset)).to_contain_text("Ended")
    assert reset.bounding_box()["y"] == pytest.approx(place["y"], abs=10)
    reset.dispatch_event("click")
    until(lambda: call(busy, "worker", "New", headers["west"]) == 200)
    assert call(busy, "worker", "New", headers["east"]) == 429


@both_devices
def test_rows_hold_still_stay_current_and_a_failure_is_found_later(pair, start, visit, press, device):
    busy, quiet = pair(upstream=start("sim", "--latency", "0.4", "--reply-tokens", "8").url)
    _, failed, _ = chat(busy, {"x-tidegate-task": "order-7", "x-tidegate-agent": "unlucky", **fault("context")})
    with traffic(busy, *[lambda text: call(busy, text, text)] * 24):
        page = visit(quiet, "calls")
        rows = page.get_by_role("group")
        expect(rows.first).to_contain_text("Question")
        if device == "desktop":
            rows.first.hover()
        expect(page.get_by_text("Paused while you read")).to_be_visible()
        agent = rows.first.locator("[data-title=Agent]").inner_text()
        until(lambda: not any(each["agent"] == agent for each in get(busy, "/tidegate/v1/calls")["calls"]))
        page.wait_for_timeout(1200)
        press(rows.first.locator("summary"))
        expect(page.locator("details[open] [data-title=Agent]")).to_have_text(agent)
        expect(rows.filter(has_text="Running")).to_have_count(0)

        for label, value in [("Task", "order-7"), ("Call id", failed["x-tidegate-call-id"]), ("Agent", "unlucky")]:
            page.goto(f"{quiet.url}/#/calls")
            expect(page.get_by_label("Only troubled")).not_to_be_checked()
            page.get_by_label(label).fill(value)
            press(page.get_by_label("Only troubled"))
            expect(page).to_have_url(re.compile(f"={value}&troubled=true"))
            expect(rows).to_have_text([re.compile("unlucky.*context_length")])


def test_a_batch_that_fills_a_limit_is_not_blamed_on_an_agent(start, sim, visit, tmp_path):
    config = f"{PROVIDER}base_url = '{sim.url}'\nlimits = [{{ rpm = 30, refill = 'window' }}]"
    gateway = start("serve", config=config)
    assert call(gateway, "innocent") == 200
    bodies = ({"model": "sim", "messages": [{"role": "user", "content": f"Question {n}"}]} for n in range(50))
    lines = ({"custom_id": str(n), "url": "/v1/chat/completions", "body": body} for n, body in enumerate(bodies))
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "batch.toml").write_text(config)
    with subprocess.Popen([BINARY, "batch", "in.jsonl", "out.jsonl", "--config", "batch.toml"], cwd=tmp_path) as batch:
        try:
            page = visit(gateway)
            verdict = page.get_by_role("region", name="What binds")
            expect(verdict).to_contain_text("Most of it is used by libraries or batches, with 29 requests")
            expect(page.get_by_role("region", name="Totals")).to_contain_text("Waiting21")
        finally:
            batch.kill()


def test_callers_that_time_out_need_a_person(gateway, visit):
    with pytest.raises(openai.APITimeoutError):
        client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="test", timeout=0.5, max_retries=0)
        client.chat.completions.create(model="sim", messages=MESSAGES, extra_headers=fault("stall"))
    page = visit(gateway)
    page.get_by_role("link", name="1 call abandoned").click()
    expect(page.get_by_role("group")).to_contain_text("Abandoned")


def test_calls_at_an_open_breaker_count_as_waiting(pair, start, visit):
    busy, quiet = pair(upstream=start("sim", "--fault-rate", "1", "--faults", "overloaded").url)
    page = visit(quiet)
    with traffic(busy, *[lambda text: call(busy, text, text, {"x-tidegate-profile": "batch"})] * 12):
        expect(page.get_by_role("region", name="What binds")).to_contain_text("Calls wait for: the open breaker")
        expect(page.get_by_role("region", name="Totals")).to_contain_text(re.compile("Waiting1[0-2]"))
        expect(page.get_by_role("region", name="Needs a person")).to_contain_text("breaker open")


def test_a_replica_that_does_not_answer_is_said_to_be_missing(pair, visit):
    busy, quiet = pair()
    assert call(busy, "worker") == 200
    page = visit(quiet, "agents")
    expect(page.get_by_role("region", name="Usage")).to_contain_text("worker")
    busy.process.send_signal(signal.SIGSTOP)
    expect(page.get_by_role("alert")).to_contain_text("1 replica did not answer")


def test_usage_comes_before_many_budgets_and_a_stopped_task_links_to_its_calls(serve, visit):
    gateway = serve(config="[[budgets]]\nscope = 'task'\nperiod = 'day'\ntokens = 900_000\n")
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda n: call(gateway, f"a{n % 20}", f"Question {n}", {"x-tidegate-task": f"t{n}"}), range(300)))
    assert any(call(gateway, "a0", headers={"x-tidegate-task": "looping"}, max_tokens=1) == 429 for _ in range(10))
    page = visit(gateway, "agents")
    assert page.get_by_role("region", name="Usage").bounding_box()["y"] < 500
    expect(page.get_by_role("button", name="Show more budgets (281 left)")).to_be_visible()
    page.get_by_role("link", name="looping").click()
    expect(page.get_by_label("Task")).to_have_value("looping")
    expect(page.get_by_role("group").first).to_contain_text("guard")


def test_a_reused_idempotency_key_two_api_keys_and_a_drain_are_told_apart(start, visit):
    gateway = start("serve", "--upstream", start("sim", "--latency", "0.02").url)
    statuses = [call(gateway, "payer", text, {"idempotency-key": "1", "authorization": "Bearer a"}) for text in "xy"]
    assert statuses == [200, 422] and call(gateway, "other", headers={"authorization": "Bearer b"}) == 200
    page = visit(gateway, "calls?outcome=failed")
    page.get_by_role("group").filter(has_text="payer").click()
    expect(page.get_by_role("list", name="Timeline")).to_contain_text("has been used with another request")
    page.get_by_role("link", name="Overview").click()
    titles = page.get_by_role("heading", level=3)
    expect(titles).to_have_text([re.compile("API key [0-9a-f]{6}")] * 2)
    assert len(set(titles.all_inner_texts())) == 2

    with traffic(gateway, lambda text: call(gateway, "slow", text, fault("stall"))):
        until(lambda: get(gateway, "/tidegate/v1/status")["in_flight"] == 1)
        gateway.process.terminate()
        expect(page.get_by_role("banner").locator(".badge.warn")).to_have_text("Draining")
        expect(page.get_by_role("alert")).to_contain_text("shutting down")
