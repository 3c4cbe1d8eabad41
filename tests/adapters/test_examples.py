import difflib
import re
import runpy
import sys

import agents
import pytest
from conftest import ROOT

from .provider import script

PROMPT = script([["book_berth", {"port": "Dover"}]])
OUTPUT = "berth 4 in Dover\n"
IN_A_TASK = """
import asyncio, tidegate

@tidegate.task
async def book(ctx, prompt):
    {}
    return {}

async def main():
    async with tidegate.Tasks([book]) as tasks:
        print(await (await tasks.start(book, prompt, id="berth-17")).result())

asyncio.run(main())
"""


def in_a_task(example):
    """Moves an example's last two lines into a task."""
    *start, call, output = example.splitlines()
    call = re.sub(', id=".*?"', "", call).replace("= ", "= await ").replace("_sync", "").replace(".invoke", ".ainvoke")
    return "\n".join(start) + IN_A_TASK.format(call, output.removeprefix("print"))


@pytest.mark.parametrize("place", [str, in_a_task])
def test_an_example_becomes_durable_with_two_changed_lines(framework, place, provider, tmp_path, monkeypatch, capsys):
    def run(source):
        (tmp_path / "example.py").write_text(source)
        agents.set_tracing_disabled(True)
        monkeypatch.setattr("agents.models.openai_provider._http_client", None)
        runpy.run_path(str(tmp_path / "example.py"))
        return capsys.readouterr().out

    monkeypatch.setattr(sys, "argv", ["example.py", PROMPT])
    plain, durable = (
        (ROOT / f"examples/frameworks/{framework}_{kind}.py").read_text() for kind in ("plain", "durable")
    )
    edits = difflib.SequenceMatcher(None, place(plain).splitlines(), place(durable).splitlines()).get_opcodes()
    assert sum(max(b - a, d - c) for tag, a, b, c, d in edits if tag != "equal") == 2
    assert run(plain) == run(place(durable)) == "booked: Dover\n" + OUTPUT
    assert run(place(durable)) == OUTPUT and len(provider.requests) == 4
