import contextlib
import json
from functools import cached_property

import pytest
from conftest import QUICK_RETRIES
from vendors.script import Script

from clouds.callers import CALLER_KEY
from clouds.mocks.azure import Azure
from clouds.mocks.bedrock import Bedrock
from clouds.mocks.iam import REGION, Sts
from clouds.mocks.tokens import Entra, GoogleTokens
from clouds.mocks.vertex import PROJECT, Vertex


def provider(name, **settings):
    return f"[providers.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


class Clouds:
    """Starts each mock on first use. `aws`, `gcp`, `azure_openai` and `foundry` each return a provider's table.

    The variables that those providers need gather in `env`.
    """

    def __init__(self, folder, start, stack):
        self.folder, self.start, self.stack = folder, start, stack
        self.script, self.env, self.services, self.gateways = Script(folder), {}, [], []

    def serve(self, service):
        self.services.append(service)
        return self.stack.enter_context(service)

    @cached_property
    def bedrock(self):
        return self.serve(Bedrock(self.script))

    @cached_property
    def sts(self):
        sts = self.serve(Sts(self.bedrock.iam))
        self.env["AWS_ENDPOINT_URL_STS"] = sts.url
        return sts

    @cached_property
    def google(self):
        return self.serve(GoogleTokens())

    @cached_property
    def vertex(self):
        return self.serve(Vertex(self.script, self.google))

    @cached_property
    def entra(self):
        entra = self.serve(Entra(self.folder))
        self.env |= entra.env | {"AZURE_CLIENT_SECRET": entra.client_secret}
        return entra

    @cached_property
    def azure(self):
        return self.serve(Azure(self.script, self.entra))

    def write(self, name, content):
        (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return str(self.folder / name)

    def aws(self, **settings):
        """Unless there are `settings`, the provider signs with a key in the usual variables."""
        if not settings:
            self.env = self.bedrock.iam.issue().env | self.env
        return provider("aws", kind="bedrock", region=REGION, base_url=self.bedrock.url, **settings)

    def gcp(self, **settings):
        """Unless `settings` say otherwise, the provider signs in as a user."""
        self.env.setdefault("GOOGLE_APPLICATION_CREDENTIALS", self.write("user.json", self.google.authorized_user()))
        return provider("gcp", kind="vertex", project=PROJECT, base_url=self.vertex.url, **settings)

    def azure_openai(self):
        return provider("azure", kind="azure", base_url=self.azure.url, auth="entra")

    def foundry(self):
        return provider("foundry", kind="anthropic", base_url=f"{self.azure.url}/anthropic", auth="entra")

    def gateway(self, *tables, retries=QUICK_RETRIES):
        self.gateways.append(self.start("serve", "--log-calls", config="".join(tables) + retries, env=self.env))
        return self.gateways[-1]

    def leaks(self, text):
        """The credentials in `text`."""
        holders = [getattr(service, "iam", service) for service in self.services]
        return [secret for holder in holders for secret in getattr(holder, "secrets", []) if secret in text]


@pytest.fixture
def clouds(tmp_path, start, monkeypatch, closed_address):
    """After every test, no log may hold a credential, and no cloud may have seen the caller's key."""
    # Google's libraries make side calls to fixed addresses, which must not leave the machine.
    monkeypatch.setenv("HTTPS_PROXY", f"http://{closed_address}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with contextlib.ExitStack() as stack:
        yield (clouds := Clouds(tmp_path, start, stack))
        for gateway in clouds.gateways:
            gateway.kill()
            assert not clouds.leaks(gateway.log.read_text())
        for request in (request for service in clouds.services for request in service.requests):
            assert CALLER_KEY not in f"{request.query} {list(request.headers.values())} {request.data}"
