import pytest
from google import genai
from google.genai import errors
from helpers import fault, stats


@pytest.fixture
def models(gateway):
    with genai.Client(api_key="test-key", http_options={"base_url": gateway.url}) as client:
        yield client.models


def ask(name=None, **config):
    return {
        "model": "sim",
        "contents": "Hello",
        "config": config | {"http_options": {"headers": fault(name) if name else {}}},
    }


def test_failures_are_retried_although_the_sdk_never_would(models):
    assert models.generate_content(**ask("overloaded*2")).text.startswith("ok.")
    chunks = list(models.generate_content_stream(**ask("stream-error*2")))
    assert "".join(chunk.text for chunk in chunks).startswith("ok. ok.") and chunks[-1].usage_metadata


def test_a_streamed_tool_call_arrives_complete(models):
    chunks = models.generate_content_stream(**ask(tools=[{"function_declarations": [{"name": "look_up"}]}]))
    (call,) = [call for chunk in chunks for call in chunk.function_calls or []]
    assert (call.name, call.args) == ("look_up", {"query": "tide"})


def test_a_final_error_is_sent_once(models, sim):
    with pytest.raises(errors.ClientError, match="no credit"):
        models.generate_content(**ask("no-credit"))
    assert stats(sim)["requests"] == 1


def test_a_cut_stream_raises(models):
    with pytest.raises(errors.ServerError, match="ended before"):
        list(models.generate_content_stream(**ask("cut")))
