"""Runs Tidegate's programs, both to make the fixtures and to test them."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

from conftest import Server
from helpers import chat, free_port, until

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
# Early in an hour, a day and a month, so that no budget's period ends.
MADE_AT = datetime.fromisoformat("2026-12-10T12:05:00+00:00").timestamp()


def clock_at(moment):
    """Returns the environment for a process whose wall clock starts at `moment`."""
    paths = (path for lib in ("lib*", "lib/*") for path in Path("/usr").glob(f"{lib}/faketime/libfaketimeMT.so.1"))
    library = next(paths, None)
    assert library, "libfaketime is missing; scripts/setup installs it"
    offset = round(moment - time.time())
    return {"LD_PRELOAD": str(library), "FAKETIME": f"{offset:+}", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}


@contextlib.contextmanager
def running(command, env):
    """Runs a process, and kills it when the block exits."""
    with subprocess.Popen(list(map(str, command)), env=os.environ | env, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def redis_in(folder, clock):
    """Yields the port of a Redis server that loads and saves `redis.rdb`. Replicas use its clock."""
    port = str(free_port())
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", folder, "--dbfilename", "redis.rdb"]
    # Redis's own allocator reads the clock while libfaketime is starting, and hangs. The C library's does not.
    with running(command, clock | {"LD_PRELOAD": f"{clock['LD_PRELOAD']} libc.so.6"}):
        until(lambda: b"PONG" in subprocess.run(["redis-cli", "-p", port, "ping"], capture_output=True).stdout)
        yield port


class Gateway(Server):
    """A gateway that uses the configuration and the Tidegate keys in `fixture`."""

    def __init__(self, program, fixture, store, log, env):
        self.keys = json.loads((fixture / "callers.json").read_text())
        super().__init__(["serve", "--config", str(fixture / "tidegate.toml"), *store], log, env, program)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def call(self, prompt, model="plain", key="fleet", headers=None, **fields):
        fields = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": 10} | fields
        return chat(self, {"authorization": f"Bearer {self.keys[key]}", **(headers or {})}, **fields)

    def admin(self, path, method="GET", key="admin"):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=30)) as connection:
            connection.request(method, f"/tidegate/v1/{path}", headers={"authorization": f"Bearer {self.keys[key]}"})
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read() or "null")

    def shown(self):
        """Returns the spending, limits and guard stops that the gateway reports."""
        budgets, pools = self.admin("budgets")[1]["budgets"], self.admin("status")[1]["pools"]
        limits = {
            f"{pool['name']}: {limit['resource']} per {limit['period']}, from {limit['source']}": limit
            for pool in pools
            for limit in pool["limits"]
            if limit["period"]
        }
        return {
            "spent": {f"{one['scope']} {one['name']}": one["spent"] for one in budgets if one["spent"]["tokens"]},
            "pools": sorted(pool["name"] for pool in pools),
            "limits": {name: limit["amount"] for name, limit in limits.items()},
            "used today": {name: limit["used"] for name, limit in limits.items() if limit["period"] == "day"},
            "stopped": sorted(stop["name"] for stop in self.admin("guards")[1]["stopped"]),
        }


class Runs:
    """A store of runs. `place` holds the `Tasks` settings that locate it."""

    def __init__(self, program, fixture, place, ledger):
        self.program, self.fixture, self.place, self.ledger = program, fixture, place, ledger
        ledger.touch()

    def worker(self, env, orders=None):
        command = [sys.executable, self.fixture / "worker.py", json.dumps(self.place), json.dumps(orders or {})]
        return running(command, env | {"LEDGER": str(self.ledger)})

    def command(self, *words):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.place.items()]
        done = subprocess.run([*self.program, *map(str, words), *flags], capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def json(self, *words):
        return json.loads(self.command(*words, "--json"))

    def states(self):
        return {run["id"]: run["state"] for run in self.json("tasks", "list")}

    def until_states(self, states):
        until(lambda: states.items() <= self.states().items())

    def until_item(self, run, reason):
        until(lambda: any((item["run"], item["reason"]) == (run, reason) for item in self.json("inbox")))

    def attempts(self):
        """Returns the run, the step and the idempotency key of each attempt."""
        return [line.split() for line in self.ledger.read_text().splitlines()]


def batch_command(program, folder):
    files = [folder / "in.jsonl", folder / "out.jsonl"]
    return [*program, "batch", *files, "--upstream", "https://main.test", "--concurrency", "2"]
