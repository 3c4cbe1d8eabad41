"""The gateway's CPU for one call at a time, by dialect, shape of body and feature."""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from websockets.sync.client import connect

from bench.common.peers import Launch, Site
from bench.common.servers import serving, static_upstream
from bench.wide.cases import CASES, Case
from bench.wide.servers import Cost, Options, Row, peak_megabytes, simulated, streaming

CONFIG = """
providers.openai = {{ kind = "openai", base_url = "{url}" }}
providers.claude = {{ kind = "anthropic", base_url = "{url}" }}
providers.google = {{ kind = "gemini", base_url = "{url}" }}
routes.to-openai.targets = ["openai/m"]
routes.to-claude.targets = ["claude/m"]
routes.to-google.targets = ["google/m"]
routes.two.targets = ["openai/m", "claude/m"]
routes.cached = {{ targets = ["openai/m"], cache = "exact" }}
"""
BEDROCK_CONFIG = """
routes.to-bedrock.targets = ["aws/us.amazon.nova-pro-v1:0"]

[providers.aws]
kind = "bedrock"
region = "us-east-1"
base_url = "{url}"
access_key_id_env = "KEY_ID"
secret_access_key_env = "SECRET"
"""
ENVIRONMENT = {"KEY_ID": "benchmark", "SECRET": "benchmark", "AWS_EC2_METADATA_DISABLED": "true"}
# Takes a body and headers, and returns the answer.
Send: TypeAlias = Callable[[bytes, dict[str, str]], bytes]


@contextlib.contextmanager
def over_http(case: Case, port: int) -> Iterator[Send]:
    def send(body: bytes, headers: dict[str, str]) -> bytes:
        connection.request("POST", case.path, body, headers)
        reply = connection.getresponse()
        answer, warning = reply.read(), reply.getheader("x-tidegate-warning")
        if reply.status != 200 or warning:
            raise SystemExit(f"{case.label}: {warning or answer[:300]!r}")
        return answer

    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        yield send


@contextlib.contextmanager
def over_websocket(case: Case, port: int) -> Iterator[Send]:
    def send(body: bytes, headers: dict[str, str]) -> bytes:
        socket.send(body, text=True)
        while True:
            event = socket.recv(timeout=60, decode=False)
            if json.loads(event)["type"] in ("response.completed", "response.incomplete", "response.failed", "error"):
                return event

    with connect(f"ws://127.0.0.1:{port}{case.path}", compression=None, proxy=None) as socket:
        yield send


def measure(options: Options, case: Case, size: int) -> Cost:
    with contextlib.ExitStack() as stack:
        if case.bedrock:
            url = f"http://127.0.0.1:{stack.enter_context(serving(static_upstream, core=1)).port}"
        elif case.unit == "chunks":
            url = stack.enter_context(streaming(size))
        else:
            url = stack.enter_context(simulated(options.binary)).base_url
        store = "--data-dir=data"
        if case.redis:
            redis = serving(lambda site: Launch(["redis-server", "--bind", "127.0.0.1", "--port", str(site.port)]))
            store = f"--redis=redis://127.0.0.1:{stack.enter_context(redis).port}"

        def launch(site: Site) -> Launch:
            (site.folder / "wide.toml").write_text((BEDROCK_CONFIG if case.bedrock else CONFIG).format(url=url))
            command = [str(options.binary), "serve", f"--listen={site.port}", "--config=wide.toml", store]
            return Launch(command, ENVIRONMENT)

        servers = [stack.enter_context(serving(launch, core=0)) for _ in range(2 if case.redis else 1)]
        send = stack.enter_context((over_websocket if case.websocket else over_http)(case, servers[0].port))
        bodies = enumerate(case.bodies(size))

        def call() -> None:
            number, body = next(bodies)
            if not case.is_whole(answer := send(body, case.headers(size, number))):
                raise SystemExit(f"{case.label}: a wrong answer: {answer[-300:]!r}")

        for _ in range(size if case.unit == "pools" else 5):
            call()
        before, end, count = sum(server.cpu_seconds() for server in servers), time.monotonic() + options.seconds, 0
        while count < 5 or time.monotonic() < end:
            call()
            count += 1
        return Cost((sum(server.cpu_seconds() for server in servers) - before) / count, peak_megabytes(servers[0]))


def rows(options: Options) -> Iterator[Row]:
    for case in CASES:
        if options.wants(case.label):
            yield Row.of(case.label, case.size, case.unit, functools.partial(measure, options, case))
