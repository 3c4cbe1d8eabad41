"""OpenAI: Chat Completions, and Responses over HTTP and WebSocket."""

import json

from aiohttp import web
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from vendors import responses
from vendors.chat import ChatVendor
from vendors.openai_rules import check_length, check_schema, check_settings, check_shape, unsupported
from vendors.shapes import without
from vendors.vendor import Rejection, require


class OpenAI(ChatVendor):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.responses = responses.Responses(self)

    def routes(self):
        return [*super().routes(), self.post("/v1/responses", self.respond), web.get("/v1/responses", self.socket)]

    def respond(self, call, request):
        response = self.responses.create(call, without(call.body, "stream"))
        return responses.events_of(response) if call.body.get("stream") else response

    async def socket(self, request):
        try:
            with self.recording(request, {}):
                socket = web.WebSocketResponse()
        except Rejection as rejection:
            return web.json_response(self.error(rejection), status=rejection.status)
        await socket.prepare(request)
        held = {}  # responses that only this connection can continue
        async for message in socket:
            body = json.loads(message.data)
            lane = {"stream_id": body["stream_id"]} if "stream_id" in body else {}
            try:
                with self.recording(request, body) as call:
                    require(body.get("type") == "response.create", "Expected a 'response.create' message.")
                    fields = without(body, "type", "stream", "stream_id", "generate")
                    events = responses.events_of(self.responses.create(call, fields, held, body.get("generate", True)))
            except Rejection as rejection:
                events = [{"type": "error", "status": rejection.status, **self.error(rejection)}]
            for event in events:
                await socket.send_json(event | lane)
        return socket

    def streams_usage(self, body):
        return (body.get("stream_options") or {}).get("include_usage")

    def check_chat(self, call):
        body = call.body
        check_shape(without(body, "stream"), CompletionCreateParamsBase)
        effort = check_settings(body, body.get("reasoning_effort"))
        for name in body.keys() & {"max_tokens", "stop"}:
            raise unsupported(name)
        require(
            not body.get("tools") or effort == "none" or body["model"] == "gpt-5.2",
            f"Function tools with reasoning_effort are not supported for {body['model']} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
            param="reasoning_effort",
        )
        for name, needed in {
            "tool_choice": "tools",
            "parallel_tool_calls": "tools",
            "stream_options": "stream",
        }.items():
            require(name not in body or body.get(needed), f"'{name}' is only allowed with '{needed}'.", param=name)
        for function in (tool["function"] for tool in body.get("tools", []) if "function" in tool):
            check_schema(function["name"], function.get("parameters", {}), function.get("strict"))
        if output := body.get("response_format", {}).get("json_schema"):
            check_schema(output["name"], output.get("schema", {}), output.get("strict"))
        for i, message in enumerate(body["messages"]):
            for j, each in enumerate(message.get("tool_calls") or []):
                # Older models allow 40 characters.
                check_length(each["id"], f"messages[{i}].tool_calls[{j}].id")
