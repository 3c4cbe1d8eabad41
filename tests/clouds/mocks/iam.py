"""AWS credentials: botocore checks each signature, and STS hands out temporary keys."""

import re
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import parse_qsl

from aiohttp import web
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from vendors.vendor import Rejection, require

from clouds.mocks.service import Service

REGION = "us-east-1"
ROLE = "arn:aws:iam::123456789012:role/agents"
AUTHORIZATION = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), ?SignedHeaders=(\S+), ?Signature=([0-9a-f]{64})"


@dataclass
class Key:
    id: str
    secret: str
    token: str | None
    expires: float

    @property
    def expiration(self):
        return datetime.fromtimestamp(self.expires, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    @property
    def env(self):
        token = {"AWS_SESSION_TOKEN": self.token} if self.token else {}
        return {"AWS_ACCESS_KEY_ID": self.id, "AWS_SECRET_ACCESS_KEY": self.secret} | token


def denied(code, message):
    return Rejection(message, 403, code)


class Iam:
    def __init__(self):
        self.keys = {}
        self.api_key = f"ABSK{secrets.token_hex(20)}"

    def issue(self, lifetime=None):
        """A key with a `lifetime` is temporary, and has a session token."""
        token = f"IQoJ/{secrets.token_hex(40)}+a==" if lifetime else None
        name = ("ASIA" if lifetime else "AKIA") + secrets.token_hex(8).upper()
        self.keys[name] = Key(name, secrets.token_hex(20), token, time.time() + (lifetime or 1e9))
        return self.keys[name]

    @property
    def secrets(self):
        return [self.api_key, *(each for key in self.keys.values() for each in (key.secret, key.token) if each)]

    def verify(self, request, service):
        """Returns the id of the key that signed `request`."""
        headers = request.headers
        if not (parts := re.fullmatch(AUTHORIZATION, headers.get("authorization", ""))):
            raise denied("IncompleteSignatureException", "Authorization header requires 'Credential' parameter.")
        name, scope, signed, signature = parts.groups()
        key, signed = self.keys.get(name), signed.split(";")
        if not key or key.token != headers.get("x-amz-security-token"):
            raise denied("UnrecognizedClientException", "The security token included in the request is invalid.")
        if key.expires < time.time():
            raise denied("ExpiredTokenException", "The security token included in the request is expired")
        if not {"host", "x-amz-date"} <= set(signed) or not all(each in headers for each in signed):
            raise denied("InvalidSignatureException", f"The signed headers are incomplete: {signed}")
        if abs(datetime.strptime(headers["x-amz-date"], "%Y%m%dT%H%M%S%z").timestamp() - time.time()) > 300:
            raise denied("InvalidSignatureException", "Signature expired")
        values = {each: ",".join(headers.getall(each)) for each in signed}
        url = f"http://{headers['host']}{request.path}?{request.query}"
        copy = AWSRequest(request.method, url, values, request.data)
        copy.context["timestamp"] = headers["x-amz-date"]
        signer = SigV4Auth(Credentials(key.id, key.secret, key.token), service, REGION)
        # botocore would trust a stated hash of the body.
        canonical = signer.canonical_request(copy).rpartition("\n")[0] + "\n" + signer.payload(copy)
        expected = signer.signature(signer.string_to_sign(copy, canonical), copy)
        if (scope, signature) != (signer.credential_scope(copy), expected):
            raise mismatch(canonical)
        return key.id


def mismatch(canonical):
    """AWS quotes the canonical request, with the session token in it."""
    return denied(
        "InvalidSignatureException",
        "The request signature we calculated does not match the signature you provided. Check your AWS Secret Access "
        f"Key and signing method.\n\nThe Canonical String for this request should have been\n'{canonical}'\n",
    )


class Sts(Service):
    def __init__(self, iam):
        super().__init__()
        self.iam, self.lifetime, self.issued = iam, 3600, []

    def expire(self):
        for key in self.issued:
            key.expires = 0

    def authenticate(self, request):
        return self.iam.verify(request, "sts")

    async def answer(self, request):
        form = dict(parse_qsl(request.data.decode()))
        require(form["Action"] == "AssumeRole", "Could not find operation", code="InvalidAction")
        require(re.fullmatch(r"[\w+=,.@-]{2,64}", form["RoleSessionName"]), "Bad session name", code="ValidationError")
        if form["RoleArn"] != ROLE:
            raise denied("AccessDenied", f"User is not authorized to perform: sts:AssumeRole on {form['RoleArn']}")
        self.issued.append(key := self.iam.issue(self.lifetime))
        return xml(
            "AssumeRoleResponse",
            f"<AssumeRoleResult><Credentials><AccessKeyId>{key.id}</AccessKeyId>"
            f"<SecretAccessKey>{key.secret}</SecretAccessKey><SessionToken>{key.token}</SessionToken>"
            f"<Expiration>{key.expiration}</Expiration></Credentials><AssumedRoleUser><Arn>{ROLE}</Arn>"
            "<AssumedRoleId>AROA1:session</AssumedRoleId></AssumedRoleUser></AssumeRoleResult>",
        )

    def error(self, rejection, request):
        content = f"<Error><Code>{rejection.code}</Code><Message>{rejection.message}</Message></Error>"
        return xml("ErrorResponse", content, rejection.status)


def xml(root, content, status=200):
    text = f'<{root} xmlns="https://sts.amazonaws.com/doc/2011-06-15/">{content}</{root}>'
    return web.Response(text=text, status=status, content_type="text/xml")
