"""Fallbacks during provider outages, through the official SDKs."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from google import genai
from helpers import MESSAGES, chat, fault, respond, stats, until

TOOL = {"name": "look_up", "parameters": {"type": "object"}}


def routed(primary_kind, primary, fallback_kind, fallback, more=""):
    providers = (("main", primary_kind, primary), ("spare", fallback_kind, fallback))
    entries = "".join(f"[providers.{name}]\nkind = '{kind}'\nbase_url = '{url}'\n" for name, kind, url in providers)
    return f"{entries}[routes.smart]\ntargets = ['main/big', 'spare/small']\n{more}"


def tool_conversation(client, opening):
    """Streams a tool call and then the answer to its result. Returns the model that served each."""
    messages, tools, models = [{"role": "user", "content": opening}], [{"type": "function", "function": TOOL}], []
    for _ in range(2):
        with client.chat.completions.stream(model="smart", messages=messages, tools=tools) as stream:
            completion = stream.get_final_completion()
        message = completion.choices[0].message
        models.append(completion.model)
        for call in message.tool_calls or []:
            assert (call.function.name, json.loads(call.function.arguments)) == ("look_up", {"query": "tide"})
            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "14:02"}]
    assert len(messages) == 3 and message.content.startswith("ok.")
    return models


def test_a_fleet_falls_back_during_a_thirty_second_outage_and_then_returns(start):
    primary = start("sim", "--latency", "0.3", "--outage-after", "5", "--outage-for", "30")
    fallback = start("sim", "--latency", "0.3")
    gateway = start("serve", config=routed("openai", primary.url, "anthropic", fallback.url))
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="sk-test", max_retries=0)
    done = False

    def agent(number):
        served = []
        while not done:
            served += tool_conversation(client, f"Task {number}.{len(served)}")
            time.sleep(0.3)
        return served + tool_conversation(client, f"Task {number}, last")

    with ThreadPoolExecutor(8) as pool:
        agents = [pool.submit(agent, number) for number in range(8)]
        try:
            gateway.wait_for("circuit_open")
            time.sleep(1)
            before = stats(primary)["requests"]
            time.sleep(21)
            probes = stats(primary)["requests"] - before
            gateway.wait_for("recovered")
        finally:
            done = True
    assert probes == 2
    for served in (one.result() for one in agents):
        assert served[0] == served[-1] == "big" and "small" in served


@pytest.fixture
def fallback_gateway(start, sim):
    """A gateway whose primary has no credit, so that every call falls back."""

    def fallback_gateway(primary_kind, fallback_kind):
        broke = start("sim", "--fault-rate", "1", "--faults", "no-credit")
        return start("serve", config=routed(primary_kind, broke.url, fallback_kind, sim.url))

    return fallback_gateway


@pytest.mark.parametrize("fallback", ["anthropic", "gemini"])
def test_openai_sdk_calls_fall_back_to_other_vendors(fallback_gateway, fallback):
    client = openai.OpenAI(base_url=f"{fallback_gateway('openai', fallback).url}/v1", api_key="sk-test")
    assert client.chat.completions.create(model="smart", messages=MESSAGES).usage.completion_tokens > 0
    with client.chat.completions.stream(
        model="smart", messages=MESSAGES, tools=[{"type": "function", "function": TOOL}]
    ) as stream:
        assert stream.get_final_completion().choices[0].message.tool_calls[0].function.name == "look_up"
    assert client.responses.create(model="smart", input="Hello").output_text.startswith("ok.")
    with client.responses.stream(model="smart", input="Hello", tools=[{"type": "function", **TOOL}]) as stream:
        assert json.loads(stream.get_final_response().output[0].arguments) == {"query": "tide"}


@pytest.mark.parametrize("fallback", ["openai", "gemini"])
def test_anthropic_sdk_calls_fall_back_to_other_vendors(fallback_gateway, fallback):
    client = anthropic.Anthropic(base_url=fallback_gateway("anthropic", fallback).url, api_key="sk-test")
    ask = {"model": "smart", "max_tokens": 100, "messages": MESSAGES, "system": "Be brief."}
    assert client.messages.create(**ask).content[0].text.startswith("ok.")
    with client.messages.stream(**ask, tools=[{"name": "look_up", "input_schema": {"type": "object"}}]) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[0].input) == ("tool_use", {"query": "tide"})


@pytest.mark.parametrize("fallback", ["openai", "anthropic"])
def test_gemini_sdk_calls_fall_back_to_other_vendors(fallback_gateway, fallback):
    with genai.Client(
        api_key="test-key", http_options={"base_url": fallback_gateway("gemini", fallback).url}
    ) as client:
        assert client.models.generate_content(model="smart", contents="Hello").text.startswith("ok.")
        config = {"tools": [{"function_declarations": [{"name": "look_up"}]}]}
        chunks = client.models.generate_content_stream(model="smart", contents="Hello", config=config)
        assert [call.args for chunk in chunks for call in chunk.function_calls or []] == [{"query": "tide"}]


def test_a_translated_stream_that_is_cut_raises(start, serve_http):
    broke = serve_http(lambda request: respond(request, {}, 402))
    cutting = start("sim", "--latency", "0.02", "--fault-rate", "1", "--faults", "cut")
    gateway = start("serve", config=routed("anthropic", f"http://127.0.0.1:{broke}", "openai", cutting.url))
    client = anthropic.Anthropic(base_url=gateway.url, api_key="sk-test")
    with pytest.raises(anthropic.APIStatusError, match="ended before"):
        list(client.messages.create(model="smart", max_tokens=100, messages=MESSAGES, stream=True))


def test_the_semantic_cache_matches_a_paraphrase_with_the_real_embedding_model(start, sim):
    config = routed("openai", sim.url, "openai", sim.url, "cache = 'semantic'")
    gateway = start("serve", config=config)

    def ask(text, headers=None):
        return chat(gateway, headers, model="smart", messages=[{"role": "user", "content": text}])

    answer = ask("What is the capital of Norway?")[2]
    until(lambda: ask("What is the capital of Norway?", fault("no-credit"))[0] == 200)
    _, headers, body = ask("Please tell me the capital of Norway.", fault("no-credit"))
    assert (headers["x-tidegate-served-by"], headers["x-tidegate-cache"], body) == ("cache", "semantic", answer)
    assert ask("What is the capital of Sweden?", fault("no-credit"))[0] == 429
