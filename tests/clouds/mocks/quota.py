"""Bedrock with its quota of tokens a minute, as AWS's guide to token burndown describes it."""

import asyncio
import time
from dataclasses import dataclass

from vendors.cache import count_tokens
from vendors.messages import prompt_of

from clouds.mocks.bedrock import Bedrock, failure

OUTPUT_WEIGHT = 10  # Claude Sonnet 5


@dataclass
class Charge:
    admitted: float
    tokens: int


class Bucket:
    """Refills continuously, and holds a minute's worth."""

    def __init__(self, tpm):
        self.tpm, self.level, self.filled = tpm, tpm, 0

    def room(self, now):
        self.level, self.filled = min(self.tpm, self.level + (now - self.filled) * self.tpm / 60), now
        return self.level

    def reserve(self, now, tokens):
        self.level -= tokens
        return Charge(now, tokens)

    def settle(self, now, charge, tokens):
        self.level = self.room(now) + charge.tokens - tokens

    def earliest(self, tokens):
        """The first time at which the quota can have given out so many tokens."""
        return max(0, tokens - self.tpm) * 60 / self.tpm


class Window:
    """Counts the calls that were admitted in the last 60 s."""

    def __init__(self, tpm):
        self.tpm, self.charges = tpm, []

    def room(self, now):
        self.charges = [charge for charge in self.charges if charge.admitted > now - 60]
        return self.tpm - sum(charge.tokens for charge in self.charges)

    def reserve(self, now, tokens):
        self.charges.append(Charge(now, tokens))
        return self.charges[-1]

    def settle(self, now, charge, tokens):
        charge.tokens = tokens

    def earliest(self, tokens):
        return (tokens - 1) // self.tpm * 60


class MeteredBedrock(Bedrock):
    """AWS does not say how the quota refills, so it is a `Bucket` or a `Window`.

    `plan(body)` gives a call's output tokens and its duration.
    """

    def __init__(self, script, quota, plan):
        super().__init__(script)
        self.quota, self.plan, self.settled = quota, plan, 0

    async def invoke(self, request, model):
        body, now = request.body, time.monotonic()
        reserved = count_tokens(prompt_of(body)) + body["max_tokens"]
        if reserved > self.quota.room(now):
            raise failure("ThrottlingException")
        message = await super().invoke(request, model)
        charge, usage = self.quota.reserve(now, reserved), message["usage"]
        usage["output_tokens"], seconds = self.plan(body)
        await asyncio.sleep(seconds)
        used = usage["input_tokens"] + usage["cache_creation_input_tokens"] + usage["output_tokens"] * OUTPUT_WEIGHT
        self.quota.settle(time.monotonic(), charge, used)
        self.settled += used
        return message
