"""The task into which `test_mutations.py` inserts mistakes. The test supplies `EFFECTS`."""

import asyncio
import json
import logging
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

import tidegate
from pydantic import BaseModel

log = logging.getLogger("shop")
EFFECTS = globals()["EFFECTS"]


class Order(BaseModel):
    number: int
    price: Decimal
    due: datetime


@dataclass
class Parcel:
    address: str
    grams: int


@tidegate.step(effect="idempotent")
async def book(step, order: Order) -> dict:
    EFFECTS.append((step.run, step.name))
    return {"seats": ["7A"]}


@tidegate.step(effect="at_most_once", approve_undo=False)
async def charge(step, order: Order) -> str:
    EFFECTS.append((step.run, step.name))
    return "receipt"


@tidegate.step(effect="idempotent")
async def undo(step, order: Order) -> None:
    EFFECTS.append((step.run, step.name))


@tidegate.step(effect="none", on_failure="raise", retry=tidegate.RetryPolicy(max_retries=0))
async def locate(step, number: int) -> str:
    return f"Quay {number}"


@tidegate.step(effect="at_most_once")
async def ship(step, parcel: Parcel) -> str:
    EFFECTS.append((step.run, step.name))
    return parcel.address


@tidegate.step(effect="at_most_once")
async def mail(step, text: str) -> None:
    EFFECTS.append((step.run, step.name))


async def weigh(order):
    return json.loads("250") * order.number


@tidegate.task
async def fulfil(ctx, order: Order) -> str:
    booking = await ctx.step("book", book, order, undo=undo)
    await ctx.step("pay", charge, order, undo=undo)
    log.info("booked %s", booking["seats"][0])
    await ctx.ask("go on")
    if not await ctx.ask("approve", {"price": order.price}):
        raise ValueError("refused")
    address, grams = await asyncio.gather(ctx.step("locate", locate, order.number), weigh(order))
    label = await ctx.step("ship", ship, Parcel(address=address, grams=grams))
    await ctx.step("mail", mail, "on its way")
    return label
