"""What a script's run does when the script is started again."""

import asyncio
import subprocess
import sys
import textwrap

import anyio
import pytest
from conftest import run_command
from tidegate import adapters
from tidegate.adapters import _script

from .conftest import effects
from .shop import note

pytestmark = pytest.mark.anyio

PROGRAM = """
import asyncio, os, signal, sys
from tidegate import adapters

IS_FIRST = sys.argv[1] == "first"
adapter = adapters.Adapter(id="r", data_dir=sys.argv[2], grace=0)

async def refuse():
    if IS_FIRST:
        raise PermissionError("401")

def hang(stop):
    async def model():
        if IS_FIRST:
            stop()
            await asyncio.sleep(30)
    return model

def book(name, model=None):
    async def agent():
        if model:
            await adapters.model_step("model", model)
        await adapters.step("book", lambda: print(name))
    return adapter.call(agent)

async def main():
{}

asyncio.run(main())
"""


def start_twice(store, body):
    """Returns what each start booked, and the second one's log."""
    code = PROGRAM.format(textwrap.indent(textwrap.dedent(body), "    "))
    commands = [[sys.executable, "-c", code, start, store.folder] for start in ("first", "second")]
    first, second = (subprocess.run(it, capture_output=True, text=True, timeout=60) for it in commands)
    return first.stdout.split(), second.stdout.split(), second.stderr


@pytest.mark.parametrize("ending", ["pass", "os._exit(1)", "raise", "raise KeyError"])
def test_a_run_whose_exception_was_handled_is_not_revived(store, ending):
    body = f"""
        try:
            await book("abandoned", refuse)
        except PermissionError:
            await book("fallback")
            sys.stdout.flush()
            {ending}
    """
    first, second, log = start_twice(store, body)
    assert (first, second) == (["fallback"], []) and "`tidegate tasks retry r`" in log


@pytest.mark.parametrize(
    ("handler", "booked"), [("raise", ["it"]), ("raise KeyError from error", ["it"]), ("raise KeyError", [])]
)
def test_a_run_is_revived_if_its_exception_ended_the_program(store, handler, booked):
    body = f"""
        try:
            await book("it", refuse)
        except PermissionError as error:
            {handler}
    """
    assert start_twice(store, body)[:2] == ([], booked)


@pytest.mark.parametrize(
    "body",
    [
        "await book('it', hang(lambda: os.kill(os.getpid(), signal.SIGINT)))",
        "await book('it', hang(lambda: os.kill(os.getpid(), signal.SIGTERM)))",
        """
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        await book("it", hang(lambda: os.kill(os.getpid(), signal.SIGTERM)))
        """,
        """
        stopped = asyncio.get_running_loop().create_future()
        booking = asyncio.create_task(book("it", hang(lambda: stopped.set_result(None))))
        await asyncio.wait([stopped, booking], return_when=asyncio.FIRST_COMPLETED)
        """,
    ],
    ids=["ctrl-c", "sigterm", "own handler", "loop shutdown"],
)
def test_a_run_that_is_stopped_with_its_program_resumes(store, body):
    assert start_twice(store, body)[:2] == ([], ["it"])


async def with_anyio(call, seconds):
    with anyio.fail_after(seconds):
        await call


@pytest.mark.parametrize("limit", [asyncio.wait_for, with_anyio])
async def test_a_run_that_its_caller_cancelled_does_not_go_on(store, limit, caplog, monkeypatch):
    async def slow():
        await asyncio.sleep(1.5)
        note("slow")

    async def agent():
        await adapters.step("slow", slow)
        return await adapters.step("next", lambda: note("next"))

    def call():
        return adapters.Adapter(id="r", data_dir=store.folder).call(agent)

    for _ in range(2):
        with pytest.raises((TimeoutError, asyncio.TimeoutError), match=r"^$"):
            await limit(call(), 1)
    monkeypatch.setattr(_script, "_CANCEL_MARGIN_SECS", 0)
    with pytest.raises(asyncio.TimeoutError, match="tidegate tasks retry r"):
        await call()
    assert effects() == ["slow"] and "does not go on" in caplog.text
    run_command("tasks", "retry", "r", "--yes", "--data-dir", store.folder)
    assert await call() == "next" and effects() == ["next", "slow"]


async def test_getting_a_result_a_second_time_is_logged(store, caplog):
    def call(adapter):
        return adapter.call(lambda: adapters.step("pay", lambda: note("pay")))

    adapter = adapters.Adapter(id="r", data_dir=store.folder)
    await call(adapter), await call(adapter)
    assert len(effects()) == 2 and "returned again" not in caplog.text
    await call(adapters.Adapter(id="r", data_dir=store.folder))
    assert len(effects()) == 2 and "use another `id`" in caplog.text
