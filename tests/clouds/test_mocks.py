"""The clouds' own SDKs work against the mocks, and the mocks reject what the clouds do. No gateway runs here."""

import dataclasses

import anthropic
import pytest
from azure.identity import ClientSecretCredential
from botocore.eventstream import ChecksumMismatch
from botocore.exceptions import ClientError
from google.auth import identity_pool
from google.oauth2 import credentials, service_account

from clouds.callers import ANSWER, ONCE, QUESTION, anthropic_bedrock, anthropic_vertex, ask, boto
from clouds.mocks.azure import CLASSIC_SCOPE, FOUNDRY_SCOPE
from clouds.mocks.bedrock import NOVA, SONNET, failure
from clouds.mocks.eventstream import exception
from clouds.mocks.iam import ROLE
from clouds.mocks.tokens import CLIENT, CLOUD_PLATFORM, TENANT

HELLO = {"role": "user", "content": [{"text": "Hello"}]}


def test_bedrock_checks_the_secret_the_token_and_the_expiry(clouds):
    bedrock, key = clouds.bedrock, clouds.bedrock.iam.issue(3600)
    assert ask(anthropic_bedrock(bedrock, key), SONNET) == ANSWER
    for change, message in [({"secret": "wrong"}, "does not match"), ({"token": "wrong"}, "is invalid")]:
        with pytest.raises(anthropic.PermissionDeniedError, match=message):
            ask(anthropic_bedrock(bedrock, dataclasses.replace(key, **change)), SONNET)
    key.expires = 0
    with pytest.raises(anthropic.PermissionDeniedError, match="is expired"):
        ask(anthropic_bedrock(bedrock, key), SONNET)


def test_boto3_assumes_a_role_and_reads_errors_and_frames(clouds):
    bedrock = clouds.bedrock
    granted = boto("sts", clouds.sts, bedrock.iam.issue()).assume_role(RoleArn=ROLE, RoleSessionName="test")
    client = boto("bedrock-runtime", bedrock, bedrock.iam.keys[granted["Credentials"]["AccessKeyId"]])
    call = {"modelId": NOVA, "messages": [HELLO]}
    bedrock.fail(
        failure("ThrottlingException"),
        lambda frames: [frames[0], exception("throttlingException", "Slow down.")],
        lambda frames: [frames[0][:-1] + bytes([frames[0][-1] ^ 1])],
    )
    with pytest.raises(client.exceptions.ThrottlingException):
        client.converse(**call)
    with pytest.raises(ClientError, match="throttlingException.*Slow down"):
        list(client.converse_stream(**call)["stream"])
    with pytest.raises(ChecksumMismatch):
        list(client.converse_stream(**call)["stream"])
    with pytest.raises(client.exceptions.ValidationException, match="must alternate"):
        client.converse(modelId=NOVA, messages=[HELLO, HELLO])
    with pytest.raises(client.exceptions.ValidationException, match="failed to satisfy"):
        client.converse(**call, inferenceConfig={"temperature": 1.5})


def test_the_clouds_reject_unknown_betas_fields_and_signatures(clouds):
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "forged"}]}
    for client, model, unknown_beta in [
        (anthropic_bedrock(clouds.bedrock), SONNET, '"invalid beta flag"'),
        (anthropic_vertex(clouds.vertex), "claude-sonnet-5", "value.s. `next-2027-01-01` for"),
    ]:
        for fields, message in [
            ({"betas": ["effort-2025-11-24", "next-2027-01-01"]}, unknown_beta),
            ({"service_tier": "auto"}, "service_tier: Extra inputs are not permitted"),
            ({"extra_body": {"context_management": {}}}, "context_management: Extra inputs are not permitted"),
            ({"messages": [*QUESTION["messages"], thought, *QUESTION["messages"]]}, "Invalid `signature`"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=message):
                ask(client, model, **fields)


def test_google_auth_signs_in_with_each_kind_of_file(clouds):
    vertex, scopes = clouds.vertex, [CLOUD_PLATFORM]
    user = clouds.google.authorized_user()
    del user["type"]
    account = service_account.Credentials.from_service_account_info(vertex.service_account(), scopes=scopes)
    external = identity_pool.Credentials.from_info(clouds.google.external_account(clouds.folder))
    for each in (
        credentials.Credentials(None, **user),
        account.with_always_use_jwt_access(True),
        external.with_scopes(scopes),
    ):
        assert ask(anthropic_vertex(vertex, credentials=each), "claude-sonnet-5") == ANSWER
    with pytest.raises(anthropic.AuthenticationError):
        ask(anthropic_vertex(vertex, credentials=credentials.Credentials("forged")), "claude-sonnet-5")


def test_azure_identity_signs_in_and_foundry_checks_the_scope(clouds):
    entra = clouds.entra
    options = {"authority": entra.url, "disable_instance_discovery": True, "connection_verify": entra.roots}
    identity = ClientSecretCredential(TENANT, CLIENT, entra.client_secret, **options)

    def foundry(scope):
        url, token = f"{clouds.azure.url}/anthropic", identity.get_token(scope).token
        return anthropic.AnthropicFoundry(base_url=url, azure_ad_token_provider=lambda: token, **ONCE)

    assert ask(foundry(FOUNDRY_SCOPE), "claude-sonnet-5") == ANSWER
    with pytest.raises(anthropic.AuthenticationError):
        ask(foundry(CLASSIC_SCOPE), "claude-sonnet-5")
