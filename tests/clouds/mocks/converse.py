"""Bedrock's Converse API, as a Nova model answers it."""

import json
import re

import botocore.session
from botocore.validate import ParamValidator
from vendors.cache import count_tokens
from vendors.script import History, Tool
from vendors.vendor import OUTPUT_TOKENS, halves, new_id, require

from clouds.mocks.eventstream import event

API = botocore.session.get_session().get_service_model("bedrock-runtime")
MAX_OUTPUT = 10_000


def answer(script, model, body, operation):
    shape = API.operation_model(operation).input_shape
    require("modelId" not in body, "Malformed input request: extraneous key [modelId] is not permitted")
    report = ParamValidator().validate(body | {"modelId": model}, shape)
    require(not report.has_errors(), report.generate_report())
    check_constraints(body, shape)
    check_conversation(body)
    limit = body.get("inferenceConfig", {}).get("maxTokens", 1)
    require(limit <= MAX_OUTPUT, f"The maximum tokens you requested exceeds the model limit of {MAX_OUTPUT}.")
    reply = script.reply(history_of(body))
    block = {"text": reply.text}
    if reply.tool:
        block = {"toolUse": {"toolUseId": new_id("tooluse_"), "name": reply.tool.name, "input": reply.arguments}}
    tokens = count_tokens([*body.get("system", []), *body["messages"]])
    return {
        "output": {"message": {"role": "assistant", "content": [block]}},
        "stopReason": "tool_use" if reply.tool else "end_turn",
        "usage": {"inputTokens": tokens, "outputTokens": OUTPUT_TOKENS, "totalTokens": tokens + OUTPUT_TOKENS},
        "metrics": {"latencyMs": 20},
    }


def check_constraints(value, shape):
    """botocore leaves maximums, patterns and enumerations to the service."""
    if shape.type_name == "structure" and not shape.is_document_type:
        for name, inner in value.items():
            check_constraints(inner, shape.members[name])
    if shape.type_name == "list":
        for inner in value:
            check_constraints(inner, shape.member)
    rules, failed = shape.metadata, f"Value at '{shape.name}' failed to satisfy constraint"
    if "max" in rules:
        require((value if isinstance(value, int | float) else len(value)) <= rules["max"], failed)
    require("enum" not in rules or value in rules["enum"], failed)
    require("pattern" not in rules or re.fullmatch(rules["pattern"], value), failed)


def blocks_with(kind, *messages):
    return [block[kind] for message in messages for block in message["content"] if kind in block]


def check_conversation(body):
    messages, pending = body.get("messages"), []
    require(messages and messages[0]["role"] == "user", "A conversation must start with a user message.")
    for i, message in enumerate(messages):
        alternates = message["role"] == ("user", "assistant")[i % 2]
        require(alternates, "A conversation must alternate between user and assistant roles.")
        require(message["content"], f"The content field in the Message object at messages.{i} is empty.")
        filled = all(text.strip() for text in blocks_with("text", message))
        require(filled, f"The text field in the ContentBlock object at messages.{i} is blank.")
        results = [result["toolUseId"] for result in blocks_with("toolResult", message)]
        require(sorted(results) == sorted(pending), f"Expected toolResult blocks at messages.{i} for Ids: {pending}")
        pending = [use["toolUseId"] for use in blocks_with("toolUse", message)]
        require(not pending or "toolConfig" in body, "The toolConfig field must be defined when using toolUse blocks.")


def history_of(body):
    messages = body["messages"]
    specs = [tool["toolSpec"] for tool in body.get("toolConfig", {}).get("tools", []) if "toolSpec" in tool]
    return History(
        tools=[Tool(spec["name"], spec["inputSchema"]["json"]) for spec in specs],
        texts=blocks_with("text", *messages),
        calls=[json.dumps(use["input"]) for use in blocks_with("toolUse", *messages)],
        results=[json.dumps(result["content"]) for result in blocks_with("toolResult", *messages)],
    )


def frames_of(reply):
    """Only a tool call has a start event, and usage follows the stop reason."""
    yield event("messageStart", {"role": "assistant"})
    for index, block in enumerate(reply["output"]["message"]["content"]):
        at = {"contentBlockIndex": index}
        if use := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": use["toolUseId"], "name": use["name"]}}
            yield event("contentBlockStart", at | {"start": start})
            deltas = [{"toolUse": {"input": half}} for half in halves(json.dumps(use["input"]))]
        else:
            deltas = [{"text": half} for half in halves(block["text"])]
        yield from (event("contentBlockDelta", at | {"delta": delta}) for delta in deltas)
        yield event("contentBlockStop", at)
    yield event("messageStop", {"stopReason": reply["stopReason"]})
    yield event("metadata", {"usage": reply["usage"], "metrics": reply["metrics"]})
