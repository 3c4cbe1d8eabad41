"""A worker for one of the shop's agents. Its argument is its settings as JSON.

For each line on standard input it forks a worker, which prints its process id. Importing a framework takes seconds, and
this way it happens once.
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
from unittest import mock

import tidegate

from . import shop
from .provider import script

settings = json.loads(sys.argv[1])
agent = getattr(shop, settings.pop("agent"))()


@tidegate.task(name="order")
async def order(ctx, prompt):
    basket = shop.Basket()
    return [*await agent(prompt, basket), sorted(basket.items)]


async def serve():
    async with tidegate.Tasks([order], **settings) as tasks:
        print(os.getpid(), flush=True)
        await tasks.serve()


# A first run finishes the framework's lazy imports.
with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, LEDGER=os.devnull):
    asyncio.run(agent(script([["ship", {"order": "first"}]]), id="first", data_dir=folder))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for _ in sys.stdin:
    if os.fork() == 0:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        asyncio.run(serve())
        os._exit(0)
