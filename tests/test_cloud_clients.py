"""Programs written for Bedrock or Vertex, with only their endpoint pointed at the gateway."""

import http.client
import json
import os
import time
from urllib.parse import urlsplit

import anthropic
import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError, EventStreamError
from conftest import QUICK_RETRIES, create_key
from google import genai
from google.oauth2.credentials import Credentials
from helpers import MESSAGES, respond

CLAUDE = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 4, "messages": MESSAGES}
TURNS = [{"role": "user", "content": [{"text": "When is high water?"}]}]
ARN = "arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.anthropic.claude-sonnet-5"
SECRET, TOKEN = "callers-secret-key", "callers-session-token"


@pytest.fixture(autouse=True)
def no_aws_account(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))


def boto(gateway, key_id="AKIACALLER", attempts=1, **config):
    keys = {"aws_access_key_id": key_id, "aws_secret_access_key": SECRET, "aws_session_token": TOKEN}
    config = Config(retries={"total_max_attempts": attempts}, **config)
    return boto3.client("bedrock-runtime", "eu-west-1", endpoint_url=gateway.url, config=config, **keys)


def anthropic_bedrock(gateway):
    keys = {"aws_access_key": "AKIACALLER", "aws_secret_key": SECRET}
    return anthropic.AnthropicBedrock(base_url=gateway.url, aws_region="eu-west-1", max_retries=0, **keys)


def anthropic_vertex(gateway, version="/v1"):
    place = {"base_url": gateway.url + version, "project_id": "tides", "region": "europe-west1"}
    return anthropic.AnthropicVertex(access_token="ya29.caller", max_retries=0, **place)


def genai_vertex(gateway):
    place = {"project": "tides", "location": "europe-west1", "http_options": {"base_url": gateway.url}}
    return genai.Client(vertexai=True, credentials=Credentials("ya29.caller"), **place)


def route(url, kind="anthropic", name="smart"):
    provider = f"[providers.{name}]\nkind = '{kind}'\nbase_url = '{url}'\napi_key_env = 'OWN_KEY'\n"
    return f"{provider}[routes.{name}]\ntargets = ['{name}/sim']\n"


@pytest.fixture
def serve(start):
    return lambda config, *flags: start("serve", *flags, config=config + QUICK_RETRIES, env={"OWN_KEY": "own-key-1"})


def invoke(client, model="smart", body=CLAUDE, **more):
    return json.load(client.invoke_model(modelId=model, body=json.dumps(body), **more)["body"])


def invoke_stream(client):
    events = client.invoke_model_with_response_stream(modelId="smart", body=json.dumps(CLAUDE))["body"]
    return [json.loads(event["chunk"]["bytes"]) for event in events]


def converse_stream(client, **more):
    return list(client.converse_stream(modelId="smart", messages=TURNS, **more)["stream"])


@pytest.mark.parametrize("kind", ["anthropic", "openai", "gemini"])
def test_every_client_reaches_a_route_to_any_vendor(start, serve, kind):
    # Every answer is as long as its cap allows.
    gateway = serve(route(start("sim", "--latency", "0.01", "--reply-tokens", "20").url, kind))
    client = boto(gateway)
    text = invoke(client)["content"][0]["text"]
    assert text.startswith("ok.")
    assert "".join(event.get("delta", {}).get("text", "") for event in invoke_stream(client)) == text
    reply = client.converse(modelId="smart", messages=TURNS, inferenceConfig={"maxTokens": 4})
    assert (reply["output"]["message"]["content"], reply["usage"]["outputTokens"]) == ([{"text": text}], 4)
    tool = {"toolSpec": {"name": "look_up", "inputSchema": {"json": {"type": "object"}}}}
    *events, stop, metadata = converse_stream(client, toolConfig={"tools": [tool]})
    deltas = [event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event]
    assert json.loads("".join(delta["toolUse"]["input"] for delta in deltas)) == {"query": "tide"}
    assert stop == {"messageStop": {"stopReason": "tool_use"}} and metadata["metadata"]["usage"]["inputTokens"] > 0
    assert client.count_tokens(modelId="smart", input={"invokeModel": {"body": json.dumps(CLAUDE)}})["inputTokens"] > 0

    for client in anthropic_bedrock(gateway), anthropic_vertex(gateway), anthropic_vertex(gateway, version=""):
        call = {"model": "smart", "messages": MESSAGES}
        assert client.messages.create(**call, max_tokens=4).content[0].text == text
        with client.messages.stream(**call, max_tokens=4) as stream:
            assert stream.get_final_text() == text
        assert client.messages.count_tokens(**call).input_tokens > 0

    client, call = genai_vertex(gateway), {"model": "smart", "contents": "When is high water?"}
    assert client.models.count_tokens(**call).total_tokens > 0
    call["config"] = {"max_output_tokens": 4}
    assert client.models.generate_content(**call).text == text
    assert "".join(reply.text or "" for reply in client.models.generate_content_stream(**call)) == text


@pytest.fixture
def cloud(serve_http):
    """A server that records each request in `seen`, and gives `answer`."""

    class Cloud:
        answer = ({"content": [{"type": "text", "text": "Noon"}], "embedding": [1.0], "inputTokens": 3},)

    def handle(request):
        body = request.rfile.read(int(request.headers["content-length"]))
        del request.headers["content-length"]
        Cloud.seen.append((request.path, request.headers, json.loads(body)))
        respond(request, *Cloud.answer)

    Cloud.seen, Cloud.url = [], f"http://127.0.0.1:{serve_http(handle)}"
    return Cloud


def test_bedrock_gets_the_callers_request_with_the_gateways_signature(start, cloud):
    config = f"[providers.aws]\nkind = 'bedrock'\nregion = 'eu-west-1'\nbase_url = '{cloud.url}'\n"
    gateway = start("serve", config=config, env={"AWS_ACCESS_KEY_ID": "AKIAGATEWAY", "AWS_SECRET_ACCESS_KEY": "own"})
    client, body = boto(gateway), CLAUDE | {"anthropic_beta": ["context-1m-2025-08-07"], "novel": 1}
    embed, converse = {"inputText": "tide"}, {"converse": {"messages": TURNS}}
    assert invoke(client, ARN, body, guardrailIdentifier="g1", guardrailVersion="1")["content"][0]["text"] == "Noon"
    assert invoke(client, "amazon.titan-embed-text-v2:0", embed)["embedding"] == [1.0]
    assert client.count_tokens(modelId="amazon.nova-pro", input=converse)["inputTokens"] == 3
    assert [(path.replace("%3A", ":"), body) for path, _, body in cloud.seen] == [
        (f"/model/{ARN.replace('/', '%2F')}/invoke", body),
        ("/model/amazon.titan-embed-text-v2:0/invoke", embed),
        ("/model/amazon.nova-pro/count-tokens", {"input": converse}),
    ]
    assert cloud.seen[0][1]["x-amzn-bedrock-guardrailidentifier"] == "g1"
    for _, headers, _ in cloud.seen:
        assert "Credential=AKIAGATEWAY/" in headers["authorization"] and TOKEN not in str(headers)

    cloud.answer = {"message": "No such profile."}, 404, {"x-amzn-errortype": "ResourceNotFoundException"}
    with pytest.raises(client.exceptions.ResourceNotFoundException, match=r": No such profile\.$"):
        invoke(client, ARN)


def test_vertex_gets_the_callers_request_with_the_gateways_key(serve, cloud):
    place = f"project = 'tides'\nregion = 'europe-west1'\nbase_url = '{cloud.url}'\n"
    gateway = serve(f"[providers.gcp]\nkind = 'vertex'\napi_key_env = 'OWN_KEY'\n{place}")
    anthropic_vertex(gateway).messages.create(model="claude-haiku-4-5@20251001", max_tokens=5, messages=MESSAGES)
    cloud.answer = ({"predictions": [{"embeddings": {"values": [1.0]}}]},)
    client = genai_vertex(gateway)
    assert client.models.embed_content(model="text-embedding-005", contents="tide").embeddings[0].values == [1.0]
    assert [path.partition("/projects/tides/locations/europe-west1/publishers/")[2] for path, _, _ in cloud.seen] == [
        "anthropic/models/claude-haiku-4-5@20251001:rawPredict",
        "google/models/text-embedding-005:predict",
    ]
    assert all("own-key-1" in str(headers) and "ya29" not in str(headers) for _, headers, _ in cloud.seen)


def test_errors_are_bedrocks_exceptions_and_a_spent_budget_is_not_retried(serve, cloud):
    client = boto(serve(route(cloud.url)))
    for status, message, name in [
        (400, "prompt is too long: 250000 tokens > 200000 maximum", "ValidationException"),
        (404, "model: sim", "ResourceNotFoundException"),
        (529, "Overloaded", "ServiceUnavailableException"),
    ]:
        cloud.answer = {"type": "error", "error": {"type": "error", "message": message}}, status
        with pytest.raises(getattr(client.exceptions, name), match=message):
            client.converse(modelId="smart", messages=TURNS)

    client = boto(serve(route(cloud.url) + "[[budgets]]\nscope = 'fleet'\nperiod = 'day'\ntokens = 1\n"), attempts=3)
    with pytest.raises(client.exceptions.ServiceQuotaExceededException, match="budget") as raised:
        invoke(client)
    assert raised.value.response["ResponseMetadata"]["RetryAttempts"] == 0


def test_keep_alives_hold_a_stream_open_and_its_error_is_raised(serve, serve_http):
    def handle(request):
        def send(kind, **fields):
            request.wfile.write(f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n".encode())

        request.rfile.read(int(request.headers["content-length"]))
        request.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        send("message_start", message={"id": "m", "role": "assistant", "content": [], "usage": {"input_tokens": 1}})
        send("content_block_start", index=0, content_block={"type": "text", "text": ""})
        send("content_block_delta", index=0, delta={"type": "text_delta", "text": "No"})
        for _ in range(pings):
            time.sleep(0.1)
            send("ping")
        send("error", error={"type": "overloaded_error", "message": "Overloaded"})

    gateway = serve(route(f"http://127.0.0.1:{serve_http(handle)}"))
    pings, client = 25, boto(gateway, read_timeout=2)
    with pytest.raises(EventStreamError, match=r"serviceUnavailableException.*Overloaded"):
        converse_stream(client)
    pings = 1
    with pytest.raises(EventStreamError, match=r"serviceUnavailableException.*Overloaded"):
        invoke_stream(client)
    with pytest.raises(anthropic.APIStatusError, match="Overloaded"):
        list(anthropic_bedrock(gateway).messages.create(model="smart", max_tokens=5, messages=MESSAGES, stream=True))


def test_a_tidegate_key_is_a_bearer_token_or_an_access_key_id(serve, sim, tmp_path):
    key = create_key(tmp_path / "keys.toml", "agent")
    gateway = serve(f"[server]\nkeys = '{tmp_path / 'keys.toml'}'\n" + route(sim.url))
    with pytest.raises(ClientError, match=r"AccessDeniedException.*needs one of its own keys"):
        invoke(boto(gateway))
    assert invoke(boto(gateway, key_id=key))["content"]
    client = anthropic.AnthropicBedrock(base_url=gateway.url, aws_region="eu-west-1", api_key=key)
    assert client.messages.create(model="smart", max_tokens=4, messages=MESSAGES).content


def test_bad_paths_and_bodies_reach_no_provider(serve, cloud):
    gateway = serve(route(cloud.url))
    for path, body, status in [
        ("/model/%2E%2E/invoke", "{}", 404),
        ("/guardrail/../model/m/invoke", "{}", 404),
        ("/v1/projects/p/locations/l/publishers/../../x:predict", "{}", 404),
        ("/model/smart/converse", "{", 400),
        ("/model/smart/invoke", json.dumps(CLAUDE | {"anthropic_beta": ["a\nb"]}), 400),
    ]:
        connection = http.client.HTTPConnection(urlsplit(gateway.url).netloc, timeout=30)
        connection.request("POST", path, body)
        assert connection.getresponse().status == status, path
        connection.close()
    assert not cloud.seen
