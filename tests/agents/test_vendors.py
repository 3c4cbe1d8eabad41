"""The mock vendors accept a session's second turn, and reject it after any one of these changes."""

import asyncio
import copy
import json

import aiohttp
import pytest
from cell import VENDORS
from vendors.script import TASK, Script
from vendors.vendor import listening

SCHEMA = {"type": "object", "properties": {name: {"type": "string"} for name in ("file_path", "old_string")}}
FUNCTION = {"name": "read_file", "description": "Reads a file. " * 1500}
USER = {"role": "user", "content": TASK}
RESULT = "content of note-0"
MARK = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
REMOVED = object()


def messages_turn(body, reply):
    result = {"type": "tool_result", "tool_use_id": reply["content"][1]["id"], "content": RESULT}
    body["messages"] += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]


def responses_turn(body, reply):
    result = {"type": "function_call_output", "call_id": reply["output"][1]["call_id"], "output": RESULT}
    body["input"] += [*reply["output"], result]


def gemini_turn(body, reply):
    result = {"functionResponse": {"name": "read_file", "response": {"output": RESULT}}}
    body["contents"] += [reply["candidates"][0]["content"], {"role": "user", "parts": [result]}]


def chat_turn(body, reply):
    message = reply["choices"][0]["message"]
    body["messages"] += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": RESULT}]


def chat(vendor, model):
    tools = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]
    return vendor, "/v1/chat/completions", {"model": model, "messages": [USER], "tools": tools}, chat_turn


# The vendor, the path, the first request, and how a reply extends it.
APIS = {
    "messages": (
        "anthropic",
        "/v1/messages",
        {
            "model": "claude-opus-5-6",
            "max_tokens": 99,
            "messages": [USER],
            "tools": [FUNCTION | {"input_schema": SCHEMA}],
        },
        messages_turn,
    ),
    "responses": (
        "openai",
        "/v1/responses",
        {
            "model": "gpt-6.2-sol",
            "store": False,
            "input": [USER],
            "tools": [FUNCTION | {"type": "function", "parameters": SCHEMA}],
        },
        responses_turn,
    ),
    "gemini": (
        "gemini",
        "/v1beta/models/gemini-3.1-pro-preview:generateContent",
        {
            "contents": [{"role": "user", "parts": [{"text": TASK}]}],
            "tools": [{"functionDeclarations": [FUNCTION | {"parameters": SCHEMA}]}],
        },
        gemini_turn,
    ),
    "chat": chat("openai", "gpt-5.2"),
    "deepseek": chat("deepseek", "deepseek-v4-pro"),
    "mistral": chat("mistral", "mistral-large-latest"),
}
REJECTED = [
    ("messages", "store", False, "store: Extra inputs"),
    ("messages", "messages.2.content.0.extra", 1, "messages.2.content.0.extra: Extra inputs"),
    ("messages", "tools.0.extra", 1, "tools.0.extra: Extra inputs"),
    ("messages", "tools.0.name", "files.read", "should match pattern"),
    ("messages", "tools.0.input_schema.properties.file_path.type", "STRING", "schema is invalid"),
    ("messages", "messages.1.content.0.signature", "b3RoZXI=", "Invalid `signature`"),
    ("messages", "messages.1.content.0.thinking", "Other words.", "Invalid `signature`"),
    ("messages", "messages.2.content", "Go on.", "without `tool_result`"),
    ("messages", "messages.2.content.0.content", "Something else.", "not in its tool result"),
    ("messages", "system", [{"type": "text", "text": ""}], "non-whitespace"),
    ("messages", "system", [MARK] * 5, "maximum of 4"),
    ("messages", "tool_choice", {"type": "any"}, "not supported"),
    ("messages", "thinking", {"type": "enabled", "budget_tokens": 1024}, "not supported"),
    ("messages", "temperature", 0.2, "deprecated"),
    ("responses", "input.2.extra", 1, "Unknown parameter: 'input[2].extra'"),
    ("responses", "input.2.id", "toolu_1", "begins with 'fc'"),
    ("responses", "input.2.call_id", "c" * 65, "too long"),
    ("responses", "input.1.encrypted_content", "b3RoZXI=", "could not be verified"),
    ("responses", "input.1.encrypted_content", REMOVED, "not found"),
    ("responses", "input.1", {"type": "item_reference", "id": "rs_1"}, "not found"),
    ("responses", "input.3", REMOVED, "No tool output"),
    ("responses", "previous_response_id", "resp_1", "not found"),
    ("responses", "tools.0.strict", True, "additionalProperties"),
    ("responses", "temperature", 0.2, "Unsupported parameter"),
    ("responses", "reasoning", {"effort": "none"}, "Unsupported value"),
    ("gemini", "contents.1.parts.0.extra", 1, 'Unknown name "extra"'),
    ("gemini", "tools.0.functionDeclarations.0.parameters.$schema", "x", 'Unknown name "$schema"'),
    ("gemini", "contents.1.parts.0.thoughtSignature", REMOVED, "missing a thought_signature"),
    ("gemini", "contents.1.parts.0.thoughtSignature", "b3RoZXI=", "Corrupted"),
    ("gemini", "contents.2.parts.0", {"text": "Go on."}, "number of function response parts"),
    ("gemini", "contents.0.parts.0.text", "", "one initialized field"),
    ("gemini", "generationConfig", {"thinkingConfig": {"thinkingLevel": "MINIMAL"}}, "not supported"),
    ("chat", "model", "gpt-6.2-sol", "use /v1/responses"),
    ("chat", "max_tokens", 99, "Unsupported parameter"),
    ("chat", "messages.1.reasoning_content", "Thinking.", "Unknown parameter"),
    ("chat", "messages.1.tool_calls.0.id", "c" * 210, "too long"),
    ("chat", "messages.2", REMOVED, "followed by tool messages"),
    ("deepseek", "messages.1.reasoning_content", REMOVED, "must be passed back"),
    ("deepseek", "messages.0.role", "developer", "unknown variant"),
    ("deepseek", "tool_choice", "required", "does not support"),
    ("mistral", "store", False, "Extra inputs"),
    ("mistral", "messages.1.tool_calls.0.id", "call_123456", "length of 9"),
]


def change(body, path, value):
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
    for step in steps:
        body = body[step]
    if value is REMOVED:
        del body[last]
    else:
        body[last] = value


@pytest.fixture
def two_turns(tmp_path):
    """Returns the mock's record of the second turn. `settings` go in both requests, and `edit` changes the second."""

    async def two_turns(api, edit=lambda body, mock: None, **settings):
        vendor, path, first, extend = APIS[api]
        body, mock = copy.deepcopy(first) | settings, VENDORS[vendor][0](Script(tmp_path, reads=2))
        headers = {"authorization": f"Bearer {mock.key}", "x-goog-api-key": mock.key, "anthropic-version": "2023-06-01"}
        async with listening(mock.routes()) as url, aiohttp.ClientSession(url, headers=headers) as http:
            reply = await (await http.post(path, json=body)).json()
            assert mock.calls[0].status == 200, reply
            extend(body, reply)
            edit(body, mock)
            reply = await http.post(path, json=body)
            assert reply.status == mock.calls[1].status
            assert reply.ok or json.dumps(mock.calls[1].error) in await reply.text()
        return mock.calls

    return lambda *arguments, **settings: asyncio.run(two_turns(*arguments, **settings))


@pytest.mark.parametrize("api", APIS)
def test_a_faithful_second_turn_is_accepted(two_turns, api):
    first, second = two_turns(api)
    assert (second.status, second.turn) == (200, 1), second.error
    assert second.returned == (set() if api in ("chat", "mistral") else {first.issued})
    assert second.cache_reads == (0 if api == "messages" else first.input_tokens)


@pytest.mark.parametrize(("api", "path", "value", "words"), REJECTED, ids=[f"{row[0]}-{row[1]}" for row in REJECTED])
def test_a_changed_second_turn_is_rejected(two_turns, api, path, value, words):
    _, second = two_turns(api, lambda body, _: change(body, path, value))
    assert 400 <= second.status < 500 and words in second.error, second.error


def test_gemini_accepts_its_placeholder_but_does_not_count_it_as_reasoning(two_turns):
    path, placeholder = "contents.1.parts.0.thoughtSignature", "skip_thought_signature_validator"
    _, second = two_turns("gemini", lambda body, _: change(body, path, placeholder))
    assert (second.status, second.returned) == (200, set())


def test_anthropic_caches_up_to_a_mark(two_turns):
    first, second = two_turns("messages", system=[MARK])
    assert 0 < first.cache_writes == second.cache_reads < first.input_tokens


@pytest.mark.parametrize(
    ("api", "words"),
    [("messages", "prompt is too long"), ("responses", "maximum context length"), ("gemini", "exceeds the maximum")],
)
def test_a_context_window_overflows(two_turns, api, words):
    _, second = two_turns(api, lambda _, mock: setattr(mock, "window", mock.calls[0].input_tokens))
    assert second.status == 400 and words in second.error


@pytest.mark.parametrize(("api", "status"), [("messages", 529), ("responses", 503), ("gemini", 503)])
def test_an_outage_hits_its_turn(two_turns, api, status):
    _, second = two_turns(api, lambda _, mock: setattr(mock, "down", lambda turn: turn == 1))
    assert second.status == status
