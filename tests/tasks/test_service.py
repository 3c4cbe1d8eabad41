"""The FastAPI example, under Uvicorn."""

import json
import os
import socket
import subprocess
import sys

import httpx
import pytest
from conftest import ROOT
from helpers import free_port, stats, until


@pytest.fixture
def serve(tmp_path, sim):
    def serve(**env):
        port = free_port()
        command = [sys.executable, "-m", "uvicorn", "service:app", "--app-dir", ROOT / "examples", "--port", str(port)]
        env |= {"OPENAI_BASE_URL": sim.url + "/v1", "OPENAI_API_KEY": "test", "TMPDIR": str(tmp_path)}
        servers.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | env))

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        until(is_listening)
        return servers[-1], httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)

    servers = []
    yield serve
    for server in servers:
        server.kill()
        server.wait()


def messages(stream):
    return (json.loads(line.removeprefix("data: ")) for line in stream.iter_lines() if line.startswith("data: "))


@pytest.mark.parametrize("uses_postgres", [False, True])
def test_a_stream_resumes_after_a_crash_and_a_repeated_webhook_ships_once(serve, sim, request, uses_postgres):
    env = {"DATABASE_URL": request.getfixturevalue("postgres").new_database()} if uses_postgres else {}
    server, client = serve(**env)
    assert client.get("/quotes/17/events").status_code == 404
    assert [client.put("/quotes/17", json={"goods": goods}).status_code for goods in ("rope", "rope", "tar")] == [
        202,
        202,
        409,
    ]
    with client.stream("GET", "/quotes/17/events") as stream:
        first = next(messages(stream))
    assert (first["number"], first["step"]) == (1, "draft")
    server.kill()
    server.wait()

    _, client = serve(**env)
    payment = {"id": "evt_1", "quote": "17", "cents": 12_000}
    with client.stream("GET", "/quotes/17/events", headers={"last-event-id": "1"}) as stream:
        assert [client.post("/webhook", json=payment).json()["new"] for _ in range(2)] == [True, False]
        *values, end = messages(stream)
    assert [value["number"] for value in values] == list(range(2, len(values) + 2))
    assert [value["value"] for value in values if value["step"] == "ship"] == [{"shipped_for_cents": 12_000}]
    assert end == {"state": "completed"} and stats(sim)["served"] <= 2


def test_sigterm_stops_the_service_although_a_stream_is_open(serve):
    server, client = serve()
    assert client.put("/quotes/17%20", json={"goods": "rope"}).status_code == 422
    client.put("/quotes/17", json={"goods": "rope"})
    with client.stream("GET", "/quotes/17/events") as stream:
        next(values := messages(stream))
        server.terminate()
        assert all("state" not in value for value in values)
    server.wait(10)
