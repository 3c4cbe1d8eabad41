import anthropic
import pytest
from helpers import MESSAGES, fault, stats

ASK = {"model": "sim", "max_tokens": 100, "messages": MESSAGES}


@pytest.fixture
def client(gateway):
    return anthropic.Anthropic(base_url=gateway.url, api_key="sk-test")


def test_a_throttled_message_is_answered(client):
    raw = client.messages.with_raw_response.create(**ASK, extra_headers=fault("throttle*1"))
    assert raw.parse().content[0].text.startswith("ok.")
    assert raw.headers["x-tidegate-attempts"] == "2" and int(raw.headers["x-tidegate-queued-ms"]) >= 990


def test_a_streamed_tool_call_and_its_result_round_trip(client):
    ask = ASK | {"tools": [{"name": "look_up", "input_schema": {"type": "object"}}]}
    with client.messages.stream(**ask, extra_headers=fault("stream-error*2")) as stream:
        assert [event.type for event in stream].count("message_start") == 1
        (call,) = stream.get_final_message().content
    assert (call.name, call.input) == ("look_up", {"query": "tide"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "14:02"}]}
    history = [*MESSAGES, {"role": "assistant", "content": [call]}, result]
    assert client.messages.create(**ask | {"messages": history}).stop_reason == "end_turn"


@pytest.mark.parametrize(
    ("name", "status", "sends"), [("no-credit", 402, 1), ("bad-key", 401, 1), ("overloaded", 529, 5)]
)
def test_errors_keep_their_status_and_the_sdk_adds_no_retries(client, sim, name, status, sends):
    with pytest.raises(anthropic.APIStatusError, match="simulated") as raised:
        client.messages.create(**ASK, extra_headers=fault(name))
    assert (raised.value.status_code, stats(sim)["requests"]) == (status, sends)


def test_a_cut_stream_raises(client):
    with pytest.raises(anthropic.APIStatusError, match="ended before"):
        list(client.messages.create(**ASK, stream=True, extra_headers=fault("cut")))
