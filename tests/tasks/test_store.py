"""The SQLite task store when it is shared, frozen, full, damaged, tampered with or pruned."""

import contextlib
import hashlib
import json
import resource
import signal
import sqlite3
import sys
import urllib.error
import urllib.request

import pytest
from helpers import get, until

from .conftest import op


def sql(site, script):
    with contextlib.closing(sqlite3.connect(site.folder / "state" / "tasks.db")) as store:
        store.executescript(script)


def test_a_worker_takes_over_runs_only_from_a_dead_worker(embedded):
    first, second = embedded.worker(), embedded.worker()
    for number in range(20):
        (first, second)[number % 2].start(
            op("at_most_once", "pay"), op("idempotent", "a", pause=0.01), id=f"run-{number}"
        )
    first.start(op("idempotent", "cut", plan=["hang", "ok"]))
    assert [second.result(f"run-{number}") for number in range(20)] == [["pay", "a"]] * 20
    embedded.until_ledger("effect", "cut")
    assert len(embedded.ledger("begin")) == 41
    first.kill()
    assert second.result() == ["cut"]


def test_a_worker_that_lost_its_lease_cannot_commit(embedded):
    frozen = embedded.worker(lease=1)
    frozen.start(op("reconciled", "pay", pause=0.5), op("at_most_once", "ship"))
    embedded.until_ledger("begin", "pay")
    frozen.process.send_signal(signal.SIGSTOP)
    other = embedded.worker(lease=1)
    assert "may still be running" in embedded.item("in_doubt")["message"]
    frozen.process.send_signal(signal.SIGCONT)
    until(lambda: "has taken its runs" in frozen.log.read_text())
    embedded.cli("inbox", "answer", "run", "pay", '"checked"')
    assert other.result() == frozen.result() == ["checked", "ship"]
    assert embedded.steps("begin") == ["pay", "ship"]


def test_the_lease_is_renewed_during_a_long_step(embedded):
    worker = embedded.worker(lease=1)
    embedded.worker(lease=1)
    worker.start(op("at_most_once", "slow", pause=1.5))
    assert worker.wait() == "completed"


@pytest.mark.skipif(sys.platform != "linux", reason="another process's limits can be set only on Linux")
def test_a_full_disk_is_an_error_and_a_result_is_saved_once_there_is_space(embedded):
    worker = embedded.worker()
    worker.start(op("at_most_once", "pay", pause=0.3), op("none", "next"))
    embedded.until_ledger("begin", "pay")
    room = (embedded.folder / "state" / "tasks.db-wal").stat().st_size
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    assert "tasks.db: disk" in worker.result()["error"]
    assert "tasks.db: disk" in worker.start(op("none", "a"), id="refused")["error"]
    assert embedded.steps("begin") == ["pay"]
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert worker.result() == ["pay", "next"]
    assert [run["id"] for run in embedded.cli("tasks", "list")] == ["run"]


@pytest.fixture
def finished(embedded):
    """A store with one completed run and one run waiting for an answer, and no worker."""
    worker = embedded.worker()
    worker.start(op("at_most_once", "pay"), op("none", "large", size=5000), id="done")
    worker.start(op("at_most_once", "pay"), op("ask", "go"))
    assert (worker.wait("done"), worker.wait()) == ("completed", "needs_person")
    worker.close()
    return embedded


@pytest.mark.parametrize(
    ("tampering", "finding"),
    [
        ("UPDATE entries SET line = replace(line, '\"pay\"', '\"pax\"') WHERE run = 1", "does not match its hash"),
        ("DELETE FROM entries WHERE run = 1 AND line LIKE '%\"entry\":3,%'", "entry 3"),
        ("DELETE FROM entries WHERE position = (SELECT max(position) FROM entries WHERE run = 1)", "is missing"),
        ("UPDATE stored SET value = '\"other\"'", "missing or altered"),
        ("UPDATE runs SET state = 'failed' WHERE number = 1", "is listed as failed"),
        ("DELETE FROM entries WHERE run = 1; DELETE FROM runs WHERE number = 1", "runs before"),
    ],
)
def test_audit_verify_detects_tampering(finished, tampering, finding):
    with pytest.raises(sqlite3.IntegrityError, match="append-only"):
        sql(finished, "DELETE FROM entries")
    sql(finished, "DROP TRIGGER entries_stay; DROP TRIGGER entries_go_by_pruning;" + tampering)
    verified = finished.run("audit", "verify")
    assert verified.returncode == 1 and finding in verified.stdout


def test_an_export_can_be_verified_without_tidegate_and_reveals_deleted_runs(finished):
    export, heads = finished.folder / "trail.jsonl", {}
    export.write_text(finished.run("audit", "export").stdout)
    for line in export.read_text().splitlines():
        record, text = json.loads(line), line[83:-1]
        run = record.get("entry", {}).get("run")
        assert hashlib.sha256(((heads.get(run, "") if run else "") + text).encode()).hexdigest() == record["hash"]
        heads[run] = record["hash"]
    assert set(heads) == {"done", "run", None}
    finished.cli("inbox", "approve", "run")
    finished.cli("tasks", "prune", "--older-than", "0")
    assert finished.cli("audit", "verify", "--against", export)["fault_count"] == 0
    sql(
        finished,
        "DROP TRIGGER entries_go_by_pruning; DELETE FROM entries WHERE run = 2; DELETE FROM runs WHERE number = 2",
    )
    assert 'the exported run "run" is missing' in finished.run("audit", "verify", "--against", export).stdout


def test_a_pruned_run_is_deleted_and_its_id_never_runs_again(finished):
    assert finished.cli("tasks", "prune") == {"pruned": 0}
    assert "with its unit" in finished.refused("tasks", "prune", "--older-than", "30")
    assert finished.cli("tasks", "prune", "--older-than", "0s") == {"pruned": 1}
    assert b"xxxxx" not in b"".join(file.read_bytes() for file in (finished.folder / "state").glob("tasks.db*"))
    worker = finished.worker()
    assert worker.start(op("at_most_once", "pay"), op("none", "large", size=5000), id="done") == "done"
    assert "completed, and has been pruned" in worker.result("done")["error"]
    assert len(finished.ledger("begin")) == 3 and finished.show()["steps"]


def test_a_damaged_run_goes_to_the_inbox_and_other_runs_continue(finished):
    finished.cli("inbox", "approve", "run")
    sql(
        finished,
        "CREATE TABLE backup AS SELECT * FROM entries; DROP TRIGGER entries_stay;"
        "UPDATE entries SET line = 'garbage' WHERE run = 2 AND line LIKE '%attempting%'",
    )
    worker = finished.worker()
    assert "journal is damaged" in worker.result()["error"]
    worker.start(op("none", "a"), id="other")
    assert worker.result("other") == ["a"]
    assert finished.steps("begin").count("pay") == 2
    assert "cannot be read" in finished.item("damaged")["message"] and finished.show()["items"]
    assert "is damaged" in finished.refused("inbox", "retry", "run")
    sql(finished, "UPDATE entries SET line = backup.line FROM backup WHERE backup.position = entries.position")
    finished.cli("inbox", "retry", "run")
    assert worker.result() == ["pay", True]


@pytest.mark.parametrize("cancelled", ["run/kid", "run"])
def test_a_damaged_run_can_be_cancelled_and_its_parent_is_told(embedded, cancelled):
    worker = embedded.worker()
    worker.start(op("child", "kid", op("ask", "go")))
    embedded.item("question")
    worker.close()
    embedded.cli("inbox", "approve", "run/kid")
    sql(embedded, "DROP TRIGGER entries_stay; UPDATE entries SET line = 'x' WHERE run = 2 AND line LIKE '%asked%'")
    worker = embedded.worker()
    assert embedded.item("damaged")["run"] == "run/kid"
    embedded.cli("tasks", "cancel", cancelled)
    assert "cancelled by" in worker.result()["error"]
    assert "nothing was undone" in embedded.show("run/kid")["error"] and embedded.cli("inbox") == []


def test_a_command_that_a_frozen_worker_has_not_read_shows_as_done(embedded):
    worker = embedded.worker()
    worker.start(op("all", None, op("ask", "go"), op("none", "busy", plan=["hang"])))
    embedded.item("question")
    worker.process.send_signal(signal.SIGSTOP)
    embedded.cli("inbox", "approve", "run", "--by", "ada")
    assert embedded.cli("inbox") == [] and embedded.cli("tasks", "list")[0]["state"] == "running"
    assert [(item["how"], item["by"]) for item in embedded.show()["closed_items"]] == [("approve", "ada")]


@pytest.mark.parametrize("fault", ["newer", "garbage", "torn"])
def test_a_newer_or_corrupt_store_is_refused_and_left_alone(finished, fault):
    file = finished.folder / "state" / "tasks.db"
    if fault == "newer":
        sql(finished, "PRAGMA user_version = 99")
    else:
        content = file.read_bytes()
        file.write_bytes((content[:4096] if fault == "torn" else b"").ljust(len(content), b"?"))
    before = file.read_bytes()
    message = {"newer": "written by a newer Tidegate", "garbage": "not a database", "torn": "malformed"}[fault]
    assert message in finished.refused("tasks", "list")
    with pytest.raises(AssertionError, match=message):
        finished.worker()
    assert file.read_bytes() == before


def test_the_cli_escapes_caller_supplied_text_and_explains_its_errors(embedded):
    assert "no task has been run" in embedded.refused("tasks", "list")
    embedded.worker().start(op("raise", "\x1b[2J\nforged"), id="failed")
    embedded.workers[0].start(op("none", "a"), op("ask", "go", question="\x9b2J"))
    embedded.item("question")
    shown = "".join(
        embedded.run(*words).stdout
        for words in (["tasks", "list"], ["tasks", "show", "failed"], ["tasks", "show", "run"], ["inbox"])
    )
    assert "\x1b" not in shown and "\nforged" not in shown and "answer | approve | reject | abort" in shown
    assert "Write true, false" in embedded.refused("inbox", "answer", "run", "go", "no")
    assert "takes one of" in embedded.refused("inbox", "retry", "run")
    assert [run["id"] for run in embedded.cli("tasks", "list", "--after", "run")] == ["failed"]


def test_the_admin_api_lists_answers_and_cancels_runs(embedded, start):
    gateway = start("serve", "--upstream", "http://127.0.0.1:9", "--data-dir", embedded.place["data_dir"])

    def post(path, **body):
        try:
            with urllib.request.urlopen(f"{gateway.url}/tidegate/v1/{path}", json.dumps(body).encode(), 30) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            return error.code

    assert get(gateway, "/tidegate/v1/inbox") == {"items": [], "count": 0}
    worker = embedded.worker()
    worker.start(op("ask", "first"), op("ask", "second"), id="a/b é")
    worker.wait("a/b é")
    [item] = get(gateway, "/tidegate/v1/inbox?limit=5")["items"]
    answer = {"run": item["run"], "entry": item["entry"], "choice": "answer", "value": None, "by": "ticket 5"}
    assert (post("inbox", **answer)["early"], post("inbox", **answer)) == (False, 409)
    assert (post("inbox", **answer | {"run": "other"}), post("inbox", choice="maybe")) == (404, 400)
    assert post("tasks/a%2Fb%20%C3%A9/cancel")["state"] == "cancelled"
    assert get(gateway, "/tidegate/v1/tasks/a%2Fb%20%C3%A9")["steps"][0]["status"] == "completed"
    assert len(get(gateway, "/tidegate/v1/tasks?state=cancelled")["runs"]) == 1
