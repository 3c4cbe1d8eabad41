"""What is Python's own in durable tasks."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import tidegate
from conftest import BINARY, ROOT
from helpers import stats


@pytest.fixture
def within(tmp_path):
    def within(definitions, work, **settings):
        async def main():
            async with tidegate.Tasks(definitions, data_dir=tmp_path, **settings) as tasks:
                return await asyncio.wait_for(work(tasks), 60)

        return asyncio.run(main())

    return within


def test_a_result_that_is_not_json_goes_to_a_person_with_nothing_undone(within, caplog):
    calls = []

    @tidegate.step(effect="idempotent")
    def odd(step, _):
        calls.append(threading.current_thread())
        return {"when": {1, 2}}

    @tidegate.task
    async def job(ctx, _):
        return [await ctx.step("odd", odd, undo=odd), float("nan")]

    async def work(tasks):
        run = await tasks.start(job)
        assert await run.wait() == "needs_person"
        [item] = await tasks.inbox()
        assert "`result.when`: cannot be written as JSON" in item.message
        await tasks.decide(item, "answer", 5)
        await run.wait()
        [item] = await tasks.inbox()
        assert (item.reason, item.message) == ("parked", "`result[1]`: must be a finite number")

    within([job], work)
    assert len(calls) == 1 and calls[0] is not threading.main_thread()
    assert "needs a person" in caplog.text


def test_a_blocking_step_that_outlives_its_timeout_is_not_run_beside_itself(within):
    release, calls = threading.Event(), []

    @tidegate.step(effect="at_most_once", timeout=0.1, reconcile=lambda step, _: tidegate.NotHappened())
    def stuck(step, _):
        calls.append(step.attempt)
        release.wait(30)

    @tidegate.task
    async def job(ctx, _):
        await ctx.step("stuck", stuck)

    async def work(tasks):
        await (await tasks.start(job)).wait()
        return (await tasks.inbox())[0]

    assert "may still be running" in within([job], work).message and calls == [1]
    release.set()


def test_stopping_the_code_runs_no_step_and_fails_no_run(tmp_path, within):
    calls = []

    @tidegate.step(effect="at_most_once")
    async def clean_up(step, _):
        calls.append(step.run)

    @tidegate.task
    async def job(ctx, _):
        try:
            return await ctx.ask("go")
        finally:
            await ctx.step("clean up", clean_up)

    async def start(tasks, id):
        return await (await tasks.start(job, id=id)).wait()

    async def never_closed():
        tasks = await tidegate.Tasks([job], data_dir=tmp_path).__aenter__()
        await start(tasks, "second")

    async def finish(tasks):
        for id in ("first", "second"):
            await tasks.run(id).answer("go", id)
            assert await tasks.run(id).result() == id

    within([job], lambda tasks: start(tasks, "first"))
    asyncio.run(never_closed())
    assert calls == []
    within([job], finish)
    assert calls == ["first", "second"]


def test_a_step_has_its_runs_names_and_transitions_can_be_followed(within):
    @tidegate.step(effect="none")
    async def names(step, _):
        return tidegate.headers()

    @tidegate.task
    async def job(ctx, _):
        await ctx.sleep("rest", 0.2)
        return await ctx.step("names", names)

    async def work(tasks):
        transitions = tasks.transitions()
        with tidegate.scope(agent="billing", task="other"):
            run = await tasks.start(job, id="order-17")
        assert await run.result() == {"x-tidegate-agent": "billing", "x-tidegate-task": "order-17"}
        assert [(await anext(transitions)).state for _ in range(4)] == ["running", "sleeping", "running", "completed"]
        assert [run.id for run in await tasks.runs(state="completed")] == ["order-17"]

    within([job], work)


def test_a_race_has_one_winner_in_replay_although_both_have_ended(within):
    winners = []

    @tidegate.task
    async def job(ctx, _):
        question = asyncio.create_task(ctx.ask("go"))
        racers = [
            asyncio.create_task(ctx.sleep(name, seconds), name=name) for name, seconds in (("slow", 0.2), ("quick", 0))
        ]
        done, _ = await asyncio.wait(racers, return_when="FIRST_COMPLETED")
        winners.append([task.get_name() for task in done])
        await asyncio.gather(question, *racers)

    async def start(tasks):
        run = await tasks.start(job, id="run")
        while [step["status"] for step in (await run.show())["steps"]].count("completed") < 2:
            await asyncio.sleep(0.05)

    async def finish(tasks):
        await tasks.run("run").answer("go", 1)
        await tasks.run("run").result()

    within([job], start)
    within([job], finish)
    assert winners == [["quick"], ["quick"]]


def test_waiting_parents_make_room_for_their_children(within):
    @tidegate.task
    async def tree(ctx, depth):
        return 1 + sum(await asyncio.gather(*(ctx.child(f"{n}", tree, depth - 1) for n in range(3 if depth else 0))))

    async def work(tasks):
        return await (await tasks.start(tree, 3)).result()

    assert within([tree], work, concurrency=2) == 40


def test_a_batch_takes_items_as_there_is_room_and_does_only_what_is_left(within):
    taken, calls = [], []

    @tidegate.step(effect="at_most_once")
    async def halve(step, number):
        calls.append(number)
        assert len(taken) <= len(calls) + 10
        if number == 7:
            raise tidegate.StepFailed("odd")
        return 1 // (number - 9) if number == 9 else number // 2

    @tidegate.task
    async def job(ctx, number):
        return await ctx.step("halve", halve, number)

    async def work(tasks):
        summary = await tasks.map(job, (taken.append(n) or n for n in [*range(100), 2, {0}]), concurrency=5)
        assert summary.completed == 99
        assert sorted((item.index, item.state) for item in summary.failed) == [
            (7, "failed"),
            (9, "needs_person"),
            (101, "failed"),
        ]
        calls.clear(), taken.clear()
        results = {item.item: item.result async for item in tasks.map(job, [200, 9, 7, 4], retry_failed=True)}
        assert (results, sorted(calls)) == ({200: 100, 9: None, 7: None, 4: 2}, [7, 200])

    within([job], work)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_leaves_the_parents_tasks_working(within):
    @tidegate.step(effect="at_most_once")
    async def forks(step, _):
        if not (child := os.fork()):
            os._exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    @tidegate.task
    async def job(ctx, _):
        return await ctx.step("fork", forks)

    async def work(tasks):
        return [item.result async for item in tasks.map(job, range(10))]

    assert within([job], work) == [7] * 10


async def nothing(*_):
    pass


def for_account(account):
    return tidegate.step(effect="none")(lambda *_: account)


@pytest.mark.parametrize(
    ("define", "field"),
    [
        (lambda: tidegate.step(effect="maybe")(nothing), "effect"),
        (lambda: tidegate.step(effect="none", timeout=float("nan"))(nothing), "timeout"),
        (lambda: tidegate.step(effect="none", reconcile=nothing)(nothing), "reconcile"),
        (lambda: tidegate.step(effect="at_most_once", key_ttl=5)(nothing), "key_ttl"),
        (lambda: tidegate.task(lambda ctx, _: None), "function"),
        (lambda: tidegate.task(calls=0)(nothing), "calls"),
        (lambda: tidegate.Tasks([nothing]), "tasks"),
        (lambda: tidegate.Tasks([tidegate.task(nothing), tidegate.task(nothing)]), "tasks"),
        (lambda: tidegate.Tasks([for_account("ours"), for_account("theirs")]), "tasks"),
    ],
)
def test_a_bad_definition_names_its_field(define, field):
    with pytest.raises(tidegate.InvalidInputError) as caught:
        define()
    assert caught.value.field == field


@pytest.mark.parametrize(
    "command", [[sys.executable, ROOT / "examples" / "invoice.py"], [Path(BINARY).parent / "examples" / "invoice"]]
)
@pytest.mark.parametrize(
    ("choice", "ending"), [("approve", "receipt for order-17"), ("reject", "refunded 12000 cents")]
)
def test_the_invoice_example_survives_a_kill_while_it_waits(sim, monkeypatch, tmp_path, command, choice, ending):
    monkeypatch.setenv("OPENAI_BASE_URL", sim.url + "/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    monkeypatch.chdir(tmp_path)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        said = first.stdout.readline() + first.stdout.readline()
        first.kill()
    assert said.startswith("charged 12000 cents\nwaiting for a person")
    subprocess.run([BINARY, "inbox", choice, "order-17", "--data-dir", "state"], check=True, timeout=60)
    second = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert second.stdout.startswith(ending), second.stdout + second.stderr
    assert stats(sim)["served"] == 1
