"""A real Redis that freezes, fills up, denies commands or has its clock changed, and replicas that pause."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest
from helpers import chat, free_port, get, respond, stats, until
from stored.programs import clock_at, running

from .gateways import DAY_OF_12, all_show, answered, healthy

NO_GUARDS = "[guards]\noff = ['loop']\n"
CALL_TOKENS = 20


def budget(tokens, period="day"):
    return f"{NO_GUARDS}[[budgets]]\nscope = 'fleet'\nperiod = '{period}'\ntokens = {tokens}\n"


def problems(gateway):
    return " ".join(get(gateway, "/healthz").get("problems", []))


@pytest.fixture
def provider(serve_http):
    """Answers every call after 20 ms with a usage of CALL_TOKENS, and keeps the requests."""

    def answer(request):
        answer.requests.append(request.path)
        time.sleep(0.02)
        usage = {"prompt_tokens": CALL_TOKENS - 8, "completion_tokens": 8}
        respond(request, {"choices": [{"message": {"content": "x" * answer.size}}], "usage": usage})

    answer.requests, answer.size = [], 10
    answer.url = f"http://127.0.0.1:{serve_http(answer)}"
    return answer


@pytest.fixture
def fleet(start, provider):
    def fleet(url, config, size):
        gateways = [start("serve", "--upstream", provider.url, "--redis", url, config=config) for _ in range(size)]
        until(lambda: all(get(gateway, "/healthz")["replicas"] == size for gateway in gateways))
        return gateways

    return fleet


def spend_until_refused(gateways):
    def spend(gateway):
        while chat(gateway, {"x-tidegate-max-wait": "5"}, max_tokens=8)[0] == 200:
            pass

    with ThreadPoolExecutor(len(gateways)) as pool:
        list(pool.map(spend, gateways))


def test_a_paused_replica_catches_up_before_it_admits_a_call(redis, fleet, provider):
    server = redis()
    limits = "[providers.main]\nkind = 'openai'\n[[providers.main.limits]]\nconcurrency = 8\n"
    paused, *others = fleet(server.url, budget(200 * CALL_TOKENS) + limits, 8)
    assert answered([paused, *others], 16, max_tokens=8) == 16
    paused.process.send_signal(signal.SIGSTOP)
    spend_until_refused(others)
    until(lambda: healthy(others))
    assert len(provider.requests) >= 190
    with ThreadPoolExecutor(20) as pool:
        waiting = [pool.submit(chat, paused, max_tokens=8) for _ in range(19)]
        ready = pool.submit(subprocess.run, ["curl", "-si", f"{paused.url}/readyz"], capture_output=True, text=True)
        time.sleep(0.3)
        # This holds the catching up back for long enough to see it.
        server.ask("client", "pause", 400)
        paused.process.send_signal(signal.SIGCONT)
        assert " 503 " in ready.result().stdout and "catching_up" in ready.result().stdout
        # What the others set aside for the paused replica comes back, so a call or two may still fit in the budget.
        assert {call.result()[1]["x-tidegate-error"] for call in waiting} - {None} == {"budget"}
    until(lambda: healthy([paused, *others]))
    assert len(provider.requests) <= 200
    until(lambda: get(paused, "/tidegate/v1/status")["pools"][0]["in_flight"] == 0, seconds=3)


def test_rows_with_a_later_releases_fields_are_still_shared(redis, replicas, start, sim):
    server = redis()
    gateways = replicas(server.url)
    assert answered(gateways, 5) == 5
    time.sleep(0.5)
    # A value is a version byte and a MessagePack map, whose first byte counts its fields.
    add_fields = r"""
        local head = cmsgpack.unpack(redis.call('HGET', KEYS[1], 'head'))
        head.later, head.totals['later.images'] = 'field', 3
        redis.call('HSET', KEYS[1], 'head', cmsgpack.pack(head))
        local value = redis.call('HGET', KEYS[1], 'value')
        redis.call('HSET', KEYS[1], 'value', '\1' .. string.char(value:byte(2) + 1) .. value:sub(3) .. '\163new\1')
        return 'added'"""
    keys = server.ask("keys", "tidegate:*:row:pool:*").split() + server.ask("keys", "tidegate:*:row:account:*").split()
    assert [server.ask("eval", add_fields, 1, key).strip() for key in keys] == ["added"] * 2
    gateways.append(start("serve", "--upstream", sim.url, "--redis", server.url, config=DAY_OF_12))
    assert answered(gateways, 32) == 7


def test_a_full_redis_is_reported_and_keeps_limits_and_idempotency(redis, fleet, start, provider):
    server = redis("maxmemory-policy noeviction")
    gateways = fleet(server.url, NO_GUARDS + DAY_OF_12, 2)
    server.ask("setrange", "ballast", 8_000_000, "x")
    server.ask("config", "set", "maxmemory", "4mb")
    until(lambda: all("is full" in problems(gateway) for gateway in gateways))
    gateways.append(start("serve", "--upstream", provider.url, "--redis", server.url, config=NO_GUARDS + DAY_OF_12))
    for number, gateway in zip(range(6), cycle(gateways), strict=False):
        key = {"Idempotency-Key": f"key-{number}"}
        assert chat(gateway, key)[0] == 200
        assert {chat(other, key)[0] for other in gateways} <= {200, 422}
    assert len(provider.requests) == 6 and answered(gateways, 30) == 6
    until(lambda: any("store_degraded" in gateway.log.read_text() for gateway in gateways))
    server.ask("del", "ballast")
    until(lambda: healthy(gateways))


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru", "allkeys-lru"])
def test_stored_answers_cannot_crowd_out_counters(policy, redis, fleet, provider):
    server = redis("maxmemory 12mb", f"maxmemory-policy {policy}")
    gateways = fleet(server.url, budget(100 * CALL_TOKENS), 2)
    provider.size = 300_000
    statuses = [chat(gateways[n % 2], {"Idempotency-Key": f"key-{n}"}, max_tokens=8)[0] for n in range(110)]
    assert 95 <= statuses.count(200) <= 100 and healthy(gateways)
    assert "evicted_keys:0" in server.ask("info", "stats")


def test_evictions_and_denied_commands_are_reported(redis, fleet):
    server = redis("maxmemory-policy volatile-lru")
    (gateway,) = fleet(server.url, DAY_OF_12, 1)
    time.sleep(0.2)
    server.ask("set", "other", "x", "ex", 600)
    server.ask("setrange", "other", 8_000_000, "x")
    server.ask("config", "set", "maxmemory", "4mb")
    until(lambda: "evicting" in problems(gateway))
    server.ask("acl", "setuser", "default", "-hstrlen", "-hlen")
    assert chat(gateway, {"Idempotency-Key": "key"})[0] == 200
    until(lambda: "denies a command" in problems(gateway))


def test_a_cluster_whose_user_may_run_no_dangerous_command_spreads_the_rows(redis, replicas):
    def node():
        bus = free_port()
        user = "user tidegate on >secret ~tidegate:* ~{tidegate}:* +@all -@dangerous"
        return redis("cluster-enabled yes", f"cluster-port {bus}", f"cluster-config-file {bus}.nodes", user), bus

    nodes, buses = zip(*(node() for _ in range(3)), strict=True)
    for index, (one, bus) in enumerate(zip(nodes, buses, strict=True)):
        one.ask("cluster", "set-config-epoch", index + 1)
        nodes[0].ask("cluster", "meet", "127.0.0.1", one.port, bus)
        one.ask("cluster", "addslotsrange", index * 5462, min(index * 5462 + 5461, 16383))
    until(lambda: all("cluster_state:ok" in one.ask("cluster", "info") for one in nodes))
    gateways = replicas(f"redis://tidegate:secret@127.0.0.1:{nodes[0].port}")
    assert answered(gateways, 30) == 12
    until(lambda: all_show(gateways, 12))
    assert all(chat(gateways[0], model=f"model-{number}")[0] in (200, 429) for number in range(30))
    until(lambda: all(one.ask("keys", "tidegate:*:row:account:*").strip() for one in nodes))
    assert healthy(gateways)


def test_spending_stays_within_a_budget_while_redis_is_frozen(redis, fleet, provider):
    server, calls = redis(), 1500
    gateways = fleet(server.url, budget(calls * CALL_TOKENS), 4)
    with ThreadPoolExecutor() as pool:
        spending = pool.submit(spend_until_refused, gateways * 3)
        until(lambda: len(provider.requests) > calls / 3)
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(8)
        server.process.send_signal(signal.SIGCONT)
        spending.result()
    until(lambda: healthy(gateways))
    time.sleep(1)
    spend_until_refused(gateways)
    assert calls - 10 <= len(provider.requests) <= calls
    spent = get(gateways[0], "/tidegate/v1/budgets")["budgets"][0]["spent"]["tokens"]
    assert spent == len(provider.requests) * CALL_TOKENS


def test_a_jump_of_the_stores_clock_ends_no_wait_and_no_period(replicas, start, sim, tmp_path):
    port, offset = free_port(), tmp_path / "offset"
    offset.write_text("+0")
    clock = clock_at(time.time()) | {"FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_NO_CACHE": "1"}
    del clock["FAKETIME"]
    clock["LD_PRELOAD"] += " libc.so.6"
    config = f"{NO_GUARDS}{DAY_OF_12.replace('12', '4')}rpm = 20\nburst = 1\n"
    with running(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""], clock):
        url, ask_time = f"redis://127.0.0.1:{port}", ["redis-cli", "-p", str(port), "time"]
        gateways = replicas(url, config, count=2)
        began = time.monotonic()
        with ThreadPoolExecutor() as pool:
            calls = pool.submit(answered, gateways, 3)
            until(lambda: stats(sim)["served"] == 1)
            (tmp_path / "next").write_text("+2d")
            os.replace(tmp_path / "next", offset)
            until(lambda: int(subprocess.check_output(ask_time).split()[0]) > time.time() + 86_400)
            assert calls.result() == 3 and time.monotonic() - began > 5.5
        gateways.append(start("serve", "--upstream", sim.url, "--redis", url, config=config))
        assert all(abs(get(gateway, "/tidegate/v1/status")["now"] - time.time()) < 2 for gateway in gateways)
        assert answered(gateways, 6) == 1
