"""Replicas on real Redis servers: alone, behind TLS, under sentinels and in a cluster."""

import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import trustme
from conftest import BINARY, ROOT
from helpers import chat, free_port, get, respond, stats, until
from standardwebhooks import Webhook

from .gateways import DAY_OF_12, all_show, answered, healthy

BUDGET = "[[budgets]]\nscope = 'fleet'\nperiod = 'day'\ntokens = 100_000\n"
PASSWORD = "pass/word@1"
SECRET = "whsec_c2lnbmluZyBzZWNyZXQgZm9yIHRlc3Rz"


def test_replicas_share_a_limit_over_tls_with_a_password(redis, replicas, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "roots.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    files = [f"tls-{kind}-file {tmp_path}/server.pem" for kind in ("cert", "key")]
    server = redis(f"tls-port {port}", *files, "tls-auth-clients no", f"requirepass {PASSWORD}")
    gateways = replicas(f"rediss://:{PASSWORD}@localhost:{port}", env={"SSL_CERT_FILE": str(tmp_path / "roots.pem")})
    assert answered(gateways, 30) == 12
    assert not any(PASSWORD in gateway.log.read_text() for gateway in gateways)

    wrong = subprocess.run(
        [BINARY, "serve", "--redis", f"redis://:not-it@127.0.0.1:{server.port}"],
        capture_output=True,
        text=True,
        timeout=5,
    )
    assert wrong.returncode == 1 and "password" in wrong.stderr.lower() and "not-it" not in wrong.stderr


def test_two_hundred_calls_overshoot_a_nearly_spent_budget_by_at_most_one(redis, replicas):
    gateways = replicas(redis().url, "[[budgets]]\nscope = 'fleet'\nperiod = 'day'\ntokens = 100\n")
    assert 5 <= answered(gateways, 200, max_tokens=12) <= 8
    time.sleep(0.3)
    (spent,) = {get(gateway, "/tidegate/v1/budgets")["budgets"][0]["spent"]["tokens"] for gateway in gateways}
    assert 85 < spent <= 100 + 21


def test_an_idempotency_key_makes_one_call_across_replicas_and_restarts(redis, replicas, start, sim):
    url, key = redis().url, {"Idempotency-Key": "once"}
    gateways = replicas(url)
    assert answered(gateways, 30, headers=key, stream=True) == 30
    for gateway in gateways:
        gateway.kill()
    _, headers, body = chat(start("serve", "--upstream", sim.url, "--redis", url), key, stream=True)
    assert (headers["x-tidegate-replayed"], stats(sim)["requests"]) == ("true", 1) and body.endswith("[DONE]\n\n")


def test_replicas_keep_to_a_limit_and_alert_when_redis_freezes_or_loses_its_data(redis, replicas, serve_http):
    alerts = []

    def hook(request):
        body = request.rfile.read(int(request.headers["content-length"])).decode()
        alerts.append(Webhook(SECRET).verify(body, dict(request.headers))["type"])
        del request.headers["content-length"]
        respond(request, {})

    server = redis()
    config = f"{DAY_OF_12}[alerts]\nwebhook = 'http://127.0.0.1:{serve_http(hook)}'\nsecret_env = 'SECRET'"
    gateways = replicas(server.url, config, env={"SECRET": SECRET})
    server.process.send_signal(signal.SIGSTOP)
    until(lambda: all(get(gateway, "/readyz")["status"] == "degraded" for gateway in gateways))
    assert answered(gateways[:1], 12, headers={"x-tidegate-max-wait": "1"}) == 4
    server.process.send_signal(signal.SIGCONT)
    until(lambda: healthy(gateways) and "store_down" in alerts)

    server.kill()
    server.start()
    until(lambda: healthy(gateways) and "records_lost" in alerts)
    time.sleep(1)
    assert answered(gateways, 30) == 8 and alerts.count("records_lost") == 1


def test_a_killed_replicas_slot_is_released(redis, replicas, sim):
    dying, living = replicas(redis().url, DAY_OF_12 + "concurrency = 1", count=2)
    with ThreadPoolExecutor() as pool:
        pool.submit(chat, dying, {"x-sim-fault": "stall"})
        until(lambda: stats(sim)["in_flight"])
        assert chat(living, {"x-tidegate-max-wait": "0.5"})[0] == 429
        dying.kill()
    assert chat(living, {"x-tidegate-max-wait": "15"})[0] == 200


def test_a_limit_survives_a_sentinel_failover(redis, replicas):
    primary = redis("repl-diskless-sync-delay 0")
    standby = redis(f"replicaof 127.0.0.1 {primary.port}")
    until(lambda: "master_link_status:up" in standby.ask("info", "replication"))
    watch = [f"sentinel monitor main 127.0.0.1 {primary.port} 1", "sentinel down-after-milliseconds main 500"]
    sentinel = redis(*watch, sentinel=True)
    until(lambda: str(standby.port) in sentinel.ask("sentinel", "replicas", "main"))
    gateways = replicas(f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/main")
    assert answered(gateways, 6) == 6
    primary.kill()
    until(lambda: "role:master" in standby.ask("info", "replication") and healthy(gateways))
    time.sleep(1)
    assert answered(gateways, 30) == 6


def test_a_limit_survives_a_cluster_failover(redis, replicas):
    def node():
        bus = free_port()
        return redis(
            "cluster-enabled yes",
            f"cluster-port {bus}",
            f"cluster-config-file {bus}.nodes",
            "cluster-node-timeout 1000",
            "repl-diskless-sync-delay 0",
        ), bus

    nodes, buses = zip(*(node() for _ in range(4)), strict=True)
    for index, (one, bus) in enumerate(zip(nodes, buses, strict=True)):
        one.ask("cluster", "set-config-epoch", index + 1)
        nodes[0].ask("cluster", "meet", "127.0.0.1", one.port, bus)
    ranges = [(0, 5000), (5001, 10000), (10001, 16383)]
    for one, slots in zip(nodes, ranges, strict=False):
        one.ask("cluster", "addslotsrange", *slots)
    slot = int(nodes[0].ask("cluster", "keyslot", "{tidegate}"))
    owner = next(one for one, (low, high) in zip(nodes, ranges, strict=False) if low <= slot <= high)
    until(lambda: "OK" in nodes[3].ask("cluster", "replicate", owner.ask("cluster", "myid").strip()))
    until(
        lambda: all(
            "cluster_state:ok" in one.ask("cluster", "info") and "slave" in one.ask("cluster", "nodes") for one in nodes
        )
    )
    until(lambda: "master_link_status:up" in nodes[3].ask("info", "replication"))

    gateways = replicas("redis://" + ",".join(f"127.0.0.1:{one.port}" for one in nodes))
    assert answered(gateways, 5) == 5
    assert answered(gateways, 6, headers={"Idempotency-Key": "once"}) == 6
    owner.kill()
    until(lambda: "role:master" in nodes[3].ask("info", "replication") and healthy(gateways))
    time.sleep(1)
    assert answered(gateways, 30) == 6


def test_the_documented_commands_are_enough(redis, replicas, start, sim):
    rule = re.search(r"ACL SETUSER .*", (ROOT / "docs/replicas.md").read_text())[0]
    server = redis()
    assert server.ask(*rule.split()).strip() == "OK"
    url, config = f"redis://tidegate:PASSWORD@127.0.0.1:{server.port}/1", DAY_OF_12 + BUDGET
    gateways = replicas(url, config)
    assert answered(gateways, 3, headers={"Idempotency-Key": "once"}) == 3
    assert answered(gateways, 30) == 11
    until(lambda: all_show(gateways, 12))
    assert get(gateways[0], "/tidegate/v1/budgets")["count"] == 1 and healthy(gateways)
    # The client introduces itself, and goes on if that is denied.
    assert set(re.findall(r"object\n(.*)", server.ask("acl", "log"))) <= {"client|setinfo"}
