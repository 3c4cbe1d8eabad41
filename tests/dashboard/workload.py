"""Creates calls and runs for the dashboard to show."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import tidegate
from helpers import chat


@tidegate.step(effect="none")
async def quote(step, goods):
    return {"quoted": goods}


@tidegate.task
async def order(ctx, goods):
    await ctx.step("quote", quote, goods)
    return await ctx.ask("approve", goods, answer=object)


def place_orders(data_dir, inputs):
    async def place():
        async with tidegate.Tasks([order], data_dir=data_dir) as tasks:
            for run in [await tasks.start(order, goods, id=id) for id, goods in inputs.items()]:
                assert await run.wait() == "needs_person"

    # Playwright's event loop occupies this thread.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, place()).result()


def call(gateway, agent, text="When is high water?", headers=None, **fields):
    messages = [{"role": "user", "content": text}]
    return chat(gateway, {"x-tidegate-agent": agent, **(headers or {})}, messages=messages, **fields)[0]


def trip_guard(gateway, agent):
    # `max_tokens=1` makes every answer the same.
    assert any(call(gateway, agent, max_tokens=1) == 429 for _ in range(10))
