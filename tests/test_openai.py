import asyncio
import json

import openai
import pytest
from helpers import MESSAGES, fault, stats

TOOL = {"name": "look_up", "parameters": {"type": "object"}}


@pytest.fixture
def client(gateway):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="sk-test")


def test_chat_embeddings_and_model_listing_work_through_the_gateway(client):
    raw = client.chat.completions.with_raw_response.create(model="sim", messages=MESSAGES)
    assert raw.parse().choices[0].message.content.startswith("ok.")
    assert raw.headers["x-tidegate-served-by"] == "upstream/sim"
    assert len(client.embeddings.create(model="sim", input=["a", "b"]).data) == 2
    assert [model.id for model in client.models.list()] == ["sim"]


@pytest.mark.parametrize("asks_for_usage", [False, True])
def test_a_stream_has_a_usage_chunk_only_if_asked(client, asks_for_usage):
    options = {"stream_options": {"include_usage": True}} if asks_for_usage else {}
    chunks = list(client.chat.completions.create(model="sim", messages=MESSAGES, stream=True, **options))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices).startswith("ok. ok.")
    assert sum(not chunk.choices for chunk in chunks) == asks_for_usage


def test_a_streamed_tool_call_and_its_result_round_trip(client):
    tools = [{"type": "function", "function": TOOL}]
    headers = fault("stream-error*2")
    with client.chat.completions.stream(model="sim", messages=MESSAGES, tools=tools, extra_headers=headers) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("look_up", {"query": "tide"})
    history = [*MESSAGES, message, {"role": "tool", "tool_call_id": call.id, "content": "14:02"}]
    assert client.chat.completions.create(model="sim", messages=history, tools=tools).choices[0].finish_reason == "stop"


def test_the_responses_api_works_streamed_and_unstreamed(client):
    assert client.responses.create(model="sim", input="Hello", extra_headers=fault("error*1")).output_text
    with client.responses.stream(model="sim", input="Hello", tools=[{"type": "function", **TOOL}]) as stream:
        assert stream.get_final_response().output[0].name == "look_up"


@pytest.mark.parametrize(
    ("name", "error", "sends"),
    [
        ("no-credit", openai.RateLimitError, 1),
        ("bad-key", openai.AuthenticationError, 1),
        ("context", openai.BadRequestError, 1),
        ("error", openai.InternalServerError, 5),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_adds_no_retries_to_the_gateways(client, sim, name, error, sends, stream):
    with pytest.raises(error, match="simulated"):
        client.chat.completions.create(model="sim", messages=MESSAGES, stream=stream, extra_headers=fault(name))
    assert stats(sim)["requests"] == sends


def test_a_cut_stream_raises(client, sim):
    with pytest.raises(openai.APIError, match="ended before"):
        list(client.chat.completions.create(model="sim", messages=MESSAGES, stream=True, extra_headers=fault("cut")))
    with pytest.raises(openai.APIError, match="ended before"):
        list(client.responses.create(model="sim", input="Hello", stream=True, extra_headers=fault("cut")))
    assert stats(sim)["requests"] == 2


@pytest.mark.parametrize("credential", [{"api_key": "azure-key"}, {"azure_ad_token": "eyJ-entra"}])
def test_the_azure_client_works_with_an_api_key_or_an_entra_token(gateway, credential):
    client = openai.AzureOpenAI(azure_endpoint=gateway.url, api_version="2024-10-21", **credential)
    raw = client.chat.completions.with_raw_response.create(model="prod", messages=MESSAGES)
    assert raw.parse().choices and raw.headers["x-tidegate-served-by"] == "upstream/prod"


def test_a_fleet_finishes_under_a_learned_limit_with_few_429s(start):
    sim = start("sim", "--rpm", "1200", "--burst", "1", "--latency", "0.1")
    gateway = start("serve", "--upstream", sim.url)

    async def fleet():
        async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="sk-test", max_retries=0) as client:

            async def agent():
                for _ in range(5):
                    await client.chat.completions.create(model="sim", messages=MESSAGES)

            await asyncio.gather(*(agent() for _ in range(20)))

    asyncio.run(fleet())
    seen = stats(sim)
    assert seen["served"] == 100 and seen["throttled"] <= 15
