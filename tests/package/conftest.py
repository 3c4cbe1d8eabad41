import json
import subprocess
import sys
import textwrap
import time

import pytest
import tidegate
from helpers import respond


@pytest.fixture(autouse=True)
def fresh_engine():
    tidegate.configure()


@pytest.fixture
def configure(tmp_path):
    def configure(toml, **more):
        path = tmp_path / "tidegate.toml"
        path.write_text(toml)
        tidegate.configure(path, **more)

    return configure


class Provider:
    """Plays its scripts in order and repeats the last. A script is `(status, headers)` or a list of stream pieces."""

    def __init__(self, serve_http, scripts):
        self.scripts, self.times, self.headers = scripts, [], []
        self.url = f"http://127.0.0.1:{serve_http(lambda request: self.handle(request))}/v1"

    def handle(self, request):
        script = self.scripts[min(len(self.times), len(self.scripts) - 1)]
        self.times.append(time.monotonic())
        self.headers.append(request.headers)
        if isinstance(script, tuple):
            return respond(
                request, {"error": {"message": "As scripted.", "code": script[2:] and script[2]}}, *script[:2]
            )
        request.rfile.read(int(request.headers["content-length"]))
        request.send_response(200)
        request.send_header("content-type", "text/event-stream")
        request.end_headers()
        for piece in script:
            if isinstance(piece, float):
                time.sleep(piece)
            else:
                choice = {"delta": {"content": piece}} if piece else {"delta": {}, "finish_reason": "stop"}
                request.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

    def backend(self, retries=2, **more):
        retry = tidegate.RetryPolicy(max_retries=retries, backoff=0.01, jitter=0)
        return tidegate.OpenAIBackend("m", **{"base_url": self.url, "retry": retry} | more)


@pytest.fixture
def provider(serve_http):
    return lambda *scripts: Provider(serve_http, scripts)


@pytest.fixture
def python(sim, monkeypatch):
    """Starts a program in a new interpreter, with `llm` pointed at the simulator."""
    monkeypatch.setenv("OPENAI_BASE_URL", sim.url + "/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    prelude = (
        "import asyncio, os, sys, threading, time, tidegate\n"
        "llm, HELLO = tidegate.OpenAIBackend('m'), [{'role': 'user', 'content': 'Hello'}]\n"
        "STALL = {'headers': {'x-sim-fault': 'stall'}}\n"
    )
    started = []

    def python(code):
        command = [
            sys.executable,
            "-W",
            "error",
            "-W",
            "ignore::DeprecationWarning",
            "-c",
            prelude + textwrap.dedent(code),
        ]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield python
    for process in started:
        process.kill()
        process.communicate()
