"""Tidegate sends each cloud the request that the vendor's own SDK sends for the same call."""

import base64
import json
from urllib.parse import unquote

import anthropic
import openai
import pytest
from helpers import MESSAGES
from vendors.script import ANSWER as DONE
from vendors.script import TASK

from clouds.callers import (
    ANSWER,
    ONCE,
    anthropic_bedrock,
    anthropic_vertex,
    ask,
    boto,
    claude,
    gemini,
    genai_vertex,
    gpt,
)
from clouds.mocks.azure import DEPLOYMENT, FOUNDRY_SCOPE
from clouds.mocks.bedrock import APPLICATION_ARN, HAIKU, NOVA, PROFILE_ARN, SONNET
from clouds.mocks.claude import CONTEXT_MANAGEMENT, header_betas
from clouds.mocks.vertex import GEMINI

SCHEMA = {"type": "object", "properties": {"file_path": {"type": "string"}}, "required": ["file_path"]}
PROMPT = {
    "system": [{"type": "text", "text": "Zoë’s harbour — 港 🌊", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "read_file", "description": "Reads a file.", "input_schema": SCHEMA}],
    "thinking": {"type": "adaptive"},
}
WITH_BETAS = {
    "betas": ["interleaved-thinking-2025-05-14", CONTEXT_MANAGEMENT],
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}
CALLS = [{"stream": stream} | PROMPT | more for stream in (False, True) for more in ({}, WITH_BETAS)]


def essence(request, *headers):
    """A colon may be percent-encoded or not. A slash in a name must be."""
    path = [unquote(segment) for segment in request.path.split("/")]
    named = {name: request.headers.get(name) for name in ("content-type", *headers)}
    return request.method, path, request.query, request.body, named, header_betas(request)


def assert_last_two_match(cloud, *headers):
    theirs, ours = cloud.requests[-2:]
    assert theirs.headers.get("user-agent") and (theirs.status, ours.status) == (200, 200), theirs.error
    assert essence(ours, *headers) == essence(theirs, *headers)


def test_claude_on_bedrock(clouds):
    ours, theirs = claude(clouds.gateway(clouds.aws())), anthropic_bedrock(clouds.bedrock)
    for model in (SONNET, PROFILE_ARN):
        for call in CALLS:
            assert ask(theirs, model, **call) == ask(ours, f"aws/{model}", **call) == ANSWER
            assert_last_two_match(clouds.bedrock)


def test_an_anthropic_caller_reaches_claude_through_an_application_profile(clouds):
    ours, theirs = claude(clouds.gateway(clouds.aws())), anthropic_bedrock(clouds.bedrock)
    assert ask(theirs, APPLICATION_ARN, **PROMPT) == ask(ours, f"aws/{APPLICATION_ARN}", **PROMPT) == ANSWER
    assert_last_two_match(clouds.bedrock)


def test_counting_tokens_on_bedrock(clouds):
    ours, theirs = claude(clouds.gateway(clouds.aws())), anthropic_bedrock(clouds.bedrock)
    for call in (PROMPT, PROMPT | WITH_BETAS):
        counts = [
            client.beta.messages.count_tokens(model=model, messages=MESSAGES, **call).input_tokens
            for client, model in [(theirs, SONNET), (ours, f"aws/{SONNET}")]
        ]
        assert counts[0] == counts[1] > 0
        for request in clouds.bedrock.requests[-2:]:
            inner = request.body["input"]["invokeModel"]
            inner["body"] = json.loads(base64.b64decode(inner["body"]))
        assert_last_two_match(clouds.bedrock)


@pytest.mark.parametrize("region", ["global", "europe-west1"])
def test_claude_on_vertex(clouds, region):
    ours = claude(clouds.gateway(clouds.gcp() if region == "global" else clouds.gcp(region=region)))
    theirs, model = anthropic_vertex(clouds.vertex, region), "claude-sonnet-5"
    for call in CALLS:
        assert ask(theirs, model, **call) == ask(ours, f"gcp/{model}", **call) == ANSWER
        assert_last_two_match(clouds.vertex)
    counted = theirs.messages.count_tokens(model=model, messages=MESSAGES, **PROMPT)
    assert ours.messages.count_tokens(model=f"gcp/{model}", messages=MESSAGES, **PROMPT) == counted
    assert_last_two_match(clouds.vertex)


def test_gemini_on_vertex(clouds):
    ours, theirs = gemini(clouds.gateway(clouds.gcp())), genai_vertex(clouds.vertex)
    config = {"system_instruction": "Be brief.", "max_output_tokens": 100, "temperature": 0.5}
    for stream in (False, True):
        assert ask(theirs, GEMINI, stream, config=config) == ask(ours, f"gcp/{GEMINI}", stream, config=config) == ANSWER
        assert_last_two_match(clouds.vertex)
    counted = theirs.models.count_tokens(model=GEMINI, contents="Hello").total_tokens
    assert ours.models.count_tokens(model=f"gcp/{GEMINI}", contents="Hello").total_tokens == counted
    assert_last_two_match(clouds.vertex)


def test_gemini_contents_without_a_role_work_on_vertex(clouds):
    ours = gemini(clouds.gateway(clouds.gcp()))
    assert ask(ours, f"gcp/{GEMINI}", contents=[{"parts": [{"text": "Hello"}]}]) == ANSWER


def test_azure_openai_with_entra(clouds):
    gateway, token = clouds.gateway(clouds.azure_openai()), clouds.entra.issue(FOUNDRY_SCOPE)
    theirs = openai.AzureOpenAI(azure_endpoint=clouds.azure.url, azure_ad_token=token, api_version="2024-10-21", **ONCE)
    ours = openai.AzureOpenAI(
        azure_endpoint=gateway.url, api_key=gpt(gateway).api_key, api_version="2024-10-21", **ONCE
    )
    for call in ({}, {"stream": True, "stream_options": {"include_usage": True}}):
        assert ask(theirs, DEPLOYMENT, **call) == ask(ours, DEPLOYMENT, **call) == ANSWER
        assert_last_two_match(clouds.azure, "api-key")
    assert ask(gpt(gateway), f"azure/{DEPLOYMENT}") == ANSWER


def test_claude_on_foundry_with_entra(clouds):
    ours, token = claude(clouds.gateway(clouds.foundry())), clouds.entra.issue(FOUNDRY_SCOPE)
    url, model = f"{clouds.azure.url}/anthropic", "claude-sonnet-5"
    theirs = anthropic.AnthropicFoundry(base_url=url, azure_ad_token_provider=lambda: token, **ONCE)
    for call in CALLS:
        assert ask(theirs, model, **call) == ask(ours, f"foundry/{model}", **call) == ANSWER
        assert_last_two_match(clouds.azure, "anthropic-version", "x-api-key")


def test_nova_by_converse(clouds):
    ours, theirs = (
        gpt(clouds.gateway(clouds.aws())),
        boto("bedrock-runtime", clouds.bedrock, clouds.bedrock.iam.issue()),
    )
    spec = {"name": "read_file", "description": "Reads a file."}
    # OpenAI would cache this caller's prompt unasked, and Nova has to be asked.
    cache_point = {"cachePoint": {"type": "default"}}
    converse = {
        "modelId": NOVA,
        "system": [{"text": "Be brief."}, cache_point],
        "messages": [{"role": "user", "content": [{"text": "Hello"}, cache_point]}],
        "inferenceConfig": {"maxTokens": 100, "temperature": 0.5, "stopSequences": ["END"]},
        "toolConfig": {"tools": [{"toolSpec": spec | {"inputSchema": {"json": SCHEMA}}}]},
    }
    chat = {
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}],
        "tools": [{"type": "function", "function": spec | {"parameters": SCHEMA}}],
        "max_tokens": 100,
        "temperature": 0.5,
        "stop": ["END"],
    }
    assert theirs.converse(**converse)["output"]["message"]["content"] == [{"text": ask(ours, f"aws/{NOVA}", **chat)}]
    assert_last_two_match(clouds.bedrock)
    deltas = [
        event["contentBlockDelta"]
        for event in theirs.converse_stream(**converse)["stream"]
        if "contentBlockDelta" in event
    ]
    assert "".join(each["delta"]["text"] for each in deltas) == ask(ours, f"aws/{NOVA}", True, **chat) == ANSWER
    assert_last_two_match(clouds.bedrock)


@pytest.mark.parametrize(
    "model", [f"aws/{NOVA}", f"aws/{SONNET}", f"aws/{HAIKU}", "gcp/claude-sonnet-5", f"gcp/{GEMINI}"]
)
def test_an_openai_client_ends_a_session_with_tools(clouds, model):
    client = gpt(clouds.gateway(clouds.aws(), clouds.gcp()))
    edit = {
        "type": "object",
        "properties": dict.fromkeys(["file_path", "old_string", "new_string"], {"type": "string"}),
    }
    tools = [
        {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
        for name, schema in {"read_file": SCHEMA, "edit_file": edit}.items()
    ]
    messages = [{"role": "user", "content": TASK}]
    for _ in range(clouds.script.turns):
        with client.chat.completions.stream(model=model, messages=messages, tools=tools, temperature=0.2) as stream:
            reply = stream.get_final_completion().choices[0].message
        for call in reply.tool_calls or []:
            function = {"name": call.function.name, "arguments": call.function.arguments}
            messages += [
                {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]},
                {"role": "tool", "tool_call_id": call.id, "content": "content of note-0"},
            ]
    assert reply.content == DONE


@pytest.mark.parametrize(
    ("target", "full_id"), [("aws/us.anthropic.*", HAIKU), ("gcp/*", "claude-haiku-4-5@20251001")], ids=["aws", "gcp"]
)
def test_a_pattern_finds_the_clouds_full_id(clouds, target, full_id):
    client = claude(clouds.gateway(clouds.aws(), clouds.gcp(), f'[routes."claude-*"]\ntargets = ["{target}"]\n'))
    cloud = clouds.bedrock if target.startswith("aws") else clouds.vertex
    for model in ("claude-haiku-4-5", "claude-haiku-4-5-20251001"):
        assert ask(client, model, extra_headers={"anthropic-version": "2023-06-01"}) == ANSWER
        assert full_id in unquote(cloud.requests[-1].path)
        cloud.requests.clear()
        assert ask(client, model, extra_headers={"anthropic-version": "2023-06-01"}) == ANSWER
        assert cloud.statuses == [200], "the id is remembered"
    assert ask(client, "claude-sonnet-5") == ANSWER


def test_anthropics_name_for_a_model_reaches_bedrock(clouds):
    gateway = clouds.gateway(clouds.aws())
    assert ask(gpt(gateway), "claude-sonnet-5") == ask(claude(gateway), "claude-sonnet-5")
    assert [unquote(request.path) for request in clouds.bedrock.requests] == [f"/model/{SONNET}/invoke"] * 2


def test_a_program_written_for_vertex_stays_in_its_cloud_and_region(clouds):
    pattern = '[routes."claude-*"]\ntargets = ["aws/*", "gcp/*"]\n'
    gateway = clouds.gateway(clouds.aws(), clouds.gcp(region="europe-west1"), pattern)
    options = {"base_url": f"{gateway.url}/v1", "project_id": "p", "access_token": "none", "max_retries": 0}
    assert ask(anthropic.AnthropicVertex(region="europe-west1", **options), "claude-sonnet-5")
    with pytest.raises(anthropic.NotFoundError, match="Vertex calls in europe-west4"):
        ask(anthropic.AnthropicVertex(region="europe-west4", **options), "claude-sonnet-5")
    assert (len(clouds.vertex.requests), clouds.bedrock.requests) == (1, [])
