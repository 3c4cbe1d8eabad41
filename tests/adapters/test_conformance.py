"""Pydantic AI's own suite for durable engines."""

import asyncio
import itertools
import shutil
import subprocess
import sys

import pytest
import tidegate
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from tidegate._tasks.host import Host
from tidegate.adapters.pydantic_ai import TidegateDurability

# In a process of its own, since two copies of SQLite in one process release each other's locks.
COPY = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).backup(sqlite3.connect(sys.argv[2]))"


class Engine:
    """Copies the store whenever a step starts. A worker that opens a copy finds what a crash there would have left."""

    name = "Tidegate"

    def __init__(self, folder, monkeypatch):
        self.folders = (folder / f"store-{number}" for number in itertools.count())
        self.copies = []
        start_attempt = Host.start_attempt

        def copy_and_start(*arguments):
            self.copies.append(self.copy(self.folder))
            start_attempt(*arguments)

        monkeypatch.setattr(Host, "start_attempt", copy_and_start)

    def copy(self, source):
        target = shutil.copytree(source, next(self.folders), ignore=shutil.ignore_patterns("tasks.db*"))
        subprocess.run([sys.executable, "-S", "-c", COPY, source / "tasks.db", target / "tasks.db"], check=True)
        return target

    def durability(self):
        return TidegateDurability()

    async def run(self, agent, prompt):
        @tidegate.task(name="conformance")
        async def task(ctx, _):
            try:
                self.output = (await agent.run(prompt)).output
            except Exception as error:
                self.output = error
            await ctx.ask("end")

        self.task = task
        run = await self.execute(next(self.folders))
        self.crashes, self.ended = self.copies[:], self.folder
        return run

    async def recover(self, run, *, after=None):
        for folder in [self.ended] if after is None else self.crashes:
            async with tidegate.Tasks(data_dir=folder) as tasks:
                if after is None or len(steps(await tasks.run("run").show(), "completed")) >= after:
                    await tasks.run("run").answer("end", True)
                    break
        return await self.execute(folder)

    async def execute(self, folder):
        self.folder, self.output = folder, None
        async with tidegate.Tasks([self.task], data_dir=folder) as tasks:
            run = await tasks.start(self.task, None, id="run")
            while await asyncio.wait_for(run.wait(), 20) == "needs_person":
                (item, *_) = await tasks.inbox()
                if item.step == "end":
                    break
                assert item.reason == "in_doubt", item
                await tasks.decide(item, "retry")
            shown = await run.show()
        return EngineRun("run", self.output, steps(shown, "completed"), failed=steps(shown, "failed"))


def steps(shown, status):
    return [step["step"] for step in shown["steps"] if step["status"] == status and step["kind"] == "step"]


class TestTidegate(DurableEngineSuite):
    @pytest.fixture
    def engine(self, tmp_path_factory, monkeypatch):
        return Engine(tmp_path_factory.mktemp("engine"), monkeypatch)
