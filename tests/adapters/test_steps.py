"""The calls from which an adapter for another framework is built."""

import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import json
import subprocess
import sys
import threading

import anyio
import pydantic
import pytest
import tidegate
from conftest import run_command
from tidegate import adapters
from tidegate.adapters._objects import decode, encode

from .conftest import effects
from .shop import note

pytestmark = pytest.mark.anyio

Point = collections.namedtuple("Point", "x y")


class Colour(str, enum.Enum):
    RED = "red"


class Parcel(pydantic.BaseModel, extra="allow"):
    weight: decimal.Decimal = pydantic.Field(alias="kg")
    tags: set[str] = set()


@dataclasses.dataclass(frozen=True, slots=True)
class Route:
    stops: tuple


@pytest.mark.parametrize(
    "value",
    [
        {1: b"\xff", "$type": float("inf")},
        Route((Point(1, 2), Colour.RED, datetime.datetime(2026, 1, 2, tzinfo=datetime.timezone.utc))),
        Parcel(kg="1.50", note=[Route(())]),
    ],
)
def test_an_object_is_restored_with_its_class(value):
    restored = decode(json.loads(json.dumps(encode(value), allow_nan=False)))
    assert restored == value and repr(restored) == repr(value)


@pytest.mark.parametrize("fail", [lambda: Parcel(kg="x"), lambda: open("/no/such"), lambda: json.loads("{")])  # noqa: SIM115
def test_an_exception_is_restored_with_its_class_and_message(fail):
    with pytest.raises((ValueError, OSError)) as raised:
        fail()
    restored = decode(json.loads(json.dumps(encode(raised.value))))
    assert isinstance(restored, raised.type) and str(restored)[:60] == str(raised.value)[:60]


def test_a_library_object_is_neither_stored_nor_restored():
    with pytest.raises(tidegate.InvalidInputError, match="cannot be stored"):
        encode(threading.Event())
    with pytest.raises(tidegate.InvalidInputError, match="cannot be restored"):
        decode({"$type": "threading:Event"})


async def test_changes_to_shared_objects_are_made_again_on_replay(store, caplog):
    @dataclasses.dataclass
    class State:
        log: list
        counts: dict
        seen: set
        lock: object = None

    @store.define
    async def _(ctx):
        state = State(["old", "older"], {"gone": 0, "all": 0}, set())

        async def change(name, pause):
            state.log.append(note(name))
            await asyncio.sleep(pause)
            state.counts["all"] += 1
            state.seen.add(name)

        def tidy():
            del state.log[1], state.counts["gone"]
            state.lock = threading.Lock()

        calls = [lambda: change("slow", 0.1), lambda: change("quick", 0)]
        await asyncio.gather(*(adapters.step("change", call, shared=(state,)) for call in calls))
        await adapters.step("tidy", tidy, shared=(state,))
        await adapters.ask("replay", None)
        return [sorted(state.log), state.counts, sorted(state.seen)]

    await store.item()
    assert "not restored" not in caplog.text
    assert await store.result("approve") == [["old", "quick", "slow"], {"all": 2}, ["quick", "slow"]]
    assert len(effects()) == 2 and "not restored: an object of the class _thread:lock" in caplog.text


async def test_an_idempotent_step_keeps_its_key(store):
    async def pay():
        note(tidegate.idempotency_key())
        await asyncio.sleep(0.2)

    store.define(lambda ctx: asyncio.gather(*(adapters.step("pay", pay, effect="idempotent") for _ in range(2))))
    await store.cut(lambda: len(effects()) == 2)
    await store.result()
    assert list(collections.Counter(effects()).values()) == [2, 2]


async def test_an_anyio_timeout_wins_its_race_again_on_replay(store):
    @store.define
    async def _(ctx):
        slow = asyncio.create_task(adapters.step("slow", lambda: asyncio.sleep(0.7)))
        with anyio.move_on_after(0.5) as scope:
            await asyncio.shield(slow)
        await asyncio.gather(slow, adapters.step("next", lambda: None))
        await ctx.ask("replay")
        return scope.cancelled_caught

    await store.item()
    assert await store.result("approve") is True


def test_a_script_resumes_once_its_bug_is_fixed(store):
    def run(look_up):
        async def agent():
            return [await adapters.step("pay", lambda: note("pay")), await adapters.step("look_up", look_up)]

        return adapters.Adapter(id="order", data_dir=store.folder, effects={"look_up": "none"}).call_sync(agent)

    with pytest.raises(KeyError, match="price"):
        run(lambda: {}["price"])
    run_command("tasks", "retry", "order", "--yes", "--data-dir", store.folder)
    assert run(lambda: 3) == ["pay", 3] and effects() == ["pay"]


def test_a_replay_that_cannot_go_on_names_the_step(store):
    def run(name):
        return adapters.Adapter(id="order", data_dir=store.folder).call_sync(lambda: adapters.step(name, lambda: 1))

    run("pay")
    with pytest.raises(tidegate.TidegateError, match="waits for 'charge', for which the run has no result"):
        run("charge")


def test_wrong_settings_are_refused():
    with pytest.raises(tidegate.InvalidInputError, match="effects"):
        adapters.Adapter(effects={"pay": "never"})
    with pytest.raises(TypeError, match="efects"):
        adapters.Adapter(efects={})


def test_importing_tidegate_imports_no_framework():
    code = "import sys, tidegate.adapters; print({'agents', 'langgraph', 'pydantic_ai'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
