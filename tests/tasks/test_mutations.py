"""Deploys common coding mistakes while runs are in flight. None may undo or repeat a side effect."""

import asyncio
import linecache
import sys
import types
from pathlib import Path

import pytest
import tidegate

SOURCE = (Path(__file__).parent / "shop.py").read_text()
LOG = 'log.info("booked %s", booking["seats"][0])'
PAY = 'await ctx.step("pay", charge, order, undo=undo)'
APPROVE = 'if not await ctx.ask("approve", {"price": order.price}):'
SHIP = 'label = await ctx.step("ship", ship, Parcel(address=address, grams=grams))'
MAIL = 'await ctx.step("mail", mail, "on its way")'

# Each entry has the text to replace, its replacement, and text that the inbox item must contain.
MISTAKES = [
    ("log.info(", "loger.info(", "NameError"),
    ("log.info(", "log.inf(", "AttributeError"),
    ('booking["seats"]', 'booking["seat"]', "KeyError"),
    ('["seats"][0]', '["seats"][1]', "IndexError"),
    ('booking["seats"]', "booking.seats", "AttributeError"),
    ('"booked %s", booking["seats"][0]', '"booked " + booking["seats"]', "TypeError"),
    (LOG, "import shiping", "ModuleNotFoundError"),
    (LOG, "order.number / 0", "ZeroDivisionError"),
    (LOG, "int(booking['seats'][0])", "ValueError"),
    (LOG, "first, second = booking['seats']", "not enough values"),
    (LOG, "next(iter([]))", "StopIteration"),
    (LOG, "assert order.number < 0", "AssertionError"),
    (LOG, "Order(nubmer=1)", "ValidationError"),
    (LOG, "print(label)", "UnboundLocalError"),
    (LOG, "open('/no/such/prompt.txt')", "FileNotFoundError"),
    (LOG, "asyncio.run(None)", "asyncio.run"),
    (LOG, "await asyncio.open_connection('127.0.0.1', 9)", "do that in a step"),
    (LOG, "try: loger\n    except Exception as error: raise ValueError('bad order') from error", "bad order"),
    (LOG, "try: loger\n    except Exception: await ctx.step('sorry', mail, 'sorry')", "NameError"),
    ('json.loads("250")', 'json.loads("250 g")', "JSONDecodeError"),
    ("return label", "return lable", "NameError"),
    ("return label", "return {label}", "cannot be written as JSON"),
    ("booking = await", "booking =", "without `await`"),
    (PAY, PAY.removeprefix("await "), "never awaited"),
    (APPROVE, APPROVE.replace("await ", ""), "without `await`"),
    (APPROVE, 'if ctx.ask("approve", {"price": order.price}) is not True:', "never awaited"),
    (SHIP, SHIP.replace("await ", ""), "never awaited"),
    (MAIL, MAIL.removeprefix("await "), "never awaited"),
    (MAIL, f"asyncio.create_task({MAIL.removeprefix('await ')})", "never awaited"),
    (
        APPROVE,
        "async def approved(): return await ctx.ask('approve')\n    if not approved():",
        "approved() is never awaited",
    ),
    (
        APPROVE,
        "async def ask(): return await ctx.ask('approve')\n    ok = ask()\n    if not ok:",
        "ask() is never awaited",
    ),
    ('return f"Quay {number}"', 'asyncio.sleep(1); return "Quay 2"', "sleep() is never awaited"),
    (LOG, "order.nubmer = 2", "nubmer"),
    ("await asyncio.gather(", "await (", "TypeError"),
    ('"pay", charge', '"payment", charge', "passes over"),
    (PAY, "pass", "passes over"),
    (PAY, f'await ctx.step("hello", mail, "hello"); {PAY}', "passes over"),
    ("charge, order,", "charge, order.model_copy(update={'number': 99}),", "another input"),
    ('"pay", charge', '"pay", book', "is now the function book"),
    ('"mail", mail', '"ship", mail', "already"),
    ('"mail", mail', "mail", "must be a string"),
    ('"mail", mail', '"mail", mail.function', "@tidegate.step"),
    (MAIL, 'await mail("on its way")', "await ctx.step"),
    (MAIL, 'await ctx.step("mail", mail, order.due)', "cannot be written as JSON"),
    (MAIL, 'await ctx.step("mail", mail)', "does not fit str"),
    (MAIL, 'await ctx.step("mail", mail, "on", "its way")', "TypeError"),
    (MAIL, 'await ctx.sleep("rest", "5")', "seconds"),
    ("Parcel(address=address, grams=grams)", "order", "does not fit Parcel"),
    ("grams=grams", "gram=grams", "TypeError"),
    ("order: Order) -> str:\n    booking", "order: Parcel) -> str:\n    booking", "does not fit Parcel"),
    ("order: Order) -> dict", "order: Order) -> Parcel", "does not have the type"),
    ('ctx.ask("go on")', 'ctx.ask("go on", answer=Parcel)', "no longer fits"),
    ('f"Quay {number}"', 'f"Quay {numbr}"', "NameError"),
]
ORDER = {"number": 1, "price": "9.50", "due": "2027-01-07T09:00:00Z"}


def deploy(source, effects, folder):
    module = sys.modules["shop"] = types.ModuleType("shop")
    module.EFFECTS = effects
    file = folder / f"shop_{abs(hash(source))}.py"
    file.write_text(source)
    linecache.checkcache(str(file))
    exec(compile(source, file, "exec"), vars(module))
    return module.fulfil


async def check_mistake(old, new, said, place, folder, id):
    effects, ids = [], [f"{id}-{number}" for number in range(2)]
    assert SOURCE.count(old) == 1
    async with tidegate.Tasks([task := deploy(SOURCE, effects, folder)], **place) as tasks:
        for run in [await tasks.start(task, ORDER, id=id) for id in ids]:
            assert await run.wait() == "needs_person"
    async with tidegate.Tasks([deploy(SOURCE.replace(old, new), effects, folder)], **place) as tasks:
        for run in map(tasks.run, ids):
            await run.answer("approve", True)
            await run.answer("go on", True)
            while not (items := [item for item in (await run.show())["items"] if item["reason"] != "question"]):
                assert await run.state() in ("running", "needs_person"), await run.show()
                await asyncio.sleep(0.02)
            assert said in items[0]["message"]
    async with tidegate.Tasks([deploy(SOURCE, effects, folder)], **place) as tasks:
        for run in map(tasks.run, ids):
            if items[0]["reason"] == "failed":
                await run.retry()
            assert await run.result() == "Quay 1"
    assert sorted(effects) == [(id, step) for id in ids for step in ("book", "mail", "pay", "ship")]


@pytest.mark.filterwarnings("ignore:coroutine.*never awaited")
@pytest.mark.parametrize(("old", "new", "said"), MISTAKES)
def test_a_coding_mistake_pauses_runs_safely_until_the_code_is_restored_on_sqlite(old, new, said, tmp_path):
    asyncio.run(asyncio.wait_for(check_mistake(old, new, said, {"data_dir": tmp_path / "state"}, tmp_path, "run"), 60))


def test_a_coding_mistake_pauses_runs_safely_until_the_code_is_restored_on_temporal(temporal, tmp_path, request):
    """Tries every tenth mistake, or all of them with `--kills 500` (the crash test's long version)."""
    place = {"temporal": temporal.address, "namespace": temporal.new_namespace(), "lease": 3}
    for number, mistake in enumerate(MISTAKES[:: 1 if request.config.getoption("--kills") >= 500 else 10]):
        asyncio.run(asyncio.wait_for(check_mistake(*mistake, place, tmp_path, number), 90))
