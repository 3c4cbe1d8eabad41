"""The Responses API over WebSocket, with OpenAI's SDK."""

import json
import subprocess
import threading
import time
from types import SimpleNamespace

import openai
import pytest
from conftest import BINARY
from helpers import get, respond, until
from websockets.exceptions import ConnectionClosedError
from websockets.sync.server import serve

USAGE = {"input_tokens": 1000, "output_tokens": 1000}
ENDS = ("response.completed", "response.incomplete", "response.failed", "error")


def events_for(request, held):
    """Answers with all the text so far. Only the responses in `held` can be continued."""
    previous, given = request.get("previous_response_id"), request["input"]
    if previous and previous not in held:
        error = {"type": "invalid_request_error", "code": "previous_response_not_found", "message": "Not found."}
        return [{"type": "error", "status": 400, "error": error}]
    items = held.get(previous, []) + ([{"role": "user", "content": given}] if isinstance(given, str) else given)
    texts = [item["content"] if item["role"] == "user" else item["content"][0]["text"] for item in items]
    part = {"type": "output_text", "text": f"({' '.join(texts)})", "annotations": []}
    output = [{"type": "message", "role": "assistant", "content": [part]}] if request.get("generate", True) else []
    response = {"id": f"resp_{time.monotonic_ns()}", "model": request["model"], "previous_response_id": previous}
    held[response["id"]] = items + output
    return [
        {"type": "response.created", "response": response | {"status": "in_progress", "output": []}},
        *({"type": "response.output_item.done", "output_index": 0, "item": item} for item in output),
        {
            "type": "response.completed",
            "response": response | {"status": "completed", "output": output, "usage": USAGE},
        },
    ]


@pytest.fixture
def socket_provider():
    """A provider that serves only WebSockets."""

    def answer(socket):
        held = {}
        for request in map(json.loads, socket):
            lane = {"stream_id": request["stream_id"]} if "stream_id" in request else {}
            is_steer = request["type"] == "response.steer"
            for event in [{"type": "response.steer.accepted"}] if is_steer else events_for(request, held):
                socket.send(json.dumps(event | lane))

    with serve(answer, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}"


@pytest.fixture
def http_provider(serve_http):
    """A provider that serves only HTTP, and stores nothing."""
    provider = SimpleNamespace(is_down=False, calls=0)

    def answer(request):
        if provider.is_down:
            return respond(request, {"error": {"message": "Down."}}, 503)
        provider.calls += 1
        body = json.loads(request.rfile.read(int(request.headers["content-length"])))
        assert body["stream"] and not body.keys() & {"type", "generate", "stream_id"}
        events = "".join(f"data: {json.dumps(event)}\n\n" for event in events_for(body, {}))
        request.wfile.write(f"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n{events}".encode())

    provider.url = f"http://127.0.0.1:{serve_http(answer)}"
    provider.config = f"[providers.main]\nkind = 'openai'\nbase_url = '{provider.url}'\n"
    return provider


def connect(url, **options):
    return openai.OpenAI(api_key="key", base_url=url + "/v1").responses.connect(**options)


def ask(connection, text, **fields):
    connection.send({"type": "response.create", "model": "m", "store": False, "input": text} | fields)
    return next(event for event in connection if event.type in ENDS)


@pytest.mark.parametrize("way", ["direct", "governed", "relayed"])
def test_a_conversation_goes_as_it_does_with_no_gateway(way, start, socket_provider, http_provider):
    upstream = http_provider.url if way == "governed" else socket_provider
    url = upstream if way == "direct" else start("serve", "--upstream", upstream).url
    with connect(url, extra_headers={"x-tidegate-websocket": "relay"} if way == "relayed" else {}) as connection:
        prepared = ask(connection, "a", generate=False).response
        first = ask(connection, "b", previous_response_id=prepared.id).response
        fork = ask(connection, "c", previous_response_id=first.id, stream_id="side")
        missed = ask(connection, "d", previous_response_id="resp_unknown", stream_id="side")
        second = ask(connection, "e", previous_response_id=first.id).response
    assert (prepared.output, first.output_text, second.output_text) == ([], "(a b)", "(a b (a b) e)")
    assert (fork.stream_id, fork.response.output_text) == ("side", "(a b (a b) c)")
    assert (missed.stream_id, missed.status, missed.error.code) == ("side", 400, "previous_response_not_found")
    assert second.previous_response_id == first.id


def test_steering_is_handed_back_unless_the_socket_is_relayed(start, socket_provider, http_provider):
    def steer(upstream, **options):
        with connect(start("serve", "--upstream", upstream).url, **options) as connection:
            connection.response.steer(previous_response_id=ask(connection, "a", stream_id="x").response.id, input="b")
            return connection.recv()

    failed = steer(http_provider.url)
    assert (failed.type, failed.error.code) == ("response.steer.failed", "steering_not_supported")
    assert (failed.steer.input, failed.stream_id) == ("b", "x")
    assert "x-tidegate-websocket: relay" in failed.error.message
    assert steer(socket_provider, extra_headers={"x-tidegate-websocket": "relay"}).type == "response.steer.accepted"


def test_each_response_is_charged_and_a_spent_budget_is_an_error_event(start, http_provider):
    budget = "[prices.m]\ninput = 2\noutput = 8\n[[budgets]]\nscope = 'fleet'\nperiod = 'month'\nusd = 0.02\n"
    gateway = start("serve", config=http_provider.config + budget)
    with connect(gateway.url) as connection:
        *answers, refused = [ask(connection, text) for text in "abc"]
    assert [answer.type for answer in answers] == ["response.completed"] * 2
    assert (refused.status, refused.error.headers["x-tidegate-error"]) == (429, "budget")
    until(lambda: round(get(gateway, "/tidegate/v1/budgets")["budgets"][0]["spent"]["usd"], 6) == 0.02)


def test_a_conversation_moves_to_another_vendor_and_back(start, http_provider, sim):
    fallback = f"[providers.other]\nkind = 'anthropic'\nbase_url = '{sim.url}'\napi_key_env = 'OTHER_KEY'\n"
    route = "[routes.m]\ntargets = ['main/m', 'other/sim']\nfallback_after = '50ms'\n"
    gateway = start("serve", config=http_provider.config + fallback + route, env={"OTHER_KEY": "other"})
    with connect(gateway.url) as connection:
        first = ask(connection, "a").response
        http_provider.is_down = True
        moved = ask(connection, "b", previous_response_id=first.id).response
        http_provider.is_down = False
        back = ask(connection, "c", previous_response_id=moved.id, model="main/m").response
    assert moved.output_text and http_provider.calls == 2
    assert back.output_text == f"(a (a) b {moved.output_text} c)"


@pytest.fixture
def keys(tmp_path):
    def keys(*arguments):
        command = [BINARY, "keys", *arguments, "--data-dir", tmp_path / "data"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()

    return keys


def test_a_revoked_key_stops_working_on_an_open_socket(start, http_provider, keys, tmp_path):
    key = keys("create", "coder")
    gateway = start("serve", "--data-dir", str(tmp_path / "data"), config=http_provider.config)
    with connect(gateway.url, extra_headers={"x-tidegate-key": key}) as connection:
        assert ask(connection, "a").type == "response.completed"
        keys("revoke", "coder")
        until(lambda: ask(connection, "b", generate=False).type == "error")
        assert (ask(connection, "c").status, http_provider.calls) == (401, 1)


@pytest.mark.parametrize("change", ["revoke", "rotate"])
def test_a_relayed_socket_is_closed_once_its_key_stops_working(start, socket_provider, keys, tmp_path, change):
    headers = {"x-tidegate-key": keys("create", "voice", "--passthrough"), "x-tidegate-websocket": "relay"}
    gateway = start("serve", "--data-dir", str(tmp_path / "data"), "--upstream", socket_provider)
    with connect(gateway.url, extra_headers=headers) as connection:
        assert ask(connection, "a").type == "response.completed"
        keys(change, "voice")
        with pytest.raises(ConnectionClosedError, match="1008.*Tidegate: .*key"):
            until(lambda: ask(connection, "b").type != "response.completed", seconds=5)


def test_a_shutdown_waits_for_a_relayed_socket(start, socket_provider):
    gateway = start("serve", "--upstream", socket_provider)
    with connect(gateway.url, extra_headers={"x-tidegate-websocket": "relay"}) as connection:
        first = ask(connection, "a").response
        gateway.process.terminate()
        until(lambda: get(gateway, "/healthz")["status"] == "draining")
        time.sleep(0.3)
        assert ask(connection, "b", previous_response_id=first.id).response.output_text == "(a (a) b)"
    assert gateway.process.wait(10) == 0
