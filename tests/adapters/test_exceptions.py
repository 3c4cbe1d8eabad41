"""A handler takes the same branch as without Tidegate, the first time and on replay."""

import json
import secrets

import httpx
import httpx2
import openai
import pytest
import requests
from pydantic_ai import ModelHTTPError
from tidegate import adapters
from tidegate.adapters import _failures

from .provider import script

pytestmark = pytest.mark.anyio

HEADERS = {"retry-after": "7", "set-cookie": "id=private-cookie", "x-api-key": "private-echo"}
URL = "http://user:private-password@127.0.0.1/pay?key=private-query"


async def test_a_providers_error_keeps_its_class_and_response(agent, store, provider):
    provider.failures, seen = 1, []

    async def call():
        try:
            await agent(script())
        except ModelHTTPError as error:
            seen.append((type(error), error.status_code, error.body["message"]))
        except openai.BadRequestError as error:
            seen.append((type(error), error.response.status_code, error.response.json()["error"]["message"]))

    store.define_replayed(call)
    await store.item()
    await store.result("approve")
    assert len(seen) == 2 and seen[0] == seen[1] and seen[0][1:] == (400, "not now")
    assert b"sk-of-the-provider" not in store.bytes()


def http_error(library, body='{"why": "café"}', headers=HEADERS):
    request = library.Request("POST", URL, headers={"authorization": "private-header"})
    if library is requests:
        response = requests.Response()
        response.status_code, response._content, response.request = 429, body.encode(), request.prepare()
        response.headers.update(headers)
        return requests.HTTPError("slow down", response=response)
    response = library.Response(429, headers=headers, text=body, request=request)
    return library.HTTPStatusError("slow down", request=request, response=response)


@pytest.mark.parametrize("step", [adapters.step, adapters.model_step])
@pytest.mark.parametrize("library", [httpx, httpx2, requests])
async def test_the_code_gets_the_original_and_a_replay_gets_its_response(store, library, step):
    original, seen = http_error(library), []

    async def fail():
        raise original

    async def call():
        try:
            await step("pay", fail)
        except type(original) as error:
            seen.append(error)

    store.define_replayed(call)
    await store.item()
    await store.result("approve")
    response = seen[1].response
    assert seen[0] is original and seen[1] is not original and seen[1].request.method == "POST"
    assert (response.status_code, response.headers["Retry-After"], response.json()) == (429, "7", {"why": "café"})
    assert b"private-" not in store.bytes()


@pytest.mark.parametrize("size", [200, 50_000])
def test_a_large_response_keeps_its_status_and_short_headers(size):
    body = {"message": secrets.token_hex(size)}
    headers = HEADERS | {f"x-trace-{n}": secrets.token_hex(12) for n in range(15)}
    response = http_error(httpx2, json.dumps(body), headers).response
    message = _failures.to_message(openai.RateLimitError(str(body), response=response, body=body))
    restored = _failures.from_message(message)
    assert len(message.encode()) <= 2000 and isinstance(restored, openai.RateLimitError)
    assert (restored.response.status_code, restored.response.headers["retry-after"]) == (429, "7")
    assert response.text.startswith(restored.response.text) and (size > 200 or restored.response.json() == body)
