"""The gateway's use of memory, disk and sockets, and how it exits when it runs short of them."""

import contextlib
import gzip
import http.client
import json
import re
import resource
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from conftest import ROOT
from helpers import chat, fault, get, respond, stats, until

MB = 1 << 20
ANSWER = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "Noon."}, "finish_reason": "stop"}]}
ANSWER |= {"content": [{"type": "text", "text": "Noon."}], "role": "assistant", "stop_reason": "end_turn"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prlimit")


def manifest_limit():
    return int(re.search(r"limits: \{ memory: (\d+)Mi", (ROOT / "deploy/kubernetes.yaml").read_text())[1]) * MB


def peak_memory(server):
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10


def connect(server):
    address = urlsplit(server.url)
    return socket.create_connection((address.hostname, address.port), timeout=30)


def raw_call(headers=None):
    body = json.dumps({"model": "sim", "messages": [{"role": "user", "content": "When is high water?"}]})
    lines = [f"{name}: {value}\r\n" for name, value in {"content-length": len(body), **(headers or {})}.items()]
    return f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n{''.join(lines)}\r\n{body}".encode()


@pytest.mark.parametrize(
    ("count", "size", "model", "encoding"),
    [(100, 20, "m", "identity"), (40, 60, "m", "gzip"), (100, 20, "translated", "identity")],
)
def test_large_bodies_keep_memory_under_the_kubernetes_manifests_limit(count, size, model, encoding, start, serve_http):
    def provide(request):
        length = int(request.headers["content-length"])
        time.sleep(2 * (length > MB))
        while length:
            length -= len(request.rfile.read(min(length, MB)))
        del request.headers["content-length"]
        respond(request, ANSWER)

    url = f"http://127.0.0.1:{serve_http(provide)}"
    config = f"""
        providers.main = {{kind = 'openai', base_url = '{url}'}}
        providers.other = {{kind = 'anthropic', base_url = '{url}'}}
        routes.translated.targets = ['other/m']
        guards.off = ['loop', 'error_rate']
    """
    gateway = start("serve", config=config)
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "a" * size * MB}]}).encode()
    body = gzip.compress(body) if encoding == "gzip" else body

    def send(_):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(gateway.url).netloc, timeout=120)) as connection:
            headers = {"content-encoding": encoding, "x-tidegate-max-wait": "8"}
            connection.request("POST", "/v1/chat/completions", body, headers)
            reply = connection.getresponse()
            text = reply.read()
            assert reply.status == 200 or (reply.headers["retry-after"] and b"max_body_memory" in text), text
            return reply.status

    with ThreadPoolExecutor(count) as pool:
        statuses = pool.map(send, range(count))
        time.sleep(1)
        assert chat(gateway, {"x-tidegate-max-wait": "0"})[0] == 200
        statuses = Counter(statuses)
    print(f"{dict(statuses)}, peak {peak_memory(gateway) // MB} MB")
    assert set(statuses) <= {200, 429} and statuses[200] >= 5 and peak_memory(gateway) < manifest_limit()


def test_stored_answers_stay_under_their_cap(store, start, serve_http):
    seen = []

    def provide(request):
        seen.append(request)
        respond(request, ANSWER | {"padding": "a" * MB})

    def ask(number):
        return chat(gateway, {"idempotency-key": str(number)}, seed=number)[0]

    config = "server.max_stored_answers = '8MB'\nguards.off = ['loop', 'error_rate']"
    gateway = start("serve", "--upstream", f"http://127.0.0.1:{serve_http(provide)}", *store, config=config)
    assert [ask(number) for number in range(60)] == [200] * 60
    # The fallback store is an unlinked file, so files are found through the process's descriptors.
    files = [path for path in Path(f"/proc/{gateway.process.pid}/fd").glob("*") if path.is_file()]
    assert 5 * MB < sum(path.stat().st_size for path in files) < 16 * MB
    if store:
        with socket.create_connection(("127.0.0.1", urlsplit(store[1]).port)) as redis:
            redis.sendall(b"INFO memory\r\n")
            assert int(re.search(rb"used_memory:(\d+)", redis.recv(4096))[1]) < 20 * MB
    assert [ask(number) for number in range(60)] == [422] * 53 + [200] * 7 and len(seen) == 60


@pytest.mark.parametrize("room_returns", [True, False])
def test_spending_on_a_full_disk_is_saved_at_exit_or_the_exit_code_is_1(room_returns, start, sim):
    config = "budgets = [{scope = 'fleet', period = 'month', tokens = 1_000_000}]"

    def spent(gateway):
        return get(gateway, "/tidegate/v1/budgets")["budgets"][0]["spent"]["tokens"]

    gateway = start("serve", "--upstream", sim.url, config=config)
    before = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
    # Room for the log, and none for the store.
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (4000, before[1]))
    assert chat(gateway)[0] == 200
    until(lambda: get(gateway, "/healthz")["status"] == "degraded")
    tokens = spent(gateway)
    if room_returns:
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, before)
    gateway.process.terminate()
    if room_returns:
        assert gateway.process.wait(10) == 0
        assert spent(start("serve", "--upstream", sim.url, config=config)) == tokens > 0
    else:
        assert gateway.process.wait(10) == 1 and "spending could not be written" in gateway.log.read_text()


def test_an_incomplete_request_line_does_not_delay_the_exit(gateway):
    with connect(gateway) as caller:
        caller.sendall(b"POST /v1/ch")
        assert chat(gateway)[0] == 200
        gateway.process.terminate()
        assert gateway.process.wait(5) == 0


def test_a_half_close_is_answered_and_a_hang_up_cancels(gateway, sim):
    with connect(gateway) as caller:
        caller.sendall(raw_call())
        caller.shutdown(socket.SHUT_WR)
        reply = http.client.HTTPResponse(caller)
        reply.begin()
        assert reply.status == 200 and json.load(reply)["choices"]
    with connect(gateway) as caller:
        caller.sendall(raw_call(fault("stall")))
        until(lambda: stats(sim)["in_flight"])
    until(lambda: not stats(sim)["in_flight"], seconds=1)


def test_a_connection_that_the_provider_has_closed_is_dropped_from_the_pool(start, serve_http):
    def provide(request):
        request.protocol_version = "HTTP/1.1"
        respond(request, ANSWER)
        time.sleep(1)

    def sockets():
        return [one for one in psutil.Process(gateway.process.pid).net_connections() if one.raddr[1:] == (port,)]

    port = serve_http(provide)
    gateway = start("serve", "--upstream", f"http://127.0.0.1:{port}")
    assert chat(gateway)[0] == 200 and sockets()
    until(lambda: not sockets(), seconds=10)
