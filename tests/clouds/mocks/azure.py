"""An Azure resource that takes only Entra tokens, with an OpenAI deployment and with Claude through Foundry."""

import re

from aiohttp import web
from vendors.messages import events_of
from vendors.openai_api import OpenAI
from vendors.vendor import Call, require, server_sent

from clouds.mocks.claude import Claude, header_betas
from clouds.mocks.service import Service

FOUNDRY_SCOPE, CLASSIC_SCOPE = "https://ai.azure.com/.default", "https://cognitiveservices.azure.com/.default"
DEPLOYMENT = "gpt-5.2"


class Azure(Service):
    def __init__(self, script, entra):
        super().__init__()
        self.entra, self.openai, self.claude = entra, OpenAI(script), Claude(script)

    def authenticate(self, request):
        keyed = "api-key" in request.headers or "x-api-key" in request.headers
        require(not keyed, "Key based authentication is disabled for this resource.", status=403)
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        scopes = {FOUNDRY_SCOPE} if request.path.startswith("/anthropic/") else {FOUNDRY_SCOPE, CLASSIC_SCOPE}
        message = "Unauthorized. Access token is missing, invalid, audience is incorrect, or have expired."
        require(self.entra.accepts(token, scopes), message, status=401)
        return token

    def error(self, rejection, request):
        if rejection.status == 401:
            return web.json_response({"statusCode": 401, "message": rejection.message}, status=401)
        vendor = self.claude.vendor if request.path.startswith("/anthropic/") else self.openai
        return web.json_response(vendor.error(rejection), status=rejection.status)

    async def answer(self, request):
        body = request.body
        if request.path == "/anthropic/v1/messages":
            require("anthropic-version" in request.headers, "anthropic-version: header is required")
            reply = self.claude.create(request, body["model"], body, header_betas(request))
            return [server_sent(event) for event in events_of(reply)] if body.get("stream") else reply
        found = re.fullmatch(r"/openai/(?:v1|deployments/([^/]+))/chat/completions", request.path)
        require(found and (not found[1] or "api-version=" in request.query), "Resource not found", status=404)
        request.call = Call(request.path, body | {"model": found[1] or body["model"]})
        reply = self.openai.complete(request.call, request)
        return [server_sent(event) for event in reply] if isinstance(reply, list) else reply
