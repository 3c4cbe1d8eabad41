import asyncio
import contextlib
import json

import pytest
import tidegate

from . import shop
from .provider import Provider


@pytest.fixture(autouse=True)
def provider(isolated, serve_http, monkeypatch, tmp_path):
    provider = Provider()
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{serve_http(lambda it: provider.handle(it))}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-provider")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))
    (tmp_path / "ledger").touch()
    return provider


@pytest.fixture(params=shop.FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def agent(framework, provider):
    return shop.FRAMEWORKS[framework]()


def effects():
    return sorted(line["effect"] for line in shop.ledger())


class Store:
    """Runs one task. Each call opens a new worker, which has to replay the run."""

    def __init__(self, folder):
        self.folder = folder

    def define(self, function):
        async def main(ctx, _):
            return await function(ctx)

        self.task = tidegate.task(name="main")(main)
        return function

    def define_replayed(self, function):
        """Defines a task that waits for a person after `function`, so that its result comes from a replay."""

        @self.define
        async def _(ctx):
            result = await function()
            await ctx.ask("replay")
            return result

    @contextlib.asynccontextmanager
    async def open(self, grace=0):
        async with tidegate.Tasks([self.task], data_dir=self.folder, grace=grace) as self.tasks:
            yield await self.tasks.start(self.task, None, id="run")

    async def advance(self, *decisions):
        """Decides the open items, in order, and runs until the run ends or needs a person."""
        async with tidegate.Tasks(data_dir=self.folder) as tasks:
            for item, decision in zip(await tasks.inbox(), decisions, strict=False):
                await tasks.decide(item, *([decision] if isinstance(decision, str) else decision))
        async with self.open(grace=10) as run:
            await asyncio.wait_for(run.wait(), 30)
            return await run.show()

    async def result(self, *decisions):
        shown = await self.advance(*decisions)
        assert shown["state"] == "completed", json.dumps(shown)
        return shown["result"]

    async def item(self, *decisions):
        shown = await self.advance(*decisions)
        assert len(shown["items"]) == 1, json.dumps(shown)
        return shown["items"][0]

    async def cut(self, is_time):
        """Stops the worker, with no grace, once `is_time()`."""
        async with self.open() as run:
            for _ in range(3000):
                if is_time():
                    return
                await asyncio.sleep(0.01)
            raise AssertionError(await run.show())

    def bytes(self):
        return b"".join(path.read_bytes() for path in self.folder.iterdir() if path.is_file())


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "state")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
