import contextlib
import http.client
import json
import os
import random
import socket
import time
import urllib.request
from urllib.parse import urlsplit

MESSAGES = [{"role": "user", "content": "When is high water?"}]
# Ports are below the ephemeral range and distinct for each pytest worker, so that nothing else takes an idle one.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
PORTS = iter(random.sample(range(10_000 + WORKER % 20, 32_000, 20), 1100))


def free_port():
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", next(PORTS)))
            return probe.getsockname()[1]


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def get(server, path):
    with urllib.request.urlopen(server.url + path, timeout=5) as reply:
        return json.load(reply)


def stats(sim):
    return get(sim, "/sim/stats")


def fault(name):
    return {"x-sim-fault": name}


def chat(server, headers=None, **fields):
    """Makes one HTTP chat call with no retries. Returns its status, headers and body."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    try:
        body = json.dumps({"model": "sim", "messages": MESSAGES} | fields)
        connection.request("POST", "/v1/chat/completions", body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read().decode()
    finally:
        connection.close()


def respond(request, body, status=200, headers=None):
    """Answers a request to `serve_http`."""
    request.rfile.read(int(request.headers.get("content-length", 0)))
    data = json.dumps(body).encode()
    request.send_response(status)
    for name, value in {"content-type": "application/json", **(headers or {})}.items():
        request.send_header(name, value)
    request.send_header("content-length", str(len(data)))
    request.end_headers()
    request.wfile.write(data)
