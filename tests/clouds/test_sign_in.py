"""Each source of credentials, and what happens when credentials expire or their server fails."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote_plus

import anthropic
import pytest
from aiohttp import web
from conftest import run_command
from helpers import until
from vendors.vendor import Rejection

from clouds.callers import ANSWER, ask, claude
from clouds.mocks.bedrock import HAIKU, PROFILE_ARN, SONNET
from clouds.mocks.iam import ROLE, mismatch
from clouds.mocks.tokens import CLOUD_PLATFORM
from clouds.mocks.vertex import ACCOUNT

DOWN = Rejection("Try again later.", 503, "ServiceUnavailable")


def usual_variables(clouds, key):
    clouds.env |= key.env
    return clouds.aws()


def named_variables(clouds, key):
    clouds.env |= {"MY_ID": key.id, "MY_SECRET": key.secret, "MY_TOKEN": key.token} | clouds.bedrock.iam.issue().env
    return clouds.aws(access_key_id_env="MY_ID", secret_access_key_env="MY_SECRET", session_token_env="MY_TOKEN")


def profile_file(clouds, key):
    """A profile that is named goes before the usual variables, as in botocore."""
    lines = "".join(f"{name.lower()} = {value}\n" for name, value in key.env.items())
    clouds.env["AWS_SHARED_CREDENTIALS_FILE"] = clouds.write("credentials", f"[work]\n{lines}")
    clouds.env |= clouds.bedrock.iam.issue().env
    return clouds.aws(aws_profile="work")


def credential_process(clouds, key):
    fields = {"AccessKeyId": key.id, "SecretAccessKey": key.secret, "SessionToken": key.token}
    output = clouds.write("key.json", {"Version": 1, "Expiration": key.expiration} | fields)
    clouds.env["AWS_CONFIG_FILE"] = clouds.write("config", f"[profile work]\ncredential_process = cat {output}\n")
    return clouds.aws(aws_profile="work")


@pytest.mark.parametrize(
    ("source", "lifetime"),
    [
        (usual_variables, None),
        *((each, 3600) for each in (usual_variables, named_variables, profile_file, credential_process)),
    ],
)
def test_botocore_verifies_the_signature(clouds, source, lifetime):
    key = clouds.bedrock.iam.issue(lifetime)
    client = claude(clouds.gateway(source(clouds, key)))
    for model in (SONNET, HAIKU, PROFILE_ARN):
        assert ask(client, f"aws/{model}", extra_headers={"anthropic-version": "2023-06-01"}) == ANSWER
    assert [request.identity for request in clouds.bedrock.requests] == [key.id] * 3


@pytest.mark.parametrize("variable", ["AWS_BEARER_TOKEN_BEDROCK", "MY_KEY"])
def test_a_bedrock_api_key(clouds, variable):
    clouds.env[variable] = clouds.bedrock.iam.api_key
    gateway = clouds.gateway(clouds.aws(api_key_env=variable) if variable == "MY_KEY" else clouds.aws())
    assert ask(claude(gateway), f"aws/{SONNET}") == ANSWER
    assert clouds.bedrock.requests[0].identity == clouds.bedrock.iam.api_key


def test_a_credential_process_runs_again_when_its_key_expires(clouds):
    first, second = clouds.bedrock.iam.issue(3), clouds.bedrock.iam.issue(3600)
    client = claude(clouds.gateway(credential_process(clouds, first)))
    assert ask(client, f"aws/{SONNET}") == ANSWER
    credential_process(clouds, second)
    until(lambda: time.time() > first.expires)
    assert ask(client, f"aws/{SONNET}") == ANSWER
    assert [request.identity for request in clouds.bedrock.requests] == [first.id, second.id]


@pytest.mark.parametrize("source", ["file", "variable", "external account", "service account", "token"])
def test_each_source_of_google_credentials(clouds, source):
    google = clouds.google
    clouds.env |= {"GOOGLE_APPLICATION_CREDENTIALS": str(clouds.folder / "absent.json")}
    clouds.env |= {"MY_JSON": json.dumps(google.authorized_user()), "MY_TOKEN": google.issue(CLOUD_PLATFORM)}
    settings = {
        "file": {"credentials_file": clouds.write("a.json", google.authorized_user())},
        "variable": {"credentials_env": "MY_JSON"},
        "external account": {"credentials_file": clouds.write("b.json", google.external_account(clouds.folder))},
        "service account": {"credentials_file": clouds.write("c.json", clouds.vertex.service_account())},
        "token": {"api_key_env": "MY_TOKEN"},
    }
    assert ask(claude(clouds.gateway(clouds.gcp(**settings[source]))), "gcp/claude-sonnet-5") == ANSWER
    expected = ACCOUNT if source == "service account" else list(google.grants)[-1]
    assert [request.identity for request in clouds.vertex.requests] == [expected]
    assert google.statuses == ([] if source in ("service account", "token") else [200])


def test_a_users_quota_project_is_named(clouds):
    user = clouds.write("a.json", clouds.google.authorized_user() | {"quota_project_id": "billing-1"})
    assert ask(claude(clouds.gateway(clouds.gcp(credentials_file=user))), "gcp/claude-sonnet-5") == ANSWER
    assert clouds.vertex.requests[0].headers["x-goog-user-project"] == "billing-1"


def test_entra_takes_a_federated_token(clouds):
    table = clouds.foundry()
    del clouds.env["AZURE_CLIENT_SECRET"]
    clouds.env["AZURE_FEDERATED_TOKEN_FILE"] = clouds.write("federated", clouds.entra.assertion)
    assert ask(claude(clouds.gateway(table)), "foundry/claude-sonnet-5") == ANSWER
    assert clouds.entra.statuses == [200]


@pytest.mark.parametrize("echo", [str, lambda secret: quote_plus(secret).replace("~", "%7E")], ids=["plain", "encoded"])
def test_a_client_secret_that_entra_quotes_is_hidden(clouds, echo):
    table, secret = clouds.foundry(), clouds.entra.client_secret
    # The message is so long that it is cut, probably in the middle of a secret.
    clouds.entra.outage = Rejection(f"Invalid secret: {echo(secret) * 100}", 401, "invalid_client")
    gateway = clouds.gateway(table)
    with pytest.raises(anthropic.AuthenticationError, match=r"Invalid secret: \[redacted\]") as raised:
        ask(claude(gateway), "foundry/claude-sonnet-5")
    assert secret[2:8] not in raised.value.response.text + gateway.log.read_text()
    until(lambda: "key_rejected" in gateway.log.read_text())


def test_an_error_page_in_front_of_entra_counts_as_an_outage(clouds):
    table, page = clouds.foundry(), "<html><title>Service Unavailable</title></html>"
    clouds.entra.outage = DOWN
    clouds.entra.error = lambda *_: web.Response(status=503, text=page, content_type="text/html")
    gateway = clouds.gateway(table)
    with pytest.raises(anthropic.APIStatusError, match="Tidegate: .*(sign in|credentials)") as raised:
        ask(claude(gateway), "foundry/claude-sonnet-5")
    assert raised.value.status_code >= 500 and "key_rejected" not in gateway.log.read_text()
    clouds.entra.outage = None
    assert ask(claude(gateway), "foundry/claude-sonnet-5") == ANSWER


class SignIn:
    """A provider whose credentials come from `server`, and are checked by `cloud`."""

    def __init__(self, clouds, name):
        self.model = f"{name}/{SONNET if name == 'aws' else 'claude-sonnet-5'}"
        if name == "aws":
            clouds.env |= clouds.bedrock.iam.issue().env
            self.table, self.server, self.cloud = clouds.aws(role_arn=ROLE), clouds.sts, clouds.bedrock
        elif name == "gcp":
            self.table, self.server, self.cloud = clouds.gcp(), clouds.google, clouds.vertex
        else:
            self.table, self.server, self.cloud = clouds.foundry(), clouds.entra, clouds.azure


@pytest.fixture(params=["aws", "gcp", "foundry"])
def sign_in(request, clouds):
    return SignIn(clouds, request.param)


def test_calls_share_one_sign_in_and_one_renewal_when_it_is_refused(clouds, sign_in):
    client, server, cloud = claude(clouds.gateway(sign_in.table)), sign_in.server, sign_in.cloud
    server.delay = 0.1
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, [client] * 4, [sign_in.model] * 4)) == [ANSWER] * 4
        assert server.statuses == [200] and cloud.statuses == [200] * 4
        server.expire()
        assert list(pool.map(ask, [client] * 4, [sign_in.model] * 4)) == [ANSWER] * 4
    assert server.statuses == [200, 200] and len(cloud.requests) <= 12
    assert cloud.requests[0].identity != cloud.requests[-1].identity


def test_a_new_token_that_is_refused_too_is_an_error(clouds, sign_in):
    expired = Rejection("The security token included in the request is expired", 403, "ExpiredTokenException")
    sign_in.cloud.outage = expired if sign_in.model.startswith("aws") else Rejection("Invalid credentials.", 401)
    with pytest.raises((anthropic.AuthenticationError, anthropic.PermissionDeniedError)) as raised:
        ask(claude(clouds.gateway(sign_in.table)), sign_in.model)
    assert raised.value.response.headers["x-tidegate-error"] == "auth"
    assert len(sign_in.cloud.requests) == 2


def test_a_token_server_that_is_down_gives_a_clear_error_or_a_fallback(clouds, sign_in, sim):
    sign_in.server.outage = DOWN
    spare = f'[providers.spare]\nkind = "anthropic"\nbase_url = "{sim.url}"\n'
    route = f'[routes.smart]\ntargets = ["{sign_in.model}", "spare/claude-sonnet-5"]\nfallback_after = "200ms"\n'
    client = claude(clouds.gateway(sign_in.table, spare, route))
    assert ask(client, "smart")
    with pytest.raises(anthropic.APIStatusError, match="Tidegate: .*(sign in|credentials)") as raised:
        ask(client, sign_in.model)
    assert not clouds.leaks(raised.value.response.text) and not sign_in.cloud.requests
    sign_in.server.outage = None
    assert ask(client, sign_in.model) == ANSWER


def test_a_token_server_that_hangs_does_not_hold_up_a_route(clouds, sign_in, sim):
    sign_in.server.delay = 60
    spare = f'[providers.spare]\nkind = "anthropic"\nbase_url = "{sim.url}"\n[timeouts]\nconnect = "500ms"\n'
    route = f'[routes.smart]\ntargets = ["{sign_in.model}", "spare/claude-sonnet-5"]\nfallback_after = "200ms"\n'
    assert ask(claude(clouds.gateway(sign_in.table, spare, route)), "smart", timeout=8)


def test_calls_go_on_with_the_old_token_while_its_renewal_hangs(clouds):
    """The three run together, because Google's library waits 10 s before it renews a token."""
    sign_ins = [SignIn(clouds, name) for name in ("aws", "gcp", "foundry")]
    for each in sign_ins:
        each.server.lifetime = 18
    client = claude(clouds.gateway(*(each.table for each in sign_ins)))
    for each in sign_ins:
        assert ask(client, each.model) == ANSWER
        each.server.delay = 60
    waiting, deadline = list(sign_ins), time.monotonic() + 16
    while waiting:
        assert time.monotonic() < deadline, f"{[each.model for each in waiting]} did not renew in time"
        waiting = [each for each in waiting if len(each.server.requests) == 1]
        for each in sign_ins:
            assert ask(client, each.model, system=str(time.time()), timeout=2) == ANSWER
        time.sleep(0.5)
    assert all(len({request.identity for request in each.cloud.requests}) == 1 for each in sign_ins)


def test_a_session_token_that_aws_quotes_is_hidden(clouds):
    key = clouds.bedrock.iam.issue(3600)
    clouds.bedrock.outage = mismatch(f"POST\n/model/x/invoke\n\nx-amz-security-token:{key.token}\n")
    with pytest.raises(anthropic.APIStatusError, match="signature we calculated") as raised:
        ask(claude(clouds.gateway(usual_variables(clouds, key))), f"aws/{SONNET}")
    assert not clouds.leaks(raised.value.response.text)


def test_a_broken_credential_process_does_not_show_its_key(clouds):
    key = clouds.bedrock.iam.issue(3600)
    program = clouds.write("process.py", f'print(\'{{"SecretAccessKey": "{key.secret}",\')')
    clouds.env["AWS_CONFIG_FILE"] = clouds.write(
        "config", f"[default]\ncredential_process = {sys.executable} {program}"
    )
    with pytest.raises(anthropic.APIStatusError, match="Tidegate: ") as raised:
        ask(claude(clouds.gateway(clouds.aws(aws_profile="default"))), f"aws/{SONNET}")
    assert not clouds.leaks(raised.value.response.text)


def test_check_and_status_show_no_credential(clouds):
    clouds.env["MY_JSON"] = json.dumps(clouds.google.authorized_user())
    tables = named_variables(clouds, clouds.bedrock.iam.issue(3600)) + clouds.gcp(credentials_env="MY_JSON")
    tables += clouds.foundry()
    shown = run_command("check", "--config", clouds.write("check.toml", tables), env=clouds.env)
    assert "bedrock" in shown and "vertex" in shown
    assert not any(service.requests for service in clouds.services), "check makes no network call"
    gateway = clouds.gateway(tables)
    for model in (f"aws/{SONNET}", "gcp/claude-sonnet-5", "foundry/claude-sonnet-5"):
        assert ask(claude(gateway), model) == ANSWER
    shown += run_command("status", "--json", "--url", gateway.url)
    gateway.kill()
    stored = [path.read_text("latin-1") for path in (clouds.folder / "home").rglob("*") if path.is_file()]
    assert stored and not clouds.leaks(shown + "".join(stored))
