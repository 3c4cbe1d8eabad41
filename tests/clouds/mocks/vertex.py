"""Vertex AI, with Claude and Gemini."""

import functools
import re
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from vendors import gemini
from vendors.cache import count_tokens
from vendors.messages import events_of
from vendors.shapes import without
from vendors.vendor import Call, Rejection, require, server_sent

from clouds.mocks.claude import Claude, extra, header_betas, without_version
from clouds.mocks.service import Service
from clouds.mocks.tokens import CLOUD_PLATFORM

PROJECT, GEMINI = "harbour-1", "gemini-3.1-pro-preview"
ACCOUNT = f"agents@{PROJECT}.iam.gserviceaccount.com"
CLAUDE_MODELS = {
    "claude-opus-5-6": "claude-opus-5-6",
    "claude-sonnet-5": "claude-sonnet-5",
    "claude-haiku-4-5@20251001": "claude-haiku-4-5-20251001",
}
PATH = r"/(?:v1|v1beta1)/projects/([^/]+)/locations/[a-z0-9-]+/publishers/(anthropic|google)/models/([^/:]+):(\w+)"
STATUSES = gemini.STATUSES | {403: "PERMISSION_DENIED", 429: "RESOURCE_EXHAUSTED"}
FROM_CLAUDE = "from_claude"
BUSY = Rejection("Resource exhausted. Please try again later.", 429)
UNAVAILABLE = Rejection("The service is currently unavailable.", 503)


@functools.cache
def private_key():
    return rsa.generate_private_key(65537, 2048)


class Vertex(Service):
    def __init__(self, script, tokens):
        super().__init__()
        self.tokens, self.claude, self.gemini = tokens, Claude(script), gemini.Gemini(script)
        self.claude.betas.add("web-search-2025-03-05")

    def service_account(self):
        return {
            "type": "service_account",
            "project_id": PROJECT,
            "client_email": ACCOUNT,
            "private_key_id": "key-1",
            "private_key": private_key().private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
            "token_uri": f"{self.tokens.url}/token",
        }

    def authenticate(self, request):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self.tokens.accepts(token, {CLOUD_PLATFORM}):
            return token
        require(is_self_signed(token), "Request had invalid authentication credentials.", status=401)
        return ACCOUNT

    def error(self, rejection, request):
        """Claude's own errors pass through. Google's come in a list if the answer would have been a stream."""
        if rejection.code == FROM_CLAUDE:
            return web.json_response(self.claude.vendor.error(rejection), status=rejection.status)
        body = {"error": {"code": rejection.status, "message": rejection.message, "status": STATUSES[rejection.status]}}
        return web.json_response(
            [body] if request.path.endswith(":streamRawPredict") else body, status=rejection.status
        )

    async def answer(self, request):
        found = re.fullmatch(PATH, request.path)
        require(found and request.method == "POST", f"The requested URL {request.path} was not found.", status=404)
        project, publisher, model, method = map(unquote, found.groups())
        require(project == PROJECT, f"Permission denied on resource project {project}.", status=403)
        query = dict(parse_qsl(request.query))
        for name in query.keys() - {"alt"}:
            raise Rejection(f'Invalid JSON payload received. Unknown name "{name}": Cannot bind query parameter.')
        counting = model == "count-tokens"
        model = request.body.get("model") if counting else model
        require(
            model in (CLAUDE_MODELS if publisher == "anthropic" else gemini.LEVELS),
            f"Publisher Model `projects/{project}/locations/global/publishers/{publisher}/models/{model}` was not "
            "found or your project does not have access to it.",
            status=404,
        )
        if publisher == "google":
            return self.ask_gemini(request, model, method, query)
        require(method in ("rawPredict", "streamRawPredict"), f"{method} is not supported for this model.")
        try:
            return self.ask_claude(request, CLAUDE_MODELS[model], counting)
        except Rejection as rejection:
            raise Rejection(rejection.message, rejection.status, FROM_CLAUDE) from None

    def ask_claude(self, request, model, counting):
        body, betas = without_version(request.body, model, "vertex-2023-10-16"), header_betas(request)
        unknown = ", ".join(f"`{beta}`" for beta in betas if beta not in self.claude.betas)
        require(
            not unknown,
            f"Unexpected value(s) {unknown} for the `anthropic-beta` header. Please consult our documentation at "
            "docs.anthropic.com or try again without the header.",
        )
        if counting:
            return {"input_tokens": self.claude.count(request, model, without(body, "model"), betas)}
        if "model" in body:
            raise extra("model")
        message = self.claude.create(request, model, body, betas)
        streams = body.get("stream") and request.path.endswith(":streamRawPredict")
        return [server_sent(event) for event in events_of(message)] if streams else message

    def ask_gemini(self, request, model, method, query):
        body = request.body
        if method == "countTokens":
            for name in body.keys() - {"model", "contents", "systemInstruction", "tools", "generationConfig"}:
                raise Rejection(f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
            return {"totalTokens": count_tokens(gemini.prompt_of(body))}
        require(method in ("generateContent", "streamGenerateContent"), f"{method} is not supported for this model.")
        # The Gemini API lets the role be left out.
        require(all("role" in content for content in body["contents"]), "Please use a valid role: user, model.")
        request.call = Call(request.path, body)
        route = SimpleNamespace(match_info={"model": model, "method": method}, query=query)
        reply = self.gemini.generate(request.call, route)
        for each in reply if isinstance(reply, list) else [reply]:
            each["usageMetadata"]["trafficType"] = "ON_DEMAND"
        return [server_sent(each) for each in reply] if isinstance(reply, list) else reply


def is_self_signed(token):
    try:
        key, required = jwt.Key.load(private_key().public_key(), "RS256"), {"require": ["exp", "iat"]}
        claims = jwt.decode(token, key, ["RS256"], required, issuer=ACCOUNT, subject=ACCOUNT)
    except jwt.InvalidTokenError:
        return False
    return jwt.get_unverified_header(token).get("kid") == "key-1" and CLOUD_PLATFORM in claims.get("scope", "").split()
