"""Agents in worker processes of their own. Run with `--kills 100 -s` for the long version, which prints statistics."""

import asyncio
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import tidegate
from conftest import ROOT
from helpers import until
from tasks.conftest import postgres, temporal  # noqa: F401

from . import shop
from .conftest import effects
from .provider import script

pytestmark = pytest.mark.anyio

AT_ONCE = 3


@tidegate.task(name="order")
async def order(ctx, prompt): ...


class Workers:
    def __init__(self, parent):
        self.parent, self.running = parent, set()

    def start(self, agent, **place):
        print(json.dumps({"agent": agent, "env": dict(os.environ), "place": place}), file=self.parent.stdin, flush=True)
        self.running.add(pid := int(self.parent.stdout.readline()))
        return pid

    def stop(self, pid, how=signal.SIGKILL):
        def has_ended():
            with contextlib.suppress(ProcessLookupError):
                return os.kill(pid, 0)
            return True

        os.kill(pid, how)
        until(has_ended)
        self.running.remove(pid)


@pytest.fixture(scope="module")
def parent():
    command = [sys.executable, "-m", "adapters.worker"]
    env = {name: value for name, value in os.environ.items() if name in ("PATH", "PYTHONPATH")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT / "tests", env=env, text=True, **pipes) as process:
        yield process


@pytest.fixture
def workers(parent):
    workers = Workers(parent)
    yield workers
    for pid in list(workers.running):
        workers.stop(pid)


def has_answer(step):
    return step["function"] == "tidegate:request" and "value" in (step["result"] or {})


async def act_as_person(tasks, decided):
    """Approves every question, and looks in the ledger to see whether a tool in doubt took effect."""
    for item in await tasks.inbox():
        assert item.reason in ("question", "in_doubt") or "worker was lost" in item.message, item
        effect = "tool" in (item.value or {}) and f"{item.value['tool']} {item.value['arguments']['order']}"
        choice = ["approve"] if item.reason == "question" else ["answer", effect] if effect in effects() else ["retry"]
        if (item.run, item.entry) not in decided:
            decided[item.run, item.entry] = item.reason
            await tasks.decide(item, *choice)


@pytest.mark.parametrize("name", [*shop.FRAMEWORKS, "plain_nodes"])
async def test_no_effect_is_repeated_and_no_answer_is_paid_for_twice(name, workers, provider, tmp_path, request):
    asked = request.config.getoption("--kills")
    kills = asked if any("--kills" in word for word in request.config.invocation_params.args) else 6
    rng, provider.latency, expected, decided = random.Random(6), 0.02, {}, {}
    finished_at_kills = []

    def progress():
        return len(provider.requests) + len(shop.ledger())

    async def keep_busy():
        while len(expected) - len(await tasks.runs(state="completed", limit=10**6)) < AT_ONCE:
            id = f"run-{len(expected)}"
            turns = [["charge", "ship"], ["ship"], ["refund"], ["ship", "charge"]]
            turns = [[[tool, {"order": f"{id}/{n}"}] for tool in turn] for n, turn in enumerate(turns)]
            expected[id] = [f"{tool} {arguments['order']}" for turn in turns for tool, arguments in turn]
            for tool, arguments in (call for turn in turns for call in turn):
                arguments |= {} if tool == "refund" else {"pause": rng.choice([0, 0.005, 0.02])}
            await tasks.start(order, script(*turns, run=id), id=id)

    async def finished_model_calls():
        runs = [await tasks.run(run.id).show() for run in await tasks.runs(limit=2 * AT_ONCE + 10)]
        return {run["id"]: sum(map(has_answer, run["steps"])) for run in runs}

    async with tidegate.Tasks(data_dir=(folder := str(tmp_path / "state"))) as tasks:
        for _ in range(kills):
            await keep_busy()
            await act_as_person(tasks, decided)
            pid = workers.start(name, data_dir=folder)
            # Progress, not time, picks the point, so that a slow machine is not always killed while it starts up.
            target, deadline = progress() + rng.randint(0, 8), time.monotonic() + 1
            while progress() < target and time.monotonic() < deadline:
                await asyncio.sleep(0.002)
            await asyncio.sleep(rng.uniform(0, 0.04))
            workers.stop(pid)
            finished_at_kills.append((len(provider.requests), await finished_model_calls()))
        workers.start(name, data_dir=folder)
        for _ in range(1200):
            await act_as_person(tasks, decided)
            if len(await tasks.runs(state="completed", limit=10**6)) == len(expected):
                break
            await asyncio.sleep(0.05)
        results = {id: (await tasks.run(id).show())["result"] for id in expected}

    assert results == {id: ["|".join(done), 50, []] for id, done in expected.items()}
    assert effects() == sorted(effect for done in expected.values() for effect in done)
    for count, finished in finished_at_kills:
        assert all(it["turn"] >= finished.get(it["run"], 0) for it in provider.requests[count:])
    calls = Counter((it["run"], it["turn"]) for it in provider.requests if it["run"])
    cut, in_doubt = calls.total() - len(calls), Counter(decided.values())["in_doubt"]
    assert cut + in_doubt > 0 and any(any(finished.values()) for _, finished in finished_at_kills)
    print(
        f"\n{name}: {kills} kills, {len(expected)} runs, {len(effects())} effects, {len(calls)} model calls.",
        f"{cut} model calls were cut off and made again, and {in_doubt} steps were in doubt.",
    )


async def test_a_tool_finishes_after_sigterm(framework, workers, tmp_path):
    async with tidegate.Tasks(data_dir=(folder := str(tmp_path / "state"))) as tasks:
        pid = workers.start(framework, data_dir=folder)
        calls = [["ship", {"order": "1"}], *([tool, {"order": "2", "pause": 0.3}] for tool in ("charge", "ship"))]
        run = await tasks.start(order, script(calls))
        until(effects)
        workers.stop(pid, signal.SIGTERM)
        workers.start(framework, data_dir=folder)
        assert await asyncio.wait_for(run.wait(), 30) == "completed"
    assert effects() == ["charge 2", "ship 1", "ship 2"]


async def test_a_run_on_postgres_moves_to_another_worker(workers, postgres, provider):  # noqa: F811
    async with tidegate.Tasks(postgres=(url := postgres.new_database())) as tasks:
        pid = workers.start("pydantic_ai", postgres=url)
        run = await tasks.start(order, script([["add", {"item": "a"}]], [["refund", {"order": "1"}]], run="run"))
        assert await asyncio.wait_for(run.wait(), 30) == "needs_person"
        workers.stop(pid)
        workers.start("pydantic_ai", postgres=url)
        await tasks.decide(*await tasks.inbox(), "approve")
        await asyncio.wait_for(run.wait(), 30)
        assert (await run.show())["result"] == ["pack a|refund 1", 30, ["a"]]
    assert effects() == ["pack a", "refund 1"] and sum(it["run"] == "run" for it in provider.requests) == 3


async def test_two_workers_on_temporal_share_a_runs_steps(framework, workers, temporal, provider):  # noqa: F811
    place = {"temporal": temporal.address, "namespace": temporal.new_namespace()}
    turns = [[["add", {"item": f"{n}{item}"}] for item in "ab"] for n in range(2)]
    turns += [[["broken", {}]], [["refund", {"order": "1"}]], [["delegate", {"input": script(answer="inner")}]]]
    # Each worker takes one step at a time, so two slow tools go to both, and one must replay the run to get its tool.
    turns.insert(2, [["ship", {"order": order, "pause": 0.5}] for order in "12"])
    pids = {workers.start(framework, concurrency=1, **place) for _ in range(2)}
    async with tidegate.Tasks(**place) as tasks:
        run = await tasks.start(order, script(*turns, run="run"))
        assert await asyncio.wait_for(run.wait(), 60) == "needs_person"
        (item,) = (await run.show())["items"]
        await run.answer(item["step"], True)
        assert await asyncio.wait_for(run.wait(), 60) == "completed", (await run.show())["items"]
        output, tokens, items = (await run.show())["result"]
    assert items == [f"{n}{item}" for n in range(2) for item in "ab"]
    assert output.endswith("|refund 1|inner") and "out of stock" in output
    assert effects() == ["broken", *(f"pack {item}" for item in items), "refund 1", "ship 1", "ship 2"]
    assert [it["turn"] for it in provider.requests if it["run"]] == list(range(7))
    assert {line["worker"] for line in shop.ledger()} == pids
