"""The Bedrock runtime."""

import base64
import json
import re
from urllib.parse import unquote

from aiohttp import web
from vendors.messages import WORDING, events_of
from vendors.shapes import without
from vendors.vendor import Rejection, new_id, require

from clouds.mocks import converse
from clouds.mocks.claude import Claude, extra, without_version
from clouds.mocks.eventstream import chunk
from clouds.mocks.iam import REGION, Iam, denied
from clouds.mocks.service import Service

SONNET, HAIKU = "us.anthropic.claude-sonnet-5", "us.anthropic.claude-haiku-4-5-20251001-v1:0"
NOVA = "us.amazon.nova-pro-v1:0"
PROFILE_ARN = f"arn:aws:bedrock:{REGION}:123456789012:inference-profile/{SONNET}"
# Its name does not say which model it stands for.
APPLICATION_ARN = f"arn:aws:bedrock:{REGION}:123456789012:application-inference-profile/a1b2c3d4e5f6"
CLAUDE_MODELS = {
    "us.anthropic.claude-opus-5-6": "claude-opus-5-6",
    HAIKU: "claude-haiku-4-5-20251001",
    **dict.fromkeys([SONNET, "global.anthropic.claude-sonnet-5", PROFILE_ARN, APPLICATION_ARN], "claude-sonnet-5"),
}
PATH = r"/model/([^/]+)/(invoke|invoke-with-response-stream|count-tokens|converse|converse-stream)"
MESSAGES = {
    "ThrottlingException": "Too many tokens, please wait before trying again.",
    "ModelNotReadyException": "Model is not ready for inference. Wait and try your request again.",
    "ServiceQuotaExceededException": "Your request exceeds the service quota for your account.",
    "ServiceUnavailableException": "Bedrock is unable to process your request.",
    "InternalServerException": "The system encountered an unexpected error during processing. Try your request again.",
    "ModelTimeoutException": "Model has timed out in processing the request. Try your request again.",
    "ModelErrorException": "The system encountered an unexpected error during processing. Try your request again.",
    "AccessDeniedException": "You don't have access to the model with the specified model ID.",
}


def failure(name, message=None):
    """An exception, with the status that botocore's model gives it."""
    return Rejection(message or MESSAGES[name], converse.API.shape_for(name).metadata["error"]["httpStatusCode"], name)


class Bedrock(Service):
    stream_type = "application/vnd.amazon.eventstream"

    def __init__(self, script):
        super().__init__()
        self.script, self.iam, self.claude = script, Iam(), Claude(script)
        self.claude.unknown_fields |= {"model", "stream", "cache_control"}
        self.claude.vendor.overloaded = lambda: failure("ServiceUnavailableException")
        self.claude.vendor.overflow = lambda _: Rejection("Input is too long for requested model.")

    def authenticate(self, request):
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme != "Bearer":
            return self.iam.verify(request, "bedrock")
        if token != self.iam.api_key:
            raise denied("AccessDeniedException", "Authentication failed: Please make sure your API Key is valid.")
        return token

    def error(self, rejection, request):
        kind = f"{rejection.code or 'ValidationException'}:http://internal.amazon.com/coral/com.amazon.bedrock/"
        headers = {"x-amzn-errortype": kind, "x-amzn-requestid": new_id()}
        return web.json_response({"message": rejection.message}, status=rejection.status, headers=headers)

    async def answer(self, request):
        found = re.fullmatch(PATH, request.path)
        require(found and request.method == "POST", "Unknown operation", status=404, code="UnknownOperationException")
        model, action = unquote(found[1]), found[2]
        require(model in CLAUDE_MODELS or model == NOVA, "The provided model identifier is invalid.")
        require(request.headers.get("content-type") == "application/json", "The provided Content Type is invalid.")
        if action == "converse":
            return converse.answer(self.script, model, request.body, "Converse")
        if action == "converse-stream":
            return list(converse.frames_of(converse.answer(self.script, model, request.body, "ConverseStream")))
        require(model != NOVA, "Malformed input request, please reformat your input and try again.")
        if action == "count-tokens":
            return {"inputTokens": self.count(request, CLAUDE_MODELS[model])}
        if action == "invoke":
            accept = request.headers.get("accept", "*/*")
            require(accept in ("application/json", "*/*"), "The provided Accept Type is invalid.")
        message = await self.invoke(request, CLAUDE_MODELS[model])
        return message if action == "invoke" else list(frames_of(message))

    async def invoke(self, request, model):
        return self.claude.create(request, model, *self.unwrap(request.body, model))

    def count(self, request, model):
        for name in request.body.keys() - {"input"}:
            raise extra(name)
        body, betas = self.unwrap(json.loads(base64.b64decode(request.body["input"]["invokeModel"]["body"])), model)
        require("max_tokens" in body, f"max_tokens: {WORDING['missing']}")
        return self.claude.count(request, model, without(body, "max_tokens"), betas)

    def unwrap(self, body, model):
        """Returns the Messages request and its betas, which Bedrock reads only from the body."""
        betas = body.get("anthropic_beta", [])
        require(isinstance(betas, list) and set(betas) <= self.claude.betas, "invalid beta flag")
        return without(without_version(body, model, "bedrock-2023-05-31"), "anthropic_beta"), betas


def frames_of(message):
    usage = message["usage"]
    metrics = {"inputTokenCount": usage["input_tokens"], "outputTokenCount": usage["output_tokens"]}
    for event in events_of(message):
        if event["type"] != "ping":
            yield chunk(
                event | {"amazon-bedrock-invocationMetrics": metrics} if event["type"] == "message_stop" else event
            )
