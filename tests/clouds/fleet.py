"""A fleet of agents that each make their calls in turn, against Bedrock's quota."""

import asyncio
import contextlib
import random
import time
from dataclasses import dataclass

import anthropic
from vendors.script import Script

from clouds.mocks.quota import MeteredBedrock

WORDS = ["tide", "harbour", "pilot", "berth", "cargo", "draught", "anchor", "the", "of", "and", "is", "at"]


@dataclass
class Outcome:
    finished: int  # agents that made all their calls
    refusals: int
    seconds: float
    floor: float  # no client could have finished the same calls sooner


@dataclass
class Fleet:
    agents: int
    calls: int
    max_tokens: int = 4096
    seconds_per_token: float = 0.01
    shared_words: int = 960

    def plan(self, body):
        """A call's output tokens and its duration, which are the same on every run."""
        tokens = random.Random(body["messages"][0]["content"]).randint(50, 250)
        return tokens, tokens * self.seconds_per_token

    def request(self, agent, call):
        """Every call shares a cached system prompt, and has about 600 tokens of its own."""
        text = random.Random(f"{agent} {call}")
        shared = " ".join(WORDS * (self.shared_words // len(WORDS)))
        system = {"type": "text", "text": shared, "cache_control": {"type": "ephemeral"}}
        question = " ".join(text.choices(WORDS, k=text.randint(200, 800)))
        return {"max_tokens": self.max_tokens, "system": [system], "messages": [{"role": "user", "content": question}]}

    def bedrock(self, quota, folder):
        return MeteredBedrock(Script(folder), quota, self.plan)

    async def run(self, client, model, bedrock):
        async def agent(number):
            with contextlib.suppress(anthropic.APIError):
                for call in range(self.calls):
                    await client.messages.create(model=model, **self.request(number, call))
                return True
            return False

        async with client:
            began = time.monotonic()
            finished = sum(await asyncio.gather(*map(agent, range(self.agents))))
            seconds = time.monotonic() - began
        return Outcome(finished, bedrock.statuses.count(429), seconds, bedrock.quota.earliest(bedrock.settled))
