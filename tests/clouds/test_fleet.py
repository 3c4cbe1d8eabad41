"""A short fleet against Bedrock's quota. bench/bedrock.py times a long one."""

import asyncio

import anthropic
import pytest

from clouds.callers import CALLER_KEY
from clouds.fleet import Fleet
from clouds.mocks.bedrock import SONNET
from clouds.mocks.iam import REGION
from clouds.mocks.quota import Bucket

# The fleet's first reservations alone are over the quota, and its calls use about a minute's worth.
FLEET, TPM = Fleet(agents=20, calls=3, max_tokens=4000, seconds_per_token=0.001, shared_words=4800), 140_000


@pytest.fixture
def bedrock(clouds):
    clouds.bedrock = clouds.serve(FLEET.bedrock(Bucket(TPM), clouds.folder))
    return clouds.bedrock


def test_the_plain_sdk_is_throttled(bedrock):
    options = {"base_url": bedrock.url, "aws_region": REGION, "api_key": bedrock.iam.api_key, "max_retries": 0}
    outcome = asyncio.run(FLEET.run(anthropic.AsyncAnthropicBedrock(**options), SONNET, bedrock))
    assert outcome.refusals == FLEET.agents - outcome.finished > 0


@pytest.mark.parametrize(
    ("limit", "most_refusals"),
    [(f"[[providers.aws.limits]]\ntpm = {TPM}\n", 8), ("", FLEET.agents * FLEET.calls)],
    ids=["configured", "learned"],
)
def test_a_fleet_finishes(clouds, bedrock, limit, most_refusals):
    gateway = clouds.gateway(clouds.aws(), limit, retries="")
    client = anthropic.AsyncAnthropic(base_url=gateway.url, api_key=CALLER_KEY, max_retries=0, timeout=30)
    outcome = asyncio.run(FLEET.run(client, f"aws/{SONNET}", bedrock))
    assert outcome.finished == FLEET.agents and outcome.refusals <= most_refusals, outcome
