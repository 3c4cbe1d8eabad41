"""The program whose runs are stored: `worker.py SETTINGS [ORDERS]`, both in JSON.

With `TROUBLE` set, a step does what its order says under the step's name. Every attempt is noted in `LEDGER`.
"""

import asyncio
import json
import os
import sys

import tidegate

TROUBLE = "TROUBLE" in os.environ
CENTURY = 100 * 365 * 86_400


async def act(step, order):
    with open(os.environ["LEDGER"], "a") as ledger:
        print(step.run, step.name, step.idempotency_key, file=ledger)
    match order.get(step.name) if TROUBLE else None:
        case "hang":
            await asyncio.sleep(3600)
        case "error":
            raise OSError("as planned")
        case "refusal":
            raise tidegate.StepFailed("declined")
        case "limit":
            raise tidegate.Throttled(60)
    return f"{step.name} {'then' if TROUBLE else 'now'}"


RETRY = tidegate.RetryPolicy(backoff=0.02, jitter=0)
quote = tidegate.step(name="quote", effect="none", retry=RETRY)(act)
charge = tidegate.step(name="charge", effect="at_most_once")(act)
refund = tidegate.step(name="refund", effect="idempotent", retry=RETRY, key_ttl=CENTURY)(act)
ship = tidegate.step(name="ship", effect="idempotent", retry=RETRY, key_ttl=CENTURY)(act)
model = tidegate.OpenAIBackend("gpt-4o-mini", base_url="https://main.test/v1", api_key="sk-test").step("model")


@tidegate.task
async def fulfil(ctx, order):
    results = [await ctx.step("quote", quote, order)]
    if "prompt" in order:
        answer = await ctx.step("model", model, [{"role": "user", "content": order["prompt"]}])
        results.append(answer["message"]["content"])
    name = "pay" if TROUBLE and "renamed" in order else "charge"
    results.append(await ctx.step(name, charge, order, undo=refund))
    if "sleep" in order:
        await ctx.sleep("wait", order["sleep"])
    if "child" in order:
        results.append(await ctx.child("part", fulfil, order["child"]))
    if "ask" in order and not await ctx.ask("approve", order["ask"]):
        return results
    return [*results, await ctx.step("ship", ship, order)]


async def main(settings, orders="{}"):
    async with tidegate.Tasks([fulfil], **json.loads(settings)) as tasks:
        for id, order in json.loads(orders).items():
            # An order over 128 KB is too long for a command line.
            await tasks.start(fulfil, order | {"notes": "tide " * order.get("notes", 0)}, id=id)
        await tasks.serve()


asyncio.run(main(*sys.argv[1:]))
