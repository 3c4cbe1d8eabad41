"""A durable task that extracts an invoice with a model, charges it, asks for approval, and refunds when refused.

It reads OPENAI_API_KEY and OPENAI_BASE_URL. Kill it at any point and run it again: it goes on where it was.
"""

import asyncio
from typing import TypedDict

import tidegate


class Order(TypedDict):
    text: str
    cents: int


extract = tidegate.OpenAIBackend("gpt-5.4-mini").step("extract")


# The person who refuses the invoice has thereby approved its refund.
@tidegate.step(effect="at_most_once", approve_undo=False)
async def charge(step: tidegate.StepInfo, order: Order) -> str:
    print(f"charged {order['cents']} cents", flush=True)
    return f"receipt for {step.run}"


@tidegate.step(effect="idempotent")
async def refund(step: tidegate.StepInfo, order: Order) -> None:
    print(f"refunded {order['cents']} cents under the key {step.idempotency_key}", flush=True)


@tidegate.task
async def invoice(ctx: tidegate.Context, order: Order) -> str:
    prompt = f"Name the vendor and the goods: {order['text']}"
    summary = (await ctx.step("extract", extract, [{"role": "user", "content": prompt}]))["text"]
    receipt = await ctx.step("pay", charge, order, undo=refund)
    if not await ctx.ask("approve", {"summary": summary, "cents": order["cents"]}):
        raise ValueError("the invoice was refused")
    return receipt


async def main() -> None:
    async with tidegate.Tasks([invoice], data_dir="state") as tasks:
        run = await tasks.start(invoice, {"text": "Harbour Supplies: 40 m of rope", "cents": 12_000}, id="order-17")
        if await run.wait() == "needs_person":
            print("waiting for a person: tidegate inbox --data-dir state", flush=True)
        try:
            print(await run.result())
        except tidegate.RunFailed as failure:
            print(failure)


asyncio.run(main())
