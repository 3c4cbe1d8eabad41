import contextlib
import http.client
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from helpers import respond

VENDORS = ("openai", "anthropic", "gemini")
USAGE = {"input_tokens": 1000, "output_tokens": 1000}
# A reply body that is valid in every API.
ANSWER = {"status": "completed", "usage": USAGE} | {
    field: [{}] for field in ("choices", "candidates", "content", "data", "answers")
}


def budget(usd):
    return f"[[budgets]]\nscope = 'fleet'\nperiod = 'month'\nusd = {usd}\n"


def send(gateway, method, path, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(gateway.url).netloc, timeout=30)) as connection:
        connection.request(method, path, body, headers or {})
        reply = connection.getresponse()
        reply.read()
        return reply


@pytest.fixture
def vendors(serve_http, start, tmp_path):
    """A server for each vendor, which records its requests and answers with `reply(request)`."""
    own = SimpleNamespace(seen=[], reply=lambda request: ANSWER, gateways=0)

    def serve(vendor):
        def handle(request):
            own.seen.append((vendor, request.command, request.path, request.headers))
            respond(request, own.reply(request))

        return f"http://127.0.0.1:{serve_http(handle)}"

    own.urls = {vendor: serve(vendor) for vendor in VENDORS}

    def behind(more="", each="", env=None):
        own.gateways += 1
        providers = [
            f"[providers.{name}]\nkind = '{name}'\nbase_url = '{url}'\n{each}\n" for name, url in own.urls.items()
        ]
        data_dir = str(tmp_path / f"data-{own.gateways}")
        return start("serve", "--data-dir", data_dir, config="".join(providers) + more, env=env)

    own.behind = behind
    return own
