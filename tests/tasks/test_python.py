"""Python-specific behaviour of durable tasks."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pydantic
import pytest
import tidegate
from conftest import BINARY, ROOT
from helpers import stats


def test_a_result_that_is_not_json_goes_to_the_inbox_with_nothing_undone(within, caplog):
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


def test_a_blocking_step_that_outlives_its_timeout_is_not_rerun_while_it_runs(within):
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


def test_shutting_down_runs_no_step_in_a_finally_block_and_fails_no_run(tmp_path, within):
    calls = []

    @tidegate.step(effect="at_most_once")
    async def clean_up(step, _):
        calls.append(step.run)

    @tidegate.task
    async def job(ctx, _):
        try:
            return await ctx.ask("go", answer=str)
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


def test_a_step_inherits_its_runs_agent_and_task_and_transitions_can_be_followed(within):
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


@pytest.mark.parametrize("depth", [0, 4, 60])
def test_a_race_has_the_same_winner_on_replay_however_deep_its_branches(within, depth):
    winners = []

    async def nested(call, depth):
        return await (asyncio.gather(nested(call, depth - 1)) if depth else call)

    @tidegate.task
    async def job(ctx, _):
        question = asyncio.create_task(ctx.ask("go"))
        racers = [
            asyncio.create_task(ctx.sleep("slow", 0.3), name="slow"),
            asyncio.create_task(nested(ctx.sleep("quick", 0), depth), name="quick"),
        ]
        done, _ = await asyncio.wait(racers, return_when="FIRST_COMPLETED")
        winners.append([task.get_name() for task in done])
        await asyncio.gather(question, *racers)

    async def start(tasks):
        run = await tasks.start(job, id="run")
        while [step["status"] for step in (await run.show())["steps"]].count("completed") < 2:
            await asyncio.sleep(0.05)

    async def finish(tasks):
        await tasks.run("run").answer("go", True)
        await tasks.run("run").result()

    within([job], start)
    within([job], finish)
    assert winners == [["quick"], ["quick"]]


def test_asyncios_own_timeouts_fire_across_a_restart(within):
    @tidegate.task
    async def job(ctx, _):
        await asyncio.sleep(0.01)
        try:
            async with asyncio.timeout(1):
                return await ctx.ask("first")
        except TimeoutError:
            return await asyncio.wait_for(ctx.ask("second", answer=str), 3600)

    async def start(tasks):
        await (await tasks.start(job, id="run")).wait()

    async def finish(tasks):
        while [item.step for item in await tasks.inbox()] != ["second"]:
            await asyncio.sleep(0.05)

    async def answer(tasks):
        await tasks.run("run").answer("second", "in time")
        return await tasks.run("run").result()

    within([job], start)
    within([job], finish)
    assert within([job], answer) == "in time"


def test_asyncio_wait_and_as_completed_give_the_same_order_on_replay(within):
    seen = {}

    async def rest(ctx, name, seconds):
        await ctx.sleep(name, seconds)
        return name

    @tidegate.task
    async def job(ctx, _):
        done, _ = await asyncio.wait([asyncio.create_task(rest(ctx, f"rest-{n}", 0)) for n in range(9)])
        names = [task.result() for task in done]
        try:
            for next_one in asyncio.as_completed([rest(ctx, "slow", 1), rest(ctx, "quick", 0)], timeout=0.5):
                names.append(await next_one)
        except TimeoutError:
            names.append("timeout")
        seen.setdefault(ctx.id, []).append(names)
        await ctx.sleep("until the slow one has ended", 1)
        await ctx.ask("go")

    async def start(tasks):
        await asyncio.gather(*[(await tasks.start(job, id=str(number))).wait() for number in range(20)])

    async def finish(tasks):
        for run in map(tasks.run, seen):
            await run.answer("go", True)
            await run.result()

    within([job], start)
    within([job], finish)
    assert all(first == again and first[-2:] == ["quick", "timeout"] for first, again in seen.values())


def test_a_user_defined_exception_fails_the_run_whatever_its_base_class(within):
    class NoRoom(LookupError):
        pass

    @tidegate.task
    async def job(ctx, _):
        raise NoRoom("sold out")

    async def work(tasks):
        return await (await tasks.start(job)).wait()

    assert within([job], work) == "failed"


def test_steps_may_be_awaited_late_under_a_semaphore_or_not_at_all_after_a_failure(within):
    @tidegate.step(effect="idempotent")
    async def double(step, number):
        if number < 0:
            raise tidegate.StepFailed("negative")
        return 2 * number

    async def limited(call):
        async with room:
            return await call

    @tidegate.task
    async def job(ctx, _):
        later = ctx.step("later", double, 1)
        results = [await ctx.step("sooner", double, 2), await later]
        calls = [limited(ctx.step(f"each-{number}", double, number)) for number in range(5)]
        results.append(sum(await asyncio.gather(*calls)))
        async with asyncio.TaskGroup() as group:
            grouped = group.create_task(ctx.step("grouped", double, await asyncio.to_thread(int, "3")))
        try:
            for call in [ctx.step(f"until-{number}", double, number) for number in (-1, 1)]:
                await call
        except tidegate.StepFailed:
            return [*results, grouped.result()]

    async def work(tasks):
        return [item.result async for item in tasks.map(job, range(3), progress=False)]

    room = asyncio.Semaphore(2)
    assert within([job], work) == [[4, 2, 20, 6]] * 3


def test_a_steps_failure_and_a_programming_error_have_their_tracebacks(within, caplog):
    def parse(text):
        return json.loads(text)

    @tidegate.step(effect="none", retry=tidegate.RetryPolicy(max_retries=0))
    def read(step, text):
        return parse(text)

    @tidegate.task
    async def job(ctx, text):
        return (await ctx.step("read", read, text))["missing"]

    async def work(tasks):
        for text in ("not JSON", "{}"):
            await (await tasks.start(job, text)).wait()
        return await tasks.inbox()

    failed, parked = within([job], work)
    assert "test_python.py:" in failed.message and "return parse(text)" in failed.traceback
    assert parked.traceback.endswith("KeyError: 'missing'") and parked.traceback in caplog.text


def test_a_redefined_task_replaces_the_old_definition(within):
    cell = "@tidegate.task\nasync def job(ctx, _): return {}"
    notebook = {"tidegate": tidegate}
    exec(cell.format("mispelt"), notebook)

    async def work(tasks):
        assert await (parked := await tasks.start(notebook["job"])).wait() == "needs_person"
        exec(cell.format("'fixed'"), notebook)
        await parked.retry()
        return await parked.result(), await (await tasks.start(notebook["job"])).result()

    assert within([notebook["job"]], work) == ("fixed", "fixed")


def test_at_most_once_and_model_results_are_on_disk_before_the_task_sees_them(within, tmp_path, sim):
    model = tidegate.OpenAIBackend("m", base_url=sim.url).step("model")
    charge = tidegate.step(effect="at_most_once", name="charge")(nothing)

    def stored():
        export = subprocess.run([BINARY, "audit", "export", "--data-dir", tmp_path], capture_output=True, text=True)
        return export.stdout.count('"type":"completed"')

    @tidegate.task
    async def job(ctx, _):
        counts = []
        for number in range(10):
            await ctx.step(str(number), (model, charge)[number % 2], [{"role": "user", "content": str(number)}])
            counts.append(stored())
        return counts

    async def work(tasks):
        return await (await tasks.start(job)).result()

    assert within([job], work) == list(range(1, 11))


WAITS_FOR_A_RESULT = """
import asyncio, tidegate
@tidegate.step(effect="at_most_once")
async def charge(step, _):
    print("begun", flush=True)
    await asyncio.sleep(1)
@tidegate.task
async def job(ctx, _):
    await ctx.step("pay", charge)
    await ctx.sleep("rest", 3600)
async def main():
    async with tidegate.Tasks([job], data_dir=".") as tasks:
        await (await tasks.start(job, id="run")).result()
asyncio.new_event_loop().run_until_complete(main())
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_program_after_running_side_effects_finish(within, tmp_path, number):
    with subprocess.Popen([sys.executable, "-c", WAITS_FOR_A_RESULT], cwd=tmp_path, stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        program.send_signal(number)
        assert program.wait(10) == -number
    assert within([], lambda tasks: tasks.run("run").show())["steps"][0]["status"] == "completed"


def test_data_dir_expands_a_tilde_and_rejects_a_url(tmp_path, monkeypatch):
    async def open_at(data_dir):
        async with tidegate.Tasks(data_dir=data_dir):
            pass

    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    asyncio.run(open_at("~/state"))
    for url in ("postgresql://app:secret@db", Path("postgresql://app:secret@db")):
        with pytest.raises(tidegate.InvalidInputError, match="not a URL") as caught:
            asyncio.run(open_at(url))
        assert "secret" not in str(caught.value)
    assert os.listdir() == ["home"] and (tmp_path / "home/state/tasks.db").exists()


def test_waiting_parents_free_their_slots_for_their_children(within):
    @tidegate.task
    async def tree(ctx, depth):
        return 1 + sum(await asyncio.gather(*(ctx.child(f"{n}", tree, depth - 1) for n in range(3 if depth else 0))))

    async def work(tasks):
        return await (await tasks.start(tree, 3)).result()

    assert within([tree], work, concurrency=2) == 40


def test_map_reads_items_lazily_and_a_rerun_does_only_the_remaining_items(within):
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
        (lambda: tidegate.step(effect="none")(lambda order: None), "function"),
        (lambda: tidegate.step(effect="at_most_once", reconcile=lambda step: None)(nothing), "reconcile"),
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


def test_a_call_behaves_as_a_coroutine(within):
    @tidegate.step(effect="none")
    async def double(step, number):
        return number * 2

    class Wrapper:
        def __init__(self, call):
            self.call = call

        def __await__(self):
            return (yield from self.call.__await__())

    @tidegate.task
    async def job(ctx, _):
        ran = []
        asyncio.get_running_loop().call_soon(ran.append, "kept")
        asyncio.get_running_loop().call_soon(ran.append, "cancelled").cancel()
        ctx.step("closed", double, 0).close()
        call = ctx.step("wrapped", double, 1)
        results = [await Wrapper(call), await asyncio.create_task(ctx.step("as a task", double, 2))]
        with pytest.raises(RuntimeError, match="already awaited"):
            await call
        return [*ran, *results]

    async def work(tasks):
        assert await (await tasks.start(job)).result() == ["kept", 2, 4]

    within([job], work)


class Choice(pydantic.BaseModel):
    name: str

    @pydantic.field_validator("name")
    @classmethod
    def is_known(cls, name):
        return next(known for known in ["a"] if known == name)


def test_stop_iteration_from_a_validator_parks_the_run_instead_of_skipping_the_step(within):
    @tidegate.step(effect="at_most_once")
    async def charge(step, choice: Choice):
        return choice.name

    @tidegate.task
    async def job(ctx, _):
        return await ctx.step("charge", charge, {"name": "b"})

    async def work(tasks):
        assert await (await tasks.start(job)).wait() == "needs_person"
        [item] = await tasks.inbox()
        assert item.reason == "parked" and "is_known" in item.traceback

    within([job], work)


def test_a_call_in_a_reference_cycle_is_collected(within):
    references = []

    @tidegate.step(effect="none")
    async def echo(step, value):
        return value

    @tidegate.task
    async def job(ctx, _):
        calls = []
        calls.append(ctx.step("echo", echo, calls))
        references.append(weakref.ref(calls[0]))

    async def work(tasks):
        assert await (await tasks.start(job)).wait() == "needs_person"

    within([job], work)
    gc.collect()
    assert [reference() for reference in references] == [None]
