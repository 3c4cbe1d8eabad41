"""Checks every endpoint and model in the vendors' SDKs. A new one fails here until it is classified or priced."""

import json
from pathlib import Path

import anthropic
import openai
from google import genai

from . import sdks
from .conftest import budget, send

NO_GUARDS = "[guards]\noff = ['loop', 'error_rate']\n"
CALLS = {"openai": "/v1/chat/completions", "anthropic": "/v1/messages", "gemini": "/v1beta/interactions"}


def expected_kinds():
    """Reads `endpoints.txt`: each line has a vendor, a path, and each method's kind (governed, counted or free)."""
    lines = (line.split() for line in Path(__file__).with_name("endpoints.txt").read_text().splitlines())
    return {
        (vendor, method, path): kind
        for vendor, path, *methods in lines
        for method, kind in (pair.split("=") for pair in methods)
    }


def headers_of_sdks():
    nowhere = "http://127.0.0.1:9"
    with genai.Client(api_key="key", http_options={"base_url": nowhere}) as google:
        each = {
            "openai": openai.OpenAI(api_key="key", base_url=nowhere).default_headers | {"authorization": "Bearer key"},
            "anthropic": anthropic.Anthropic(api_key="key", base_url=nowhere).default_headers,
            "gemini": google._api_client._http_options.headers,
        }
    return {
        vendor: {name: value for name, value in headers.items() if isinstance(value, str)}
        for vendor, headers in each.items()
    }


def create_over_websocket(gateway):
    with openai.OpenAI(api_key="key", base_url=gateway.url + "/v1").responses.connect() as connection:
        connection.response.create(model="x")
        connection.recv()


def observe(vendors, endpoints):
    """Yields each endpoint with the vendor that received it and how the gateway handled it."""
    headers = headers_of_sdks()

    def destination(gateway, vendor, method, path):
        upgrade = {"upgrade": "websocket", "connection": "upgrade"} if method == "WEBSOCKET" else {}
        vendors.seen.clear()
        body = '{"model": "x"}' if method == "POST" else None
        if (method, path) == ("WEBSOCKET", "/v1/responses"):
            create_over_websocket(gateway)
        else:
            send(gateway, "GET" if upgrade else method, path, body, headers[vendor] | upgrade)
        # The gateway may also be polling, in the background, a job that an earlier request started.
        seen = [(reached, sent) for reached, _, url, sent in reversed(vendors.seen) if url.partition("?")[0] == path]
        if path.endswith("/models"):
            # Every vendor is asked for its list, but only one may get the caller's key.
            seen = [(reached, sent) for reached, sent in seen if {"key", "Bearer key"} & set(sent.values())]
            assert len(seen) <= 1
        return seen[0][0] if seen else None

    gateways = [
        vendors.behind(NO_GUARDS),
        vendors.behind(NO_GUARDS, each="limits = [{ rpd = 1 }]"),
        vendors.behind(NO_GUARDS + budget(0.01)),
    ]
    for gateway in gateways:
        for vendor, path in CALLS.items():
            destination(gateway, vendor, "POST", path)
    kinds = {(True, True): "free", (True, False): "counted", (False, False): "governed"}
    for endpoint in sorted(endpoints):
        reached, *passes = (destination(gateway, *endpoint) for gateway in gateways)
        yield endpoint, (reached, kinds.get(tuple(map(bool, passes))))


def test_every_endpoint_reaches_its_vendor_and_is_handled_as_classified(vendors):
    expected, endpoints = expected_kinds(), sdks.endpoints()
    assert endpoints == set(expected), "class these in endpoints.txt, and in the table of crates/wire"
    assert dict(observe(vendors, endpoints)) == {endpoint: (endpoint[0], kind) for endpoint, kind in expected.items()}


def test_every_model_has_a_price(vendors):
    gateway, models = vendors.behind(NO_GUARDS + "[unknown_models]\nrefuse = true\n" + budget(10_000)), sdks.models()

    def is_priced(vendor, model):
        return send(gateway, "POST", CALLS[vendor], json.dumps({"model": model})).status == 200

    assert len(models) > 200 and not is_priced("openai", "unheard-of")
    assert [model for model in sorted(models) if not is_priced(*model)] == []
