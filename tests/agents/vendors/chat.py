"""The Chat Completions API, as far as its vendors agree."""

import json
import re
import time

from vendors.script import History, Tool
from vendors.vendor import OUTPUT_TOKENS, Rejection, Vendor, halves, new_id, require


class ChatVendor(Vendor):
    """A subclass adds `check_chat`, and may override what its replies hold."""

    cache_minimum = 1024

    def routes(self):
        return [self.post("/v1/chat/completions", self.complete)]

    def error(self, rejection):
        kind = "server_error" if rejection.status >= 500 else "invalid_request_error"
        return {"error": {"message": rejection.message, "type": kind, "param": rejection.param, "code": rejection.code}}

    def overloaded(self):
        return Rejection("The server is overloaded. Please try again later.", 503, "server_is_overloaded")

    def overflow(self, tokens):
        message = f"This model's maximum context length is {self.window} tokens. You requested {tokens} tokens."
        return Rejection(message, code="context_length_exceeded")

    def call_id(self):
        return new_id("call_")

    def reasoning(self, call):
        return {}

    def chat_usage(self, call):
        return {
            "prompt_tokens": call.input_tokens,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": call.input_tokens + OUTPUT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": call.cache_reads},
        }

    def streams_usage(self, body):
        return True

    def complete(self, call, request):
        body = call.body
        history = history_of(body)
        self.begin(call, history)
        self.check_chat(call)
        check_pairs(body["messages"])
        for tool in history.tools:
            require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool.name), f"Invalid function name: '{tool.name}'.")
        self.read_prompt(call, body["model"], [*body.get("tools", []), *body["messages"]], self.cache_minimum)
        reply = self.script.reply(history)
        message = {"role": "assistant", **self.reasoning(call), "content": reply.text or None}
        if reply.tool:
            function = {"name": reply.tool.name, "arguments": json.dumps(reply.arguments)}
            message["tool_calls"] = [{"id": self.call_id(), "type": "function", "function": function}]
        head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": body["model"]}
        end, usage = {"index": 0, "finish_reason": "tool_calls" if reply.tool else "stop"}, self.chat_usage(call)
        if not body.get("stream"):
            return head | {"object": "chat.completion", "choices": [end | {"message": message}], "usage": usage}
        head["object"] = "chat.completion.chunk"
        chunks = [head | {"choices": [{"index": 0, "delta": d, "finish_reason": None}]} for d in deltas_of(message)]
        chunks.append(head | {"choices": [end | {"delta": {}}]})
        if self.streams_usage(body):
            chunks.append(head | {"choices": [], "usage": usage})
        return [*chunks, "[DONE]"]


def history_of(body):
    messages = body["messages"]
    functions = [tool["function"] for tool in body.get("tools", []) if "function" in tool]
    return History(
        tools=[Tool(function["name"], function.get("parameters", {})) for function in functions],
        texts=[json.dumps(message.get("content")) for message in messages],
        calls=[json.dumps(call) for message in messages for call in message.get("tool_calls") or []],
        results=[json.dumps(message.get("content")) for message in messages if message["role"] == "tool"],
        schema=body.get("response_format", {}).get("json_schema", {}).get("schema"),
    )


def check_pairs(messages):
    pending = set()
    for message in [*messages, {"role": "user"}]:
        if message["role"] == "tool":
            answers = message.get("tool_call_id") in pending
            require(answers, "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'.")
            pending.remove(message["tool_call_id"])
            continue
        require(not pending, f"An assistant message with 'tool_calls' must be followed by tool messages: {pending}")
        require(message.get("tool_calls") != [], "Invalid 'tool_calls': empty array.")
        pending = {call["id"] for call in message.get("tool_calls") or []}
        empty = message["role"] == "assistant" and not pending and message.get("content") is None
        require(not empty, "Invalid assistant message: content or tool_calls must be set")


def deltas_of(message):
    yield {"role": "assistant", "content": ""}
    for name in ("reasoning_content", "content"):
        yield from ({name: half} for half in halves(message.get(name) or ""))
    for call in message.get("tool_calls", []):
        yield {"tool_calls": [call | {"index": 0, "function": call["function"] | {"arguments": ""}}]}
        for half in halves(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": 0, "function": {"arguments": half}}]}
