"""Anthropic's Messages API. Model facts are from the model catalog of @ai-sdk/anthropic."""

import itertools
import json
import re

from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_params

from vendors.cache import count_tokens
from vendors.script import History, Tool
from vendors.shapes import is_json_schema, mismatches, objects, without
from vendors.vendor import OUTPUT_TOKENS, Rejection, Vendor, halves, new_id, require

CURRENT, OLDER = {"claude-opus-5-6", "claude-sonnet-5-6"}, {"claude-haiku-4-5"}
SAMPLING = ("temperature", "top_p", "top_k")
WORDING = {"unknown": "Extra inputs are not permitted", "missing": "Field required", "invalid": "Input is not valid"}
ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 529: "overloaded_error"}


class Anthropic(Vendor):
    def routes(self):
        return [self.post("/v1/messages", self.create), self.post("/v1/messages/count_tokens", self.count)]

    def key_of(self, request):
        return request.headers.get("x-api-key") or super().key_of(request)

    def error(self, rejection):
        kind = ERROR_TYPES.get(rejection.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": rejection.message}, "request_id": new_id("req_")}

    def overloaded(self):
        return Rejection("Overloaded", 529)

    def overflow(self, tokens):
        return Rejection(f"prompt is too long: {tokens} tokens > {self.window} maximum")

    def count(self, call, request):
        require("max_tokens" not in call.body, f"max_tokens: {WORDING['unknown']}")
        check_shape(call.body | {"max_tokens": 1}, request)
        return {"input_tokens": count_tokens(prompt_of(call.body))}

    def create(self, call, request):
        body = call.body
        check_shape(body, request)
        history = history_of(body)
        self.begin(call, history)
        check_settings(body)
        check_tools(body)
        check_messages(body)
        for i, message in enumerate(body["messages"]):
            for j, block in enumerate(blocks_of(message.get("content"))):
                if block["type"] in ("thinking", "redacted_thinking"):
                    valid = self.verify(call, block.get("signature"), block.get("thinking"))
                    require(valid, f"messages.{i}.content.{j}: Invalid `signature` in `{block['type']}` block")
        blocks = prompt_of(body)
        marks = [i for i, block in enumerate(blocks) if any(each.get("cache_control") for each in objects(block))]
        if body.get("cache_control"):
            marks = sorted({*marks, len(blocks) - 1})
        require(len(marks) <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {len(marks)}.")
        unmarked = [without(block, "cache_control") for block in blocks]
        self.read_prompt(call, body["model"], unmarked, 512 if body["model"] in CURRENT else 4096, marks)
        message = self.message(call, self.script.reply(history))
        return list(events_of(message)) if body.get("stream") else message

    def message(self, call, reply):
        model, thinking = call.body["model"], call.body.get("thinking") or {}
        content = [{"type": "text", "text": reply.text}]
        if reply.tool:
            content = [{"type": "tool_use", "id": new_id("toolu_"), "name": reply.tool.name, "input": reply.arguments}]
        if model in CURRENT or thinking.get("type") == "enabled":
            display = thinking.get("display", "omitted" if model in CURRENT else "summarized")
            text = "" if display == "omitted" else "I will take the next step."
            content.insert(0, {"type": "thinking", "thinking": text, "signature": self.sign(call, text)})
        prewarm = call.body["max_tokens"] == 0
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [] if prewarm else content,
            "stop_reason": "max_tokens" if prewarm else "tool_use" if reply.tool else "end_turn",
            "stop_sequence": None,
            "usage": {
                "input_tokens": call.input_tokens - call.cache_reads - call.cache_writes,
                "cache_read_input_tokens": call.cache_reads,
                "cache_creation_input_tokens": call.cache_writes,
                "output_tokens": 0 if prewarm else OUTPUT_TOKENS,
            },
        }


def blocks_of(content):
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else content or []


def prompt_of(body):
    """The blocks in the order of the cache. A change of these settings invalidates the cached messages."""
    settings = {name: body.get(name) for name in ("thinking", "tool_choice", "output_config")}
    messages = [block | {"role": m["role"]} for m in body["messages"] for block in blocks_of(m.get("content"))]
    return [*body.get("tools", []), *blocks_of(body.get("system")), settings, *messages]


def history_of(body):
    blocks = [block for message in body["messages"] for block in blocks_of(message.get("content"))]
    return History(
        tools=[Tool(t["name"], t["input_schema"]) for t in body.get("tools", []) if is_loaded(t)],
        texts=[block["text"] for block in blocks if block["type"] == "text"],
        calls=[json.dumps(block["input"]) for block in blocks if block["type"] == "tool_use"],
        results=[json.dumps(block.get("content")) for block in blocks if block["type"] == "tool_result"],
        schema=((body.get("output_config") or {}).get("format") or {}).get("schema"),
    )


def is_loaded(tool):
    return "input_schema" in tool and not tool.get("defer_loading")


def check_shape(body, request):
    require("anthropic-version" in request.headers, "anthropic-version: header is required")
    params = beta_params if "anthropic-beta" in request.headers else message_create_params
    # The SDK has no sampling settings, which older models still take, and it allows any key in a tool's schema.
    tools = [
        tool | {"input_schema": {"type": "object"}} if "input_schema" in tool else tool
        for tool in body.get("tools", [])
    ]
    for kind, path in mismatches(without(body, "stream", *SAMPLING) | {"tools": tools}, params.MessageCreateParamsBase):
        raise Rejection(f"{'.'.join(map(str, path))}: {WORDING[kind]}")
    require(body["model"] in CURRENT | OLDER, f"model: {body['model']}", status=404)


def check_settings(body):
    current, thinking = body["model"] in CURRENT, body.get("thinking") or {}
    cap, mode, output = 128_000 if current else 64_000, thinking.get("type"), body.get("output_config") or {}
    require(body["max_tokens"] <= cap, f"max_tokens: {body['max_tokens']} > {cap}, which is the maximum allowed")
    modes = (None, "adaptive") if current else (None, "enabled", "disabled")
    require(mode in modes, f'"thinking.type.{mode}" is not supported for this model.')
    require(current or not output.get("effort"), "This model does not support the effort parameter.")
    if mode == "enabled":
        require(1024 <= thinking["budget_tokens"] < body["max_tokens"], "`budget_tokens` must be 1024 to `max_tokens`")
    if current or mode == "enabled":
        forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
        require(not forced, 'tool_choice: type "tool" and "any" are not supported for this model.')
        # Anthropic's migration guide: the default values are still accepted.
        require(body.get("temperature", 1) == 1, "`temperature` is deprecated for this model.")
        require(body.get("top_p", 1) >= (0.99 if current else 0.95), "`top_p` is deprecated for this model.")
        require("top_k" not in body, "`top_k` is deprecated for this model.")
    require(
        current or not {"temperature", "top_p"} <= body.keys(), "`temperature` and `top_p` cannot both be specified"
    )
    if schema := (output.get("format") or {}).get("schema"):
        check_strict_schema(schema, "output_config.format.schema")


def check_strict_schema(schema, where):
    require(is_json_schema(schema), f"{where}: JSON schema is invalid.")
    # Anthropic's guide to structured outputs.
    closed = all(each.get("additionalProperties") is False for each in objects(schema) if each.get("type") == "object")
    require(closed, f"{where}: For 'object' type, 'additionalProperties' must be explicitly set to false")


def check_tools(body):
    tools = [tool for tool in body.get("tools", []) if "input_schema" in tool]
    require(len({tool["name"] for tool in tools}) == len(tools), "tools: Tool names must be unique.")
    for i, tool in enumerate(tools):
        schema, where = tool["input_schema"], f"tools.{i}.custom"
        require(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool["name"]), f"{where}.name: String should match pattern")
        require(schema.get("type") == "object", f"{where}.input_schema.type: Input should be 'object'")
        require(is_json_schema(schema), f"{where}.input_schema: JSON schema is invalid.")
        combined = schema.keys() & {"oneOf", "allOf", "anyOf"}
        require(not combined, f"{where}.input_schema: does not support oneOf, allOf, or anyOf at the top level")
        deferred_mark = tool.get("defer_loading") and tool.get("cache_control")
        require(not deferred_mark, f"{where}: cannot have both defer_loading and cache_control set")
        if tool.get("strict"):
            check_strict_schema(schema, where)


def check_messages(body):
    messages = body["messages"]
    require(messages, "messages: at least one message is required")
    for block in (block for block in prompt_of(body) if block.get("type") == "text"):
        require(block["text"].strip(), "messages: text content blocks must contain non-whitespace text")
    for i, message in enumerate(messages):
        require(message.get("content") or message.get("output_config"), f"messages.{i}: must have non-empty content")
    # Consecutive messages of one role are one turn.
    turns = [
        (role, [block for message in group for block in blocks_of(message.get("content"))])
        for role, group in itertools.groupby(messages, lambda message: message["role"])
    ]
    roles = [role for role, _ in turns]
    for i in (i for i, role in enumerate(roles) if role == "system"):
        require(body["model"] in CURRENT, 'messages: Unexpected role "system".')
        # Anthropic's guide to system messages in mid-conversation.
        placed = i > 0 and roles[i - 1] == "user" and roles[i + 1 : i + 2] != ["user"]
        require(placed or not turns[i][1], "messages: role 'system' must follow a user turn and precede no other")
    require(
        body["model"] in OLDER or roles[-1] != "assistant", "This model does not support assistant message prefill."
    )
    pending, seen = [], []
    for _, blocks in [*turns, ("user", [])]:
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(set(results) <= set(pending), f"unexpected `tool_use_id` found in `tool_result` blocks: {results}")
        leading = [block.get("tool_use_id", "") for block in blocks[: len(results)]]
        paired = sorted(leading) == sorted(pending)
        require(paired, f"`tool_use` ids were found without `tool_result` blocks immediately after: {pending}")
        pending = [block["id"] for block in blocks if block["type"] == "tool_use"]
        seen += pending
    require(len(set(seen)) == len(seen), "messages: `tool_use` ids must be unique")
    require(all(re.fullmatch(r"[a-zA-Z0-9_-]+", id) for id in seen), "tool_use.id: String should match pattern")


def events_of(message):
    usage = message["usage"]
    start = message | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": start}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        if block["type"] == "thinking":
            empty = {"thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": half} for half in halves(block["thinking"])]
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        elif block["type"] == "tool_use":
            empty = {"input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": p} for p in ["", *halves(json.dumps(block["input"]))]
            ]
        else:
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": half} for half in halves(block["text"])]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    end = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": end, "usage": usage}
    yield {"type": "message_stop"}
