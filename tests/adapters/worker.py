"""Forks a worker for each line of JSON on standard input, since importing the frameworks takes seconds.

A line has one of the shop's `agent`s, an `env`, and the `place` of the store. The worker prints its process id.
"""

import asyncio
import functools
import json
import os
import signal
import sys
import tempfile

import tidegate

from . import shop
from .provider import script


@functools.cache
def prepare(name, provider):
    agent = getattr(shop, name)()
    os.environ["LEDGER"] = os.devnull
    with tempfile.TemporaryDirectory() as folder:  # A first run finishes the framework's lazy imports.
        asyncio.run(agent(script([["ship", {"order": "first"}]]), id="first", data_dir=folder))
    return agent


async def serve(agent, place):
    @tidegate.task(name="order")
    async def order(ctx, prompt):
        basket = shop.Basket()
        return [*await agent(prompt, basket), sorted(basket.items)]

    async with tidegate.Tasks([order], **place) as tasks:
        print(os.getpid(), flush=True)
        await tasks.serve()


signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for settings in map(json.loads, sys.stdin):
    os.environ.update(settings["env"])
    agent = prepare(settings["agent"], os.environ["OPENAI_BASE_URL"])
    if os.fork() == 0:
        os.environ.update(settings["env"])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        asyncio.run(serve(agent, settings["place"]))
        os._exit(0)
