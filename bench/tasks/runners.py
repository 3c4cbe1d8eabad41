"""One contender of the tasks benchmark, in a process of its own. Arguments: `NAME AT_ONCE SECONDS STORE`.

`STORE` is a folder, or the URL of a Postgres database.
"""

from __future__ import annotations

import asyncio
import os
import sqlite3
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypedDict

from bench.common.harness import ROOT, free_port

STEPS = 10
NAME, AT_ONCE, SECONDS, FOLDER = sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), Path(sys.argv[4])
POSTGRES = sys.argv[4] if sys.argv[4].startswith("postgresql:") else None


def rate_on_threads(run: Callable[[str, int], int]) -> float:
    """`run` takes an id and a number, and adds one to that in each step."""

    def lane(name: int) -> int:
        steps = 0
        while time.monotonic() < began + SECONDS:
            steps = run(f"{name}-{steps}", steps)
        return steps

    run("warm-up", 0)
    began = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        return sum(threads.map(lane, range(AT_ONCE))) / (time.monotonic() - began)


async def rate(run: Callable[[str, int], Awaitable[int]]) -> float:
    async def lane(name: int) -> int:
        steps = 0
        while time.monotonic() < began + SECONDS:
            steps = await run(f"{name}-{steps}", steps)
        return steps

    await run("warm-up", 0)
    began = time.monotonic()
    return sum(await asyncio.gather(*map(lane, range(AT_ONCE)))) / (time.monotonic() - began)


def status(field: str) -> float:
    return float(Path("/proc/self/status").read_text().split(field)[1].split()[0])


async def ours() -> object:
    import tidegate

    @tidegate.step(effect="idempotent")
    async def add(step: tidegate.StepInfo, number: int) -> int:
        return number + 1

    @tidegate.step(effect="idempotent")
    async def clock(step: tidegate.StepInfo, _: None) -> float:
        return time.monotonic()

    @tidegate.task
    async def count(ctx: tidegate.Context, number: int) -> int:
        for step in range(STEPS):
            number = await ctx.step(str(step), add, number)
        return number

    @tidegate.task
    async def long(ctx: tidegate.Context, _: None) -> list[float]:
        times = [await ctx.step(str(step), clock) for step in range(5000)]
        return [(times[first + 500] - times[first]) / 500 * 1e6 for first in (0, 4499)]

    @tidegate.task
    async def rest(ctx: tidegate.Context, _: None) -> None:
        await ctx.sleep("day", 86_400)

    async with tidegate.Tasks([count, long, rest], postgres=POSTGRES, data_dir=None if POSTGRES else FOLDER) as tasks:

        async def run(id: str, number: int) -> int:
            return await (await tasks.start(count, number, id=id)).result()

        async def put_to_sleep() -> None:
            for _ in range(100_000 // AT_ONCE):
                await tasks.start(rest)

        if NAME == "long":
            return await (await tasks.start(long)).result()
        if NAME == "sleeping":
            threads, began = status("Threads:"), time.monotonic()
            await asyncio.gather(*(put_to_sleep() for _ in range(AT_ONCE)))
            while await tasks.runs(state="running"):
                await asyncio.sleep(0.1)
            return [status("VmHWM:") / 1024, status("Threads:") - threads, time.monotonic() - began]
        return await rate(run)


def dbos() -> float:
    from dbos import DBOS, SetWorkflowID

    def add(number: int) -> int:
        return number + 1

    def count(number: int) -> int:
        for _ in range(STEPS):
            number = step(number)
        return number

    def run(id: str, number: int) -> int:
        with SetWorkflowID(id):
            return int(workflow(number))

    DBOS(
        config={
            "name": "bench",
            "system_database_url": POSTGRES or f"sqlite:///{FOLDER}/dbos.db",
            "run_admin_server": False,
            "log_level": "ERROR",
        }
    )
    step, workflow = DBOS.step()(add), DBOS.workflow()(count)
    DBOS.launch()
    try:
        return rate_on_threads(run)
    finally:
        DBOS.destroy()


class Count(TypedDict):
    number: int


def langgraph() -> float:
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import START, StateGraph

    def add(state: Count) -> Count:
        return {"number": state["number"] + 1}

    steps = StateGraph(Count).add_sequence([(f"step{step}", add) for step in range(STEPS)]).add_edge(START, "step0")
    with SqliteSaver.from_conn_string(str(FOLDER / "langgraph.db")) as saver:
        saver.conn.execute("PRAGMA synchronous = FULL")
        graph: Any = steps.compile(checkpointer=saver)
        return rate_on_threads(
            lambda id, number: graph.invoke({"number": number}, {"configurable": {"thread_id": id}}, durability="sync")[
                "number"
            ]
        )


def restate() -> float:
    service, admin, ingress = free_port(), free_port(), free_port()
    (FOLDER / "restate.toml").write_text(
        f'disable-telemetry = true\nbase-dir = "{FOLDER}"\nlisten-mode = "tcp"\n'
        f'bind-ip = "127.0.0.1"\nbind-port = {free_port()}\nadvertised-host = "127.0.0.1"\n'
        f'[admin]\nbind-address = "127.0.0.1:{admin}"\n[ingress]\nbind-address = "127.0.0.1:{ingress}"\n'
    )
    program = next((ROOT / "bench/tasks/node/node_modules/@restatedev").glob("restate-server-*/bin/restate-server"))
    quiet, environment = subprocess.DEVNULL, os.environ | {"DO_NOT_TRACK": "1"}
    with subprocess.Popen(
        [program, "-c", FOLDER / "restate.toml"], stdout=quiet, stderr=quiet, env=environment
    ) as server:
        try:
            numbers = map(str, (service, admin, ingress, AT_ONCE, SECONDS))
            command = ["node", str(ROOT / "bench/tasks/node/restate.js"), *numbers]
            return float(subprocess.check_output(command, timeout=SECONDS + 45).splitlines()[-1])
        finally:
            server.kill()


def duroxide() -> float:
    command = [ROOT / "target/bench/duroxide/release/examples/duroxide-bench", str(AT_ONCE), str(SECONDS), FOLDER]
    return float(subprocess.check_output(list(map(str, command))).splitlines()[-1])


def sqlite() -> float:
    """Rows a second, with one synced commit for every `AT_ONCE`."""
    store = sqlite3.connect(FOLDER / "plain.db")
    store.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (text)")
    began, rows = time.monotonic(), 0
    while time.monotonic() < began + SECONDS:
        with store:
            store.executemany("INSERT INTO rows VALUES (?)", [("x" * 200,)] * AT_ONCE)
        rows += AT_ONCE
    return rows / (time.monotonic() - began)


PEERS = {"DBOS": dbos, "Duroxide": duroxide, "LangGraph": langgraph, "Restate": restate, "SQLite": sqlite}
print(PEERS[NAME]() if NAME in PEERS else asyncio.run(ours()))
