"""Faults under load, on real processes: every call ends in an answer or a typed error, and nothing stays reserved."""

import contextlib
import http.client
import json
import re
import resource
import signal
import sys
import time
from collections import Counter
from datetime import datetime
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from helpers import chat, fault, get, stats, until
from tasks.conftest import op, open_site

from .load import Load, counters
from .provider import FAULTS

HOUR, DAY = 3600, 86400
ONE_SLOT = "[providers.main]\nkind = 'openai'\nlimits = [{ concurrency = 1 }]\n"
SHORT_TIMEOUTS = "[timeouts]\nreply = 0.5\nfirst_content = 0.5\nsilence = 0.5\nno_progress = 0.5\nunread = 2\n"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit or LD_PRELOAD")


def unread_call(gateway, headers, text="When is high water?"):
    connection = http.client.HTTPConnection(urlsplit(gateway.url).netloc, timeout=30)
    body = {"model": "sim", "stream": True, "messages": [{"role": "user", "content": text}]}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    return connection


@pytest.mark.parametrize("family", FAULTS)
def test_the_gateway_recovers_from_provider_faults(family, provider, serve):
    with Load(provider, [serve(config=SHORT_TIMEOUTS)]) as load:
        load.wait_for_answers(20)
        load.inject(FAULTS[family])
        load.wait_for_answers()
    assert not [call for call in load.calls if call.fault and call.outcome == "answered"]
    until(lambda: not provider.misbehaving)
    load.check_recovery()


@pytest.mark.parametrize("frozen", [True, False], ids=["freezes", "restarts"])
def test_no_call_fails_when_redis_freezes_or_restarts(frozen, provider, serve, redis):
    server = redis()
    with Load(provider, [serve("--redis", server.url) for _ in range(2)]) as load:
        load.wait_for_answers()
        server.process.send_signal(signal.SIGSTOP) if frozen else server.kill()
        load.until_degraded()
        load.wait_for_answers()
        server.process.send_signal(signal.SIGCONT) if frozen else server.start()
        load.until_healthy()
        load.wait_for_answers()
    assert not load.failures()
    # Each replica may have admitted one call that the other never saw.
    load.check_recovery(extra_slots=2, extra_calls=2)


def test_killing_a_replica_fails_only_its_own_calls(store, provider, serve):
    dying, living = serve(*store), serve(*store)
    with Load(provider, [dying, living]) as load:
        load.wait_for_answers()
        load.until(lambda: get(dying, "/tidegate/v1/status")["in_flight"])
        load.kill(dying)
        load.until_healthy()
        load.gateways = [living, serve(*store)]
        load.wait_for_answers()
    assert set(load.failures()) <= {"cut off"}
    load.check_recovery(extra_calls=1)


@contextlib.contextmanager
def full_disk(process, room=0):
    """Simulates a full disk: the process cannot write any file past `room` bytes."""
    before = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, before[1]))
    yield
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, before)


@linux_only
def test_a_full_disk_fails_no_call_and_loses_no_spending(provider, serve):
    gateway = serve("--log-calls")
    with Load(provider, [gateway]) as load:
        load.wait_for_answers()
        with full_disk(gateway.process):
            load.until_degraded()
            logged = gateway.log.stat().st_size
            load.wait_for_answers()
            assert gateway.log.stat().st_size == logged
        load.until_healthy()
        load.wait_for_answers()
        load.until(lambda: gateway.log.stat().st_size > logged)
    assert not load.failures()
    load.check_recovery()

    # The spending from while the disk was full has since been saved.
    def spent(gateway):
        return {one["scope"]: one["spent"]["tokens"] for one in get(gateway, "/tidegate/v1/budgets")["budgets"]}

    successor = serve()
    until(lambda: spent(successor) == spent(gateway))


@pytest.fixture
def site(tmp_path):
    yield from open_site(tmp_path, "python")


@linux_only
def test_a_full_disk_on_a_worker_loses_no_accepted_run_and_repeats_no_effect(site):
    worker, ids, started, refused = site.worker(), map("run-{}".format, count()), [], []
    steps = [op(effect, f"{effect}-{n}", pause=0.02) for n in range(3) for effect in ("at_most_once", "idempotent")]

    def start_runs(number):
        for _ in range(number):
            reply = worker.start(*steps, id=(id := next(ids)))
            assert reply == id or "tasks.db: disk" in reply["error"]
            (started if reply == id else refused).append(id)

    start_runs(20)
    # Too small for the store to grow, but large enough for the steps' ledger.
    with full_disk(worker.process, room=(site.folder / "state" / "tasks.db-wal").stat().st_size):
        until(lambda: start_runs(1) or len(refused) >= 10)
    until(lambda: start_runs(1) or started[-1] not in started[:20])
    start_runs(10)
    until(lambda: not site.cli("tasks", "list", "--state", "running"))
    assert [worker.result(id) for id in started] == [[step["name"] for step in steps]] * len(started)
    effects = Counter((line["run"], line["step"]) for line in site.ledger("effect"))
    assert effects == {(id, step["name"]): 1 for id in started for step in steps}
    assert site.cli("inbox") == [] and site.cli("audit", "verify")["fault_count"] == 0


class WallClock:
    """A fake wall clock for processes started with `env`. It starts at noon, so that no jump resets daily quotas."""

    def __init__(self, folder):
        libraries = [
            path for lib in ("lib*", "lib/*") for path in Path("/usr").glob(f"{lib}/faketime/libfaketimeMT.so.1")
        ]
        assert libraries, "libfaketime is missing; scripts/setup installs it"
        self.file, self.to_noon = folder / "clock", round(12 * HOUR - time.time() % DAY)
        self.env = {"LD_PRELOAD": str(libraries[0]), "FAKETIME_TIMESTAMP_FILE": str(self.file)}
        self.env |= {"FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
        self.set(0)

    def set(self, hours):
        self.offset = self.to_noon + hours * HOUR
        draft = self.file.with_suffix(".new")
        draft.write_text(f"{self.offset:+}\n")
        draft.replace(self.file)

    def shows_in_the_log_of(self, gateway):
        stamp = re.findall(r"\d{4}-\d\d-\d\dT[\d:.]+Z", gateway.log.read_text())[-1]
        return abs(datetime.fromisoformat(stamp).timestamp() - time.time() - self.offset) < HOUR / 2


@linux_only
@pytest.mark.parametrize("hours", [3, -3], ids=["forward", "back"])
def test_no_call_fails_when_the_wall_clock_jumps_and_is_corrected(hours, store, provider, serve, tmp_path):
    clock = WallClock(tmp_path)
    gateways = [serve(*store, "--log-calls", env=clock.env) for _ in range(2)]
    with Load(provider, gateways) as load:
        load.wait_for_answers(20)
        for error in (hours, 0):
            clock.set(error)
            load.until(lambda: all(map(clock.shows_in_the_log_of, gateways)))
            load.wait_for_answers()
    assert not load.failures()
    load.check_recovery()


@linux_only
def test_a_call_keeps_its_slot_when_the_clock_jumps(start, sim, tmp_path):
    clock = WallClock(tmp_path)
    gateway = start("serve", "--upstream", sim.url, "--log-calls", config=ONE_SLOT, env=clock.env)
    with contextlib.closing(unread_call(gateway, fault("stall"))):
        until(lambda: stats(sim)["in_flight"])
        clock.set(3)
        assert [chat(gateway, {"x-tidegate-max-wait": "0.5"})[0] for _ in range(2)] == [429, 429]
        until(lambda: clock.shows_in_the_log_of(gateway))
    assert chat(gateway)[0] == 200


def test_a_caller_that_never_reads_loses_its_slot(provider, start):
    gateway = start("serve", "--upstream", provider.url, config=ONE_SLOT + SHORT_TIMEOUTS)
    with contextlib.closing(unread_call(gateway, {}, "deaf: a flood")):
        until(lambda: provider.faults_met)
        until(lambda: not provider.misbehaving and not counters(gateway), seconds=15)
        assert chat(gateway, stream=False)[0] == 200
