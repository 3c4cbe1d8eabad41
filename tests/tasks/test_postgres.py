"""What only Postgres has: restarts, lost connections, workers on other machines, TLS and migrations."""

import itertools
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import tidegate
from helpers import until

from .conftest import op, open_site
from .postgres_server import PASSWORD, Postgres, Proxy


@pytest.fixture
def site(tmp_path, postgres):
    yield from open_site(tmp_path, "python", database=postgres)


@pytest.fixture
def site_alone(language, tmp_path):
    """A site with its own server, which the test may stop. Its default would lose the latest commits in a crash."""
    server = Postgres("synchronous_commit=off", "wal_writer_delay=10s")
    yield from open_site(tmp_path, language, database=server)
    server.remove()


@pytest.fixture
def proxy(site):
    proxies = []

    def proxy(on_request):
        proxies.append(Proxy(site.place["postgres"], site.database.port, on_request))
        return proxies[-1].url

    yield proxy
    for each in proxies:
        each.close()


def sql(site, statement):
    return site.database.psql(site.place["postgres"], statement)


def start_payments(workers, runs, steps, pause):
    ops = [op("at_most_once", f"pay-{step}", pause=pause) for step in range(steps)]
    for number, worker in zip(range(runs), itertools.cycle(workers)):
        worker.start(*ops, id=f"run-{number}")
    return [f"run-{number}" for number in range(runs)]


def effect_counts(site):
    return Counter((line["run"], line["step"]) for line in site.ledger("effect"))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGQUIT], ids=["restart", "crash"])
def test_runs_go_on_through_outages_longer_than_the_lease_with_nothing_in_doubt(site_alone, how):
    site = site_alone
    workers = [site.worker(machine, lease=2) for machine in ("one", "two")]
    ids = start_payments(workers, runs=10, steps=40, pause=0.03)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(workers[0].result, ids[0])
        for seconds in (3, 0):
            time.sleep(0.3)
            site.database.stop(how)
            time.sleep(seconds)
            assert len(site.ledger("effect")) < 400
            site.database.start()
        assert len(waiting.result()) == 40
    assert [workers[1].wait(id) for id in ids] == ["completed"] * 10
    assert list(effect_counts(site).values()) == [1] * 400
    assert site.cli("audit", "verify")["fault_count"] == 0


def is_step_commit(data):
    """Whether the request is a call of `commit_step`, which stores an attempt without a transaction block."""
    return b'"attempting"' in data and b"BEGIN" not in data and b"COMMIT\0" not in data


@pytest.mark.parametrize(
    ("runs", "steps", "is_commit"),
    [(6, 20, lambda data: b"COMMIT\0" in data), (1, 50, is_step_commit)],
    ids=["transaction", "one_statement"],
)
def test_a_commit_that_gets_no_answer_is_neither_lost_nor_repeated(site, proxy, runs, steps, is_commit):
    rng, cuts, is_on = random.Random(1), Counter(), False

    def on_request(data):
        cut = rng.choice([None] * 4 + ["before", "after"]) if is_on and is_commit(data) else None
        cuts[cut] += 1
        return cut

    worker, is_on = site.worker(postgres=proxy(on_request)), True
    ids = start_payments([worker], runs=runs, steps=steps, pause=0)
    assert [worker.wait(id) for id in ids] == ["completed"] * runs
    assert list(effect_counts(site).values()) == [1] * runs * steps
    assert cuts["before"] >= 3 and cuts["after"] >= 3
    assert site.cli("audit", "verify")["fault_count"] == 0


def test_a_run_on_its_own_commits_each_step_in_one_statement_even_with_a_large_result(site, proxy):
    requests = []
    worker = site.worker(postgres=proxy(requests.append))
    worker.start(*(op("none", f"large-{step}", size=3000 + step) for step in range(30)))
    assert len(worker.result()) == 30
    # A commit that also polls the store is a transaction.
    assert sum(map(is_step_commit, requests)) >= 20
    assert site.cli("audit", "verify")["fault_count"] == 0


@pytest.mark.parametrize("language", ["python"])
def test_a_crash_of_the_server_loses_no_commit_of_a_run_on_its_own(site_alone):
    site = site_alone
    worker = site.worker(lease=600)
    worker.start(*(op("at_most_once", f"pay-{step}") for step in range(5)), op("at_most_once", "last", plan=["stall"]))
    site.until_ledger("begin", "last")
    worker.kill()
    site.database.stop()
    site.database.start()
    assert [entry["event"]["type"] for entry in site.trail()].count("attempting") == 6


def test_a_frozen_worker_that_wakes_repeats_nothing_and_works_again(site):
    frozen = site.worker("one", lease=1)
    ids = start_payments([frozen], runs=20, steps=30, pause=0.02)
    frozen.process.send_signal(signal.SIGSTOP)
    other = site.worker("two", lease=1)
    assert "needs_person" in {other.wait(id) for id in ids}
    trails = [site.trail(id) for id in ids[-3:]]
    frozen.process.send_signal(signal.SIGCONT)
    until(lambda: "another has taken its runs" in frozen.log.read_text())
    assert [site.trail(id) for id in ids[-3:]] == trails
    for item in site.cli("inbox"):
        assert item["reason"] == "in_doubt" and "may still be running" in item["message"]
        site.cli("inbox", "answer", item["run"], "null")
    other.close()
    assert [frozen.wait(id) for id in ids] == ["completed"] * 20
    assert set(effect_counts(site).values()) == {1}


def test_a_worker_that_freezes_with_the_write_lock_does_not_stop_the_others(site, proxy):
    def on_request(data):
        if is_on and b"COMMIT\0" in data:
            held.append(data)
            time.sleep(20)

    is_on, held = False, []
    site.worker("one", postgres=proxy(on_request), lease=3)
    other, is_on = site.worker("two", lease=3), True
    until(lambda: held)
    began = time.monotonic()
    other.start(op("at_most_once", "pay"))
    assert other.result() == ["pay"] and time.monotonic() - began < 15


def test_a_killed_worker_on_another_machine_loses_its_runs_when_its_lease_ends(site):
    site.worker("one", lease=2).start(op("idempotent", "mail", plan=["stall", "ok"]))
    site.until_ledger("begin", "mail")
    other = site.worker("two", lease=2)
    time.sleep(3)
    assert site.steps("begin") == ["mail"]
    site.workers[0].kill()
    assert other.result() == ["mail"]


def test_an_idle_worker_hears_of_a_new_run_without_polling_for_it(site, proxy):
    requests = []
    site.worker(postgres=proxy(requests.append))
    time.sleep(1)
    requests.clear()
    time.sleep(2)
    assert len(requests) < 40
    with site.client() as client:
        began = time.monotonic()
        for _ in range(10):
            client.start("script", {"ops": []}).result()
        # Each of these would take a second if either side had to wait for its next poll.
        assert time.monotonic() - began < 5


def test_workers_that_start_together_create_the_tables_once_and_leave_the_applications_alone(site):
    sql(site, "CREATE TABLE runs (mine int); INSERT INTO runs VALUES (1)").check_returncode()
    assert "no task has been run" in site.refused("tasks", "list")
    with ThreadPoolExecutor(6) as threads:
        assert (
            list(threads.map(lambda client: (client.runs(), client.close()), [site.client() for _ in range(6)]))
            == [([], None)] * 6
        )
    worker = site.worker()
    worker.start(op("raise", "a \0 byte"))
    assert "a \ufffd byte" in worker.result()["error"]
    assert sql(site, "SELECT * FROM runs").stdout == "1\n"
    for change in ("DELETE FROM tidegate.entries", "UPDATE tidegate.entries SET line = ''"):
        assert "append-only" in sql(site, change).stderr
    assert site.cli("tasks", "prune", "--older-than", "0") == {"pruned": 1}
    assert site.cli("audit", "verify")["fault_count"] == 0
    sql(site, "UPDATE tidegate.format SET version = 99").check_returncode()
    assert "newer Tidegate (format 99" in site.refused("tasks", "list")


def test_tls_is_checked_as_sslmode_says_and_no_error_shows_the_password(site, monkeypatch):
    def error(url):
        try:
            with tidegate.Client(postgres=url):
                return None
        except tidegate.TidegateError as error:
            assert PASSWORD not in str(error)
            return str(error)

    url, authority = site.place["postgres"], f"sslrootcert={site.database.folder / 'ca.pem'}"
    assert error(f"{url}?sslmode=require&channel_binding=require") is None
    assert error(f"{url}?sslmode=verify-ca&{authority}") is None
    assert error(f"{url.replace('127.0.0.1', 'localhost')}?sslmode=verify-full&{authority}") is None
    assert "not valid for name" in error(f"{url}?sslmode=verify-full&{authority}")
    assert "UnknownIssuer" in error(f"{url}?sslmode=verify-full")
    assert "password authentication failed" in error(url.replace(PASSWORD, PASSWORD + "x"))
    assert "does not exist" in error(url + "x")
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert error(url.replace(f":{PASSWORD}", "")) is None
    with pytest.raises(tidegate.InvalidInputError, match="one place"):
        tidegate.Client(postgres=url, data_dir=site.folder).runs()


def test_a_worker_that_has_just_been_declared_lost_starts_no_further_step(site):
    worker = site.worker(lease=600)
    worker.start(op("at_most_once", "pay", pause=1), op("at_most_once", "ship"))
    site.until_ledger("begin", "pay")
    sql(site, "DELETE FROM tidegate.workers").check_returncode()
    until(lambda: "another has taken its runs" in worker.log.read_text())
    assert site.steps("begin") == ["pay"] and site.trail()[-1]["event"]["type"] == "attempting"
    worker.start(op("at_most_once", "pay"), id="next")
    assert worker.result("next") == ["pay"]


def test_a_run_shows_as_waiting_once_its_only_worker_on_another_machine_is_gone(site):
    worker = site.worker("elsewhere", lease=2)
    worker.start(op("idempotent", "mail", plan=["stall"]))
    time.sleep(2.5)
    assert site.show()["steps"][0]["status"] == "running"
    worker.kill()
    until(lambda: site.show()["waiting_for_worker"])
    assert site.show()["steps"][0]["status"] == "interrupted"
