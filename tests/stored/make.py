"""Makes a release's fixtures, with the `tidegate` package that Python finds. It takes about two minutes, and
the stored sleeps are over a minute after that.

mkdir tests/stored/format-2
cp tests/stored/format-1/{tidegate.toml,worker.py} tests/stored/format-2
PYTHONPATH=tests .venv/bin/python -m stored.make tests/stored/format-2
"""

import contextlib
import gzip
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from helpers import until
from tasks.temporal_server import Temporal

from .histories import export_histories
from .programs import MADE_AT, Gateway, Runs, batch_command, clock_at, redis_in, running
from .provider import Provider

PROGRAM = (sys.executable, "-m", "tidegate")
KEYS = {
    "fleet": "--shared",
    "capped": "--route pl* --except main/plush --max-profile standard --tokens 60 --usd 5 --period month",
    "uploader": "--passthrough",
    "viewer": "--role viewer",
    "admin": "--role admin",
    "revoked": "",
}
# The entry variants that a killed gateway's log must contain. MessagePack stores them by name.
ENTRY_KINDS = """Opened Queued Left Admitted Running Answered Finished Renewed Released Held Settled PlaceKept
    PlaceClaimed Tripped Probing Behaved InRut Stopped Reset Announcing Hello Goodbye Pending Accepted Throttled Failed
    Used Unknown Rejected"""
ONCE = {"x-tidegate-profile": "once"}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def copy_store(source, target):
    """Copies a store with each write-ahead log merged into its database, which changes no row and saves megabytes."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.db", "*.db-*"))
    for path in source.rglob("*.db"):
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("VACUUM INTO ?", [str(target / path.relative_to(source))])


def make_keys(fixture):
    def keys(*words):
        command = [*PROGRAM, "keys", *words, "--keys", fixture / "keys.toml"]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    write_json(fixture / "callers.json", {name: keys("create", name, *flags.split()) for name, flags in KEYS.items()})
    keys("revoke", "revoked")


def spend_and_learn(gateway, provider):
    def answered(*arguments, **more):
        status, _, body = gateway.call(*arguments, **more)
        assert status == 200, body

    for number in range(3):
        answered(f"Day {number}", "daily", headers={"x-tidegate-agent": "reader", "x-tidegate-task": "report"})
        answered(f"Headers {number}", "headers")
    for number in range(2):
        answered(f"Capped {number}", key="capped")
    answered("Whole", headers={"Idempotency-Key": "whole"})
    answered("Streamed", headers={"Idempotency-Key": "streamed"}, stream=True)
    answered("When is high water?", "cached")
    answered("Either", "either")
    for task in ("kept", "given-back"):
        answered(f"Task {task}", headers={"x-tidegate-task": task, "x-tidegate-reserve": "calls=3, tokens=500"})
    gateway.admin("reservations/given-back", "DELETE", key="fleet")
    for fault in ("limit", "concurrency", "no credit", "quota", "invalid"):
        provider.faults[fault] = fault
        assert gateway.call(fault, fault.replace(" ", "-"), headers=ONCE | {"Idempotency-Key": fault})[0] >= 400


def trip_breaker_and_guards(gateway, provider):
    provider.faults["Down"] = "down"
    gateway.call("Down", "down")
    time.sleep(1.2)
    gateway.call("Down", "down", headers=ONCE)
    for agent in ("looper", "forgiven"):
        until(lambda: gateway.call("Again", headers={"x-tidegate-agent": agent})[0] == 429)  # noqa: B023
    gateway.admin("guards/forgiven", "DELETE")
    call = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call_1", "content": "No"}]
    for turns in (4, 7):
        messages = [{"role": "user", "content": "Look"}, *turn * turns]
        gateway.call(None, headers={"x-tidegate-agent": "searcher"}, messages=messages)


def make_gateway_state(fixture, scratch, name, store, clock, kill):
    """The first gateway leaves a snapshot. If `kill` is set, the next two gateways' work is only in the log."""
    with Provider(scratch, "then") as provider, ThreadPoolExecutor() as pool:
        provider.faults = {"alerts": "down", "Slow": "slow"}

        def start(log):
            return Gateway(PROGRAM, fixture, store, scratch / f"{name}-{log}.log", provider.env | clock)

        def stop(gateway):
            gateway.process.terminate()
            assert gateway.process.wait(60) == 0

        with start("first") as first:
            first.call("First", headers={"x-tidegate-agent": "reader"})
            stop(first)
        with start("second") as gateway:
            pool.submit(gateway.call, "Slow", "single", headers={"x-tidegate-agent": "slow"}, stream=True)
            until(lambda: "Slow" in provider.prompts)
            renewed_at = time.monotonic() + 17
            for _ in range(2):
                assert gateway.call("Queued", "single", headers={"x-tidegate-max-wait": "0.2"})[0] == 429
            spend_and_learn(gateway, provider)
            trip_breaker_and_guards(gateway, provider)
            provider.faults["Cut"] = "cut"
            gateway.call("Cut", "cut", headers=ONCE)
            with start("third") as other:
                other.call("Other", headers={"x-tidegate-agent": "reader"})
                stop(other)
            time.sleep(max(0, renewed_at - time.monotonic()))
            if not kill:
                provider.released.set()
                time.sleep(1)
            waiting = sorted({alert["id"] for alert in provider.alerts})
            write_json(fixture / f"{name}.json", gateway.shown() | {"alerts": waiting})
            if not kill:
                stop(gateway)


def check_log(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT body FROM log WHERE position > (SELECT position FROM snapshot)").fetchall()
    missing = [kind for kind in ENTRY_KINDS.split() if not any(kind.encode() in body for (body,) in rows)]
    assert not missing, missing


def make_gateway(fixture, scratch):
    make_keys(fixture)
    for name in ("closed", "killed"):
        store = ["--data-dir", str(scratch / name)]
        make_gateway_state(fixture, scratch, name, store, clock_at(MADE_AT), kill=name == "killed")
        copy_store(scratch / name, fixture / name)
    check_log(fixture / "killed" / "tidegate.db")
    clock = clock_at(MADE_AT)
    with redis_in(scratch, clock) as port:
        make_gateway_state(fixture, scratch, "redis", ["--redis", f"redis://127.0.0.1:{port}"], clock, kill=True)
        subprocess.run(["redis-cli", "-p", port, "save"], check=True, capture_output=True)
    (fixture / "redis").mkdir()
    shutil.copy(scratch / "redis.rdb", fixture / "redis")


def record_runs(runs, path):
    write_json(path.with_suffix(".json"), {"states": runs.states(), "attempts": runs.attempts()})
    path.with_suffix(".audit.jsonl.gz").write_bytes(gzip.compress(runs.command("audit", "export").encode(), mtime=0))


def make_tasks(fixture, scratch):
    runs = Runs(PROGRAM, fixture, {"data_dir": str(scratch / "tasks")}, scratch / "tasks.ledger")
    asks = {"ask": "Ship it?"}
    undone = {"cancelled": asks, "undo-approval": asks}
    undone |= {"undo-failed": asks | {"charge:undo": "error"}, "compensating": asks | {"charge:undo": "hang"}}
    orders = undone | {
        "completed": {"prompt": "Tides", "notes": 500},
        "failed": {"quote": "refusal"},
        "question": {"prompt": "Tides", **asks},
        "answered": asks,
        "parent": {"child": asks},
        "step-failed": {"quote": "error"},
        "in-doubt": {"charge": "error"},
        "running": {"ship": "hang"},
        "charging": {"charge": "hang"},
        # These waits are still pending when the fixture is saved, and have expired before any test reads it.
        "sleeping": {"sleep": 60},
        "held": {"ship": "limit"},
    }
    with Provider(scratch, "then") as provider:
        with runs.worker(provider.env, {"pruned": {}, "parked": asks | {"renamed": True}}):
            until(lambda: (scratch / "tasks" / "workers").exists())
            runs.until_states({"pruned": "completed", "parked": "needs_person"})
        runs.command("tasks", "prune", "--older-than", "0s")
        runs.command("inbox", "approve", "parked", "--by", "dana")
        with runs.worker(provider.env | {"TROUBLE": "1"}, orders):
            runs.until_item("parked", "parked")
            for id in undone:
                runs.until_item(id, "question")
                runs.command("tasks", "cancel", id, "--by", "dana", "--why", "not wanted")
                runs.until_item(id, "undo_approval")
                if id != "undo-approval":
                    runs.command("inbox", "approve", id, "--by", "dana")
            runs.until_item("undo-failed", "undo_failed")
            runs.until_states({"cancelled": "cancelled", "compensating": "compensating", "completed": "completed"})
            runs.until_states({"sleeping": "sleeping", "held": "sleeping"})
    runs.command("inbox", "approve", "answered", "--by", "dana")
    record_runs(runs, fixture / "tasks")
    copy_store(scratch / "tasks", fixture / "tasks")


def make_temporal(fixture, scratch):
    orders = {
        "completed": {},
        "question": {"prompt": "Tides", "ask": "Ship it?"},
        "paged": {"notes": 30_000, "ask": "Ship it?"},
        "answered": {"ask": "Ship it?"},
        "in-doubt": {"charge": "error"},
        "sleeping": {"sleep": 50 * 365 * 86_400},
        "running": {"ship": "hang"},
    }
    states = {id: id if id in ("completed", "sleeping", "running") else "needs_person" for id in orders}
    server = Temporal(scratch)
    try:
        place = {"temporal": server.address, "namespace": server.new_namespace()}
        runs = Runs(PROGRAM, fixture, place, scratch / "temporal.ledger")
        with Provider(scratch, "then") as provider, runs.worker(provider.env | {"TROUBLE": "1"}, orders):
            runs.until_states(states)
            until(lambda: ["running", "ship"] in [attempt[:2] for attempt in runs.attempts()])
        runs.command("inbox", "approve", "answered", "--by", "dana")
        record_runs(runs, fixture / "temporal")
        export_histories(place, fixture / "temporal.histories.json.gz")
    finally:
        server.stop()


def make_batch(fixture, scratch):
    def line(id):
        body = {"model": "plain", "messages": [{"role": "user", "content": id}]}
        body |= {"background": True} if id == "unrepeatable" else {}
        return json.dumps({"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body}) + "\n"

    folder = scratch / "batch"
    folder.mkdir()
    ids = ["answered-1", "answered-2", "rejected", "in-flight", "unrepeatable", "unsent"]
    (folder / "in.jsonl").write_text("".join(map(line, ids)))
    with Provider(scratch, "then") as provider:
        provider.faults = {"rejected": "invalid", "in-flight": "slow", "unrepeatable": "slow"}
        with running(batch_command(PROGRAM, folder), provider.env):
            until(lambda: len(provider.prompts) == 5)
            time.sleep(1)
    copy_store(folder, fixture / "batch")


def main(fixture):
    for make in (make_gateway, make_tasks, make_temporal, make_batch):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_DATA_HOME"] = scratch
            make(fixture, Path(scratch))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
