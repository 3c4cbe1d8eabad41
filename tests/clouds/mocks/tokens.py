"""The OAuth token servers of Google and Microsoft Entra."""

import secrets
import ssl
import time
from dataclasses import dataclass
from urllib.parse import parse_qsl

import trustme
from aiohttp import web
from vendors.vendor import require

from clouds.mocks.service import Service

CLOUD_PLATFORM = "https://www.googleapis.com/auth/cloud-platform"
TENANT, CLIENT = "11111111-2222-3333-4444-555555555555", "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee"


@dataclass
class Grant:
    scope: str
    expires: float


class TokenServer(Service):
    """A subclass has `scope_of(request, form)`, which checks the client."""

    def __init__(self):
        super().__init__()
        self.lifetime, self.grants = 3600, {}
        self.client_secret, self.assertion = f"s~{secrets.token_hex(16)}", f"eyJ{secrets.token_hex(30)}"

    @property
    def secrets(self):
        return [self.client_secret, self.assertion, *self.grants]

    def issue(self, scope):
        token = f"token.{secrets.token_hex(24)}"
        self.grants[token] = Grant(scope, time.time() + self.lifetime)
        return token

    def expire(self):
        """Ends every token early, as a revocation or a wrong clock does."""
        for grant in self.grants.values():
            grant.expires = 0

    def accepts(self, token, scopes):
        grant = self.grants.get(token)
        return grant and grant.expires > time.time() and set(grant.scope.split()) & scopes

    async def answer(self, request):
        is_json = request.headers["content-type"] == "application/json"
        scope = self.scope_of(request, request.body if is_json else dict(parse_qsl(request.data.decode())))
        return {"access_token": self.issue(scope), "token_type": "Bearer", "expires_in": self.lifetime}

    def error(self, rejection, request):
        body = {"error": rejection.code or "temporarily_unavailable", "error_description": rejection.message}
        return web.json_response(body, status=rejection.status)


class GoogleTokens(TokenServer):
    def authorized_user(self):
        return {
            "type": "authorized_user",
            "client_id": CLIENT,
            "client_secret": self.client_secret,
            "refresh_token": self.assertion,
            "token_uri": f"{self.url}/token",
        }

    def external_account(self, folder):
        (folder / "subject-token").write_text(self.assertion)
        return {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/pool/providers/ci",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{self.url}/v1/token",
            "credential_source": {"file": str(folder / "subject-token")},
        }

    async def answer(self, request):
        return await super().answer(request) | {"issued_token_type": "urn:ietf:params:oauth:token-type:access_token"}

    def scope_of(self, request, form):
        if request.path == "/token":
            wanted = {"grant_type": "refresh_token", "client_secret": self.client_secret}
            valid = (wanted | {"refresh_token": self.assertion}).items() <= form.items()
            require(valid, "Token has been expired or revoked.", code="invalid_grant")
            return form.get("scope") or CLOUD_PLATFORM
        wanted = {"grant_type": "urn:ietf:params:oauth:grant-type:token-exchange", "subject_token": self.assertion}
        require(wanted.items() <= form.items(), "The subject token is invalid.", code="invalid_grant")
        require(form.get("scope"), "Scope(s) must be provided.", code="invalid_request")
        return form["scope"]


class Entra(TokenServer):
    def __init__(self, folder):
        super().__init__()
        authority, self.roots = trustme.CA(), str(folder / "entra-ca.pem")
        authority.cert_pem.write_to_path(self.roots)
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(self.tls)

    @property
    def env(self):
        """All that a client needs but its secret or assertion."""
        names = {"AZURE_TENANT_ID": TENANT, "AZURE_CLIENT_ID": CLIENT}
        return names | {"AZURE_AUTHORITY_HOST": self.url, "SSL_CERT_FILE": self.roots}

    async def answer(self, request):
        tenant = f"{self.url}/{TENANT}"
        if request.path == f"/{TENANT}/v2.0/.well-known/openid-configuration":
            return {
                "issuer": f"{tenant}/v2.0",
                "authorization_endpoint": f"{tenant}/oauth2/v2.0/authorize",
                "token_endpoint": f"{tenant}/oauth2/v2.0/token",
            }
        require(
            request.path == f"/{TENANT}/oauth2/v2.0/token", "AADSTS90002: Tenant not found.", code="invalid_request"
        )
        return await super().answer(request) | {"ext_expires_in": self.lifetime}

    def scope_of(self, request, form):
        known = {"grant_type": "client_credentials", "client_id": CLIENT}.items() <= form.items()
        require(known, "AADSTS700016: Application was not found in the directory.", code="unauthorized_client")
        proven = form.get("client_secret") == self.client_secret or form.get("client_assertion") == self.assertion
        require(proven, "AADSTS7000215: Invalid client secret provided.", status=401, code="invalid_client")
        require(form["scope"].endswith("/.default"), "AADSTS1002012: The scope is not valid.", code="invalid_scope")
        return form["scope"]
