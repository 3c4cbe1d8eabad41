"""A worker that runs scripts and reads commands from standard input. Its argument is its settings as JSON.

A script is a list of operations. `do` is the name of a step function, or `sleep`, `ask`, `event`, `child`, `model`,
`all`, `race`, `raise`, `bug` or `unawaited`. A step's `plan` says what each of its attempts does, and every attempt
emits the values in `emit` and writes to a ledger that is outside the store.
A script in a `file` can be edited, as code can. A worker with the
setting `code` reads that file instead, and one with `serve` reads no commands.
"""

import asyncio
import dataclasses
import json
import os
import sys
from pathlib import Path

import tidegate

SETTINGS = json.loads(sys.argv[1])
LEDGER = Path(SETTINGS["ledger"])


def note(step, what):
    line = {"run": step.run, "step": step.name, "key": step.idempotency_key, "attempt": step.attempt, "what": what}
    with LEDGER.open("a") as ledger:
        # A kill can cut a write where it crosses a page. Lines of 256 bytes never do.
        ledger.write(json.dumps(line | {"undone": step.undone_result, "worker": os.getpid()}).ljust(255) + "\n")


def count(step, what):
    return sum(step.idempotency_key in line and f'"what": "{what}"' in line for line in LEDGER.read_text().splitlines())


async def act(step, op):
    plan = op.get("undo_plan" if step.undone_key else "plan", ["ok"])
    what = plan[min(count(step, "begin"), len(plan) - 1) if len(plan) > 1 else 0]
    for value in op.get("emit", []):
        step.emit(value)
    note(step, "begin")
    errors = {
        "fail": OSError("as planned"),
        "refuse": tidegate.StepFailed("declined"),
        "throttle": tidegate.Throttled(op.get("wait")),
    }
    if what in errors:
        raise errors[what]
    await asyncio.sleep(3600 if what == "stall" else op.get("pause", 0))
    note(step, "effect")
    await asyncio.sleep(3600 if what == "hang" else op.get("pause", 0))
    return "x" * op["size"] if "size" in op else step.name


async def check(step, op):
    note(step, "reconcile")
    return tidegate.Happened("found") if count(step, "effect") else tidegate.NotHappened()


STEPS = {
    name: tidegate.step(name=name, effect=effect, retry=tidegate.RetryPolicy(backoff=0.02, jitter=0), **more)(act)
    for name, effect, more in [
        ("none", "none", {}),
        ("idempotent", "idempotent", {}),
        ("at_most_once", "at_most_once", {}),
        ("reconciled", "at_most_once", {"reconcile": check}),
        ("unapproved", "at_most_once", {"approve_undo": False}),
        ("timed", "idempotent", {"timeout": 1, "on_failure": "raise"}),
        ("timed_once", "at_most_once", {"timeout": 1}),
    ]
}
MODEL = tidegate.OpenAIBackend("gpt-4o-mini", base_url=SETTINGS["provider"]).step("model")


async def converse(ctx, op):
    messages = []
    for turn in range(op.get("turns", 1)):
        messages.append({"role": "user", "content": f"{ctx.id} {turn} " + "tide " * op.get("words", 1)})
        messages.append((await ctx.step(f"{op['name']}-{turn}", MODEL, messages))["message"])
    return len(messages)


async def race(ctx, ops):
    done, losers = await asyncio.wait(
        [asyncio.create_task(perform(ctx, op)) for op in ops], return_when="FIRST_COMPLETED"
    )
    for loser in losers:
        loser.cancel()
    return done.pop().result()


async def perform(ctx, op):
    name, undo = op.get("name"), STEPS.get(op.get("undo"))
    try:
        match op["do"]:
            case "all":
                return await asyncio.gather(*(perform(ctx, inner) for inner in op["ops"]))
            case "race":
                return await race(ctx, op["ops"])
            case "raise":
                raise ValueError(name)
            case "bug":
                return {}[name]
            case "unawaited":
                return ctx.sleep(name, 0) is None
            case "sleep":
                return await ctx.sleep(name, op["seconds"])
            case "ask":
                return await ctx.ask(
                    name, op.get("question"), answer=bool if op.get("boolean") else object, timeout=op.get("timeout")
                )
            case "event":
                return await ctx.event(name, value=bool if op.get("boolean") else object, timeout=op.get("timeout"))
            case "child":
                return await ctx.child(name, TASKS["script"], op, undo=undo)
            case "model":
                return await converse(ctx, op)
            case function:
                return await ctx.step(name, STEPS[function], op, undo=undo)
    except (tidegate.StepFailed, tidegate.Unanswered):
        if not op.get("catch"):
            raise
        return "caught"


async def script(ctx, input):
    results = []
    for op in (json.loads(Path(SETTINGS.get("code", input["file"])).read_text()) if "file" in input else input)["ops"]:
        result = await perform(ctx, op)
        results.append(len(result) if "size" in op else result)
    return results


TASKS = {
    "script": tidegate.task(script),
    "reserving": tidegate.task(name="reserving", calls=4, answer_within=3600)(script),
}


async def run_command(tasks, order):
    if order["do"] == "start":
        return (await tasks.start(TASKS[order["task"]], order["input"], id=order["id"])).id
    if order["do"] == "schedule":
        return await tasks.schedule(
            order["id"], TASKS["script"], order["input"], cron=order["cron"], zone=order["zone"]
        )
    run = tasks.run(order["id"])
    if order["do"] == "send":
        return await run.send(order["name"], order["value"], id=order.get("event_id"))
    if order["do"] == "events":
        return [dataclasses.asdict(event) async for event in run.events(order["after"])]
    return await (run.wait() if order["do"] == "wait" else run.result())


async def main():
    if "config" in SETTINGS or "redis" in SETTINGS:
        tidegate.configure(SETTINGS.get("config"), redis=SETTINGS.get("redis"))
    settings = {
        name: SETTINGS[name]
        for name in ("data_dir", "postgres", "temporal", "namespace", "api_key", "webhook", "lease")
        if name in SETTINGS
    }
    async with tidegate.Tasks(
        TASKS.values(), webhook_secret=SETTINGS.get("secret"), grace=SETTINGS.get("grace", 2), **settings
    ) as tasks:
        print('"ready"', flush=True)
        if SETTINGS.get("serve"):
            return await tasks.serve()
        while line := await asyncio.to_thread(sys.stdin.readline):
            try:
                print(json.dumps(await run_command(tasks, json.loads(line))), flush=True)
            except tidegate.TidegateError as error:
                print(json.dumps({"error": str(error)}), flush=True)


asyncio.run(main())
