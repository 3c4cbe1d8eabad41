"""A steady mixed load, and the invariants that must hold during and after it."""

import http.client
import json
import re
import threading
import time
import urllib.request
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle

from helpers import chat, get, until

from .provider import TOKENS_A_CALL

SLOTS, DAILY_CALLS, BUDGETED_CALLS, CALLERS = 6, 20, 20, 10
CONFIG = f"""
[providers.main]
kind = "openai"
limits = [{{ models = ["scarce"], rpd = {DAILY_CALLS} }}, {{ concurrency = {SLOTS}, tpm = 10_000_000 }}]

[[budgets]]
scope = "fleet"
period = "day"
tokens = 10_000_000

[[budgets]]
scope = "agent"
names = ["thrifty"]
period = "day"
tokens = {BUDGETED_CALLS * TOKENS_A_CALL}

[profiles.standard]
max_wait = "15s"
max_retries = 1
backoff = "20ms"
jitter = 0

[breaker]
cooldown = "100ms"
"""
# The length is seven so that each kind is combined with every agent, streamed and unstreamed, and every replica.
KINDS = ["plain", "keyed", "scarce", "plain", "keyed", "thrifty", "plain"]
SPENT = {("scarce", "quota_exhausted"), ("thrifty", "budget")}

Call = namedtuple("Call", "name kind fault stream outcome")


def outcome_of(status, headers, body):
    """Returns `answered`, the error's class, or `broken` for an error event. Anything else fails the test."""
    if status != 200:
        assert headers["x-tidegate-error"], (status, body)
        return headers["x-tidegate-error"]
    if "event-stream" not in headers["content-type"]:
        assert json.loads(body)["choices"][0]["message"]["content"] == "At noon.", body
        return "answered"
    *events, last = map(str.strip, re.findall(r"^data:(.*)\n\n", body, re.MULTILINE))
    if last != "[DONE]":
        assert json.loads(last)["error"]["message"], body
        return "broken"
    assert "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in events) == "At noon.", body
    return "answered"


def counters(gateway):
    """Returns the gateway's waiting, in-flight and reserved counters that are not zero."""
    status = get(gateway, "/tidegate/v1/status")
    found = {name: status[name] for name in ("waiting", "in_flight")}
    found |= {(pool["id"], name): pool[name] for pool in status["pools"] for name in ("waiting", "in_flight")}
    for budget in get(gateway, "/tidegate/v1/budgets")["budgets"]:
        found |= {(budget["scope"], budget["name"], unit): held for unit, held in budget["set_aside"].items()}
    with urllib.request.urlopen(gateway.url + "/metrics", timeout=5) as reply:
        found["queued_bytes"] = float(re.search(r"^tidegate_queued_bytes (.+)", reply.read().decode(), re.MULTILINE)[1])
    return {name: value for name, value in found.items() if value}


class Load:
    """A context manager whose callers keep calling until it exits. There are more callers than concurrency slots."""

    def __init__(self, provider, gateways):
        self.provider, self.gateways = provider, list(gateways)
        self.calls, self.numbers, self.faults = [], count(), None
        self.stopping, self.threads = threading.Event(), ThreadPoolExecutor(CALLERS)

    def __enter__(self):
        self.until_healthy()
        self.callers = [self.threads.submit(self.keep_calling) for _ in range(CALLERS)]
        return self

    def __exit__(self, failure, *_):
        self.stopping.set()
        self.threads.shutdown()
        if not failure:
            self.check_callers()

    def check_callers(self):
        for caller in self.callers:
            if caller.done():
                caller.result()

    def until(self, condition):
        until(lambda: self.check_callers() or condition())

    def until_healthy(self):
        healthy = {"status": "ok", "replicas": len(self.gateways)}
        until(lambda: all(get(gateway, "/healthz") == healthy for gateway in self.gateways))

    def until_degraded(self):
        self.until(lambda: all(get(gateway, "/readyz")["status"] == "degraded" for gateway in self.gateways))

    def wait_for_answers(self, answers=40):
        """Waits for `answers` more answers. Counting answers, not time, keeps the tests valid on a busy machine."""
        start = len(self.calls)
        self.until(lambda: sum(call.outcome == "answered" for call in self.calls[start:]) >= answers)

    def inject(self, faults):
        """Makes every third call fail with one of `faults`, until each has occurred both streamed and unstreamed."""
        wanted = [(fault, stream) for fault in faults for stream in (False, True)]
        self.faults = cycle(wanted)
        self.until(lambda: self.provider.faults_met >= set(wanted))
        self.faults = None

    def kill(self, gateway):
        self.gateways = [other for other in self.gateways if other is not gateway]
        gateway.kill()

    def keep_calling(self):
        while not self.stopping.wait(0.02):
            number, faults = next(self.numbers), self.faults
            kind, fault, stream = KINDS[number % len(KINDS)], "", number // 2 % 2 == 0
            if faults and number % 3 == 0:
                fault, stream = next(faults)
            self.call(kind, number, stream, fault)

    def call(self, kind, number, stream=False, fault=""):
        name, gateways = f"{kind} {number}", self.gateways
        gateway = gateways[number % len(gateways)]
        headers = {"x-tidegate-agent": "thrifty" if kind == "thrifty" else f"agent-{number % 5}"}
        headers |= {"Idempotency-Key": name} if kind == "keyed" else {}
        request = {"model": "scarce" if kind == "scarce" else "plenty", "stream": stream, "max_tokens": 10}
        request["messages"] = [{"role": "user", "content": f"{name}: {fault}"}]
        try:
            outcome = outcome_of(*chat(gateway, headers, **request))
            if kind == "keyed" and outcome == "answered":
                repeat = chat(gateway, headers, **request)
                assert (outcome_of(*repeat), repeat[1]["x-tidegate-replayed"]) == ("answered", "true"), name
        except (OSError, http.client.HTTPException):
            if gateway in self.gateways:
                raise
            outcome = "cut off"
        except Exception as error:
            error.add_note(f"in the call {name!r}, with {stream=} and {fault=}")
            raise
        self.calls.append(Call(name, kind, fault, stream, outcome))
        return outcome

    def failures(self):
        """Counts failures by class, except those caused by an injected fault or by a spent quota or budget."""
        innocent = [call for call in self.calls if not call.fault and (call.kind, call.outcome) not in SPENT]
        return Counter(call.outcome for call in innocent if call.outcome != "answered")

    def check_idle(self):
        deadline = time.monotonic() + 20
        while left := [found for found in map(counters, self.gateways) if found]:
            assert time.monotonic() < deadline, left
            time.sleep(0.1)

    def check_recovery(self, extra_slots=0, extra_calls=0):
        """Asserts that nothing is still reserved, that calls are answered, and that no limit or budget was exceeded."""
        self.until_healthy()
        self.check_idle()
        for kind in ("plain", "keyed"):
            assert [self.call(kind, next(self.numbers), n > 1) for n in range(4)] == ["answered"] * 4
        for kind, refusal in SPENT:
            outcomes = (self.call(kind, next(self.numbers)) for _ in range(2 * max(DAILY_CALLS, BUDGETED_CALLS)))
            assert next((outcome for outcome in outcomes if outcome != "answered"), None) == refusal
        assert 0 < len(self.provider.answered("scarce")) <= DAILY_CALLS + extra_calls
        assert 0 < len(self.provider.answered("thrifty")) <= BUDGETED_CALLS + 1 + extra_calls
        assert self.provider.peak_concurrency(but="scarce") <= SLOTS + extra_slots
        self.check_idle()
