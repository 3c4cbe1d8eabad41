"""A FastAPI service that starts a durable run, streams its progress, and passes it a payment provider's webhook.

    uvicorn service:app
    curl -X PUT localhost:8000/quotes/17 --json '{"goods": "40 m of rope"}'
    curl -N localhost:8000/quotes/17/events
    curl localhost:8000/webhook --json '{"id": "evt_1", "quote": "17", "cents": 12000}'

It reads OPENAI_API_KEY and OPENAI_BASE_URL. With DATABASE_URL, runs are kept in Postgres, so any replica can serve any
request. A real service would also check the webhook's signature.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import tidegate
from fastapi import FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

llm = tidegate.OpenAIBackend("gpt-5.4-mini")


class Enquiry(BaseModel):
    goods: str


class Payment(BaseModel):
    id: str
    quote: str
    cents: int


@tidegate.step(effect="none")
async def draft(step: tidegate.StepInfo, enquiry: Enquiry) -> str:
    text = ""
    async for event in llm.chat([{"role": "user", "content": f"Write a quote for {enquiry.goods}."}]):
        if isinstance(event, tidegate.Text):
            step.emit(event.text)
            text += event.text
    return text


@tidegate.step(effect="at_most_once")
async def ship(step: tidegate.StepInfo, payment: Payment) -> None:
    step.emit({"shipped_for_cents": payment.cents})


@tidegate.task
async def quote(ctx: tidegate.Context, enquiry: Enquiry) -> str:
    text = await ctx.step("draft", draft, enquiry)
    payment = await ctx.event("paid", value=Payment, timeout=7 * 86_400)
    await ctx.step("ship", ship, payment)
    return text


database = os.environ.get("DATABASE_URL")
tasks = tidegate.Tasks([quote], postgres=database, data_dir=None if database else "state")


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with tasks:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(tidegate.NoSuchRunError)
@app.exception_handler(tidegate.ConflictError)
@app.exception_handler(tidegate.InvalidInputError)
async def refuse(_: Request, error: Exception) -> JSONResponse:
    statuses: dict[type, int] = {tidegate.NoSuchRunError: 404, tidegate.ConflictError: 409}
    return JSONResponse({"detail": str(error)}, statuses.get(type(error), 422))


@app.put("/quotes/{id}", status_code=202)
async def start_quote(id: str, enquiry: Enquiry) -> None:
    await tasks.start(quote, enquiry, id=f"quote-{id}")


@app.get("/quotes/{id}/events")
async def follow_quote(id: str, last_event_id: Annotated[int, Header(ge=0)] = 0) -> StreamingResponse:
    run = tasks.run(f"quote-{id}")
    await run.state()  # Raises NoSuchRunError while a 404 can still be sent.
    return StreamingResponse(run.sse(last_event_id), media_type="text/event-stream")


@app.post("/webhook")
async def take_payment(payment: Payment) -> dict[str, bool]:
    # A provider may deliver a webhook twice. Its id makes the second delivery do nothing.
    return {"new": await tasks.run(f"quote-{payment.quote}").send("paid", payment, id=payment.id)}
