"""Inputs, results and answers are restored to their annotated types, and mypy checks a step's arguments."""

from __future__ import annotations

import asyncio
import enum
import os
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, TypedDict
from uuid import UUID, uuid4

import pytest
import tidegate
from pydantic import AfterValidator, BaseModel, Field, SecretStr

if TYPE_CHECKING:
    from fractions import Fraction


class Size(enum.Enum):
    LARGE = "large"


@dataclass
class Line:
    size: Size
    price: Decimal


class Order(BaseModel):
    id: UUID = Field(default_factory=uuid4, alias="ID")
    due: datetime
    lines: list[Line]
    note: str | None = "none"
    tags: set[str] = set()


class Loose(TypedDict):
    text: str


class Login(BaseModel):
    password: SecretStr


DUE = datetime(2027, 1, 7, 9, tzinfo=UTC)
ORDER = Order(due=DUE, lines=[Line(Size.LARGE, Decimal("0.10"))], note=None, tags={"a", "b"})


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Order, ORDER),
        (Line, ORDER.lines[0]),
        (datetime, DUE),
        (UUID, ORDER.id),
        (Decimal, Decimal("0.1000000000000000000001")),
        (Size, Size.LARGE),
        (dict[int, tuple[Line, str]], {7: (ORDER.lines[0], "x")}),
        (Order | None, None),
        (Loose, {"text": "kept", "more": 1}),
    ],
)
def test_a_value_round_trips_through_steps_results_and_replay(within, kind, value):
    seen = []

    @tidegate.step(effect="idempotent")
    def echo(step, given: kind) -> kind:
        seen.extend([given, step.undone_result] if step.undone_key else [given])
        return given

    @tidegate.task
    async def job(ctx: tidegate.Context, given: kind) -> kind:
        seen.extend([given, result := await ctx.step("echo", echo, given, undo=echo)])
        if not await ctx.ask("go", given):
            raise ValueError("refused")
        return result

    async def start(tasks):
        for id in ("kept", "undone"):
            await (await tasks.start(job, value, id=id)).wait()

    async def finish(tasks):
        await tasks.run("kept").answer("go", True)
        await tasks.run("undone").answer("go", False)
        seen.append(await tasks.run("kept").result())
        with pytest.raises(tidegate.RunFailed, match="refused"):
            await tasks.run("undone").result()

    within([job], start)
    within([job], finish)
    assert seen == [value] * 13


class Cents(BaseModel):
    amount: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


@dataclass
class Refund:
    size: Size
    price: Decimal


class Gift(Order):
    wrapping: str


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Cents, Cents(amount=12)),
        (Line | Refund, Refund(Size.LARGE, Decimal(5))),
        (Order, Gift(due=DUE, lines=[], wrapping="red")),
    ],
)
def test_a_value_that_would_not_round_trip_is_refused(within, kind, value):
    @tidegate.task
    async def job(ctx, given: kind): ...

    with pytest.raises(tidegate.InvalidInputError, match="would not be the same"):
        within([job], lambda tasks: tasks.start(job, value))


def test_a_secret_is_refused_and_never_masked(within):
    @tidegate.task
    async def typed(ctx, login: Login): ...

    @tidegate.task
    async def untyped(ctx, login): ...

    async def work(tasks):
        for task in (typed, untyped):
            with pytest.raises(tidegate.InvalidInputError, match="has a secret"):
                await tasks.start(task, Login(password="hunter2"))
        await (await tasks.start(untyped, "**********")).result()

    within([typed, untyped], work)


def test_an_unresolvable_annotation_passes_json_values_unchanged(within):
    @tidegate.task
    async def job(ctx, share: Fraction):
        return share

    async def work(tasks):
        assert await (await tasks.start(job, 0.5)).result() == 0.5
        with pytest.raises(tidegate.InvalidInputError, match="Fraction' is not defined"):
            await tasks.start(job, DUE)

    within([job], work)


def test_an_answer_of_the_wrong_shape_is_refused_with_the_reason(within):
    @tidegate.task
    async def job(ctx, _) -> Line:
        return await ctx.ask("line", answer=Line)

    async def work(tasks):
        await (run := await tasks.start(job)).wait()
        for wrong, reason in [
            ({"size": "large"}, "price"),
            ({"size": "huge", "price": 1}, "/size"),
            (True, "object"),
            ({"size": "large", "price": 1, "prise": 2}, "prise"),
        ]:
            with pytest.raises(tidegate.InvalidInputError, match=reason):
                await run.answer("line", wrong)
        await run.answer("line", ORDER.lines[0])
        return await run.result()

    assert within([job], work) == ORDER.lines[0]


def test_a_set_is_serialized_the_same_way_by_every_process(tmp_path):
    program = f"""
import asyncio, tidegate
@tidegate.task
async def job(ctx, tags: dict[str, frozenset[str]]): ...
async def main():
    async with tidegate.Tasks([job], data_dir={str(tmp_path)!r}) as tasks:
        await tasks.start(job, {{"tags": set("abcdefgh")}}, id="run")
asyncio.run(main())
"""
    for seed in "12":
        subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}, check=True)


def test_a_model_can_gain_an_optional_field_while_runs_are_in_flight(within):
    class Later(Order):
        gift: str | None = None

    def define(kind):
        @tidegate.step(effect="at_most_once", name="pay")
        async def pay(step, order: kind): ...

        @tidegate.task(name="job")
        async def job(ctx, order: kind):
            await ctx.step("pay", pay, order)
            await ctx.ask("go")

        return job

    async def start(tasks):
        await (await tasks.start(first, Order(due=DUE, lines=[]), id="run")).wait()

    async def finish(tasks):
        await tasks.run("run").answer("go", True)
        return await asyncio.wait_for(tasks.run("run").result(), 10)

    within([first := define(Order)], start)
    within([define(Later)], finish)


CHECKED = """
from typing import TypedDict
import tidegate

class Order(TypedDict):
    cents: int

@tidegate.step(effect="none")
async def charge(step: tidegate.StepInfo, order: Order) -> str: return ""

@tidegate.step(effect="none")
def clock(step: tidegate.StepInfo, _: None) -> float: return 0

@tidegate.task
async def job(ctx: tidegate.Context, order: Order) -> str:
    now: float = await ctx.step("now", clock)
    receipt: str = await ctx.step("pay", charge, {"cents": 5}, undo=charge)
    approved: bool = await ctx.ask("go", now)
    where: Order = await ctx.ask("where", approved, answer=Order)
    await ctx.step("a", charge, 5)  # wrong
    await ctx.step("b", charge, {"cent": 5})  # wrong
    await ctx.step("c", charge)  # wrong
    await ctx.step("d", charge, where, undo=clock)  # wrong
    await ctx.child("e", job, receipt)  # wrong
    ctx.sleep("f", 1)  # wrong
    return await ctx.step("g", clock)  # wrong

async def main(tasks: tidegate.Tasks) -> str:
    await tasks.start(job, "order")  # wrong
    return await (await tasks.start(job, {"cents": 5}, id="run")).result()
"""


def test_mypy_checks_a_calls_arguments(tmp_path):
    (tmp_path / "checked.py").write_text(CHECKED)
    command = [sys.executable, "-m", "mypy", "--strict", "checked.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line.split(":")[1]) for line in said.splitlines() if ": error:" in line}
    assert found == {number for number, line in enumerate(CHECKED.splitlines(), 1) if "# wrong" in line}, said
