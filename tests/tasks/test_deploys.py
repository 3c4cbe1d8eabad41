"""Deploying changed task code while runs are in flight, in both languages and on both stores."""

import json
import re
import signal

import pytest
from helpers import until

from .conftest import op


def code(site, name, *ops):
    (file := site.folder / f"{name}.json").write_text(json.dumps({"ops": ops}))
    return str(file)


def events(site, id="run"):
    return [entry["event"]["type"] for entry in site.trail(id)]


@pytest.mark.parametrize(
    ("mistake", "said"),
    [(op("bug", "loger"), "loger"), (op("unawaited", "nap"), "never awaited"), (op("none", "book"), "already")],
)
def test_a_programming_error_parks_the_run_until_it_is_fixed(site, mistake, said):
    book, ship = op("idempotent", "book", undo="idempotent"), op("at_most_once", "ship")
    worker = site.worker()
    worker.start(file=code(site, "code", book, mistake, ship))
    item = site.item("parked")
    assert said in item["message"] and item["choices"] == ["retry", "abort"]
    assert said in worker.log.read_text() or "python" not in worker.process.args[0]
    if mistake["do"] == "bug":
        assert re.search(r'worker\.py", line \d+|workers/script\.rs:\d+', item["traceback"])
    worker.close()
    code(site, "code", book, ship)
    assert site.worker().result() == ["book", "ship"]
    assert site.steps("begin") == ["book", "ship"]


def test_a_boolean_question_accepts_only_true_or_false(site):
    site.worker().start(op("ask", "approve", boolean=True))
    assert site.item("question")["choices"] == ["approve", "reject", "abort"]
    site.workers[0].kill()
    for wrong in ['"no"', '{"approved": false}', "1"]:
        assert "true or false" in site.refused("inbox", "answer", "run", "approve", wrong)
    receipt = site.cli("inbox", "answer", "run", "false")
    assert receipt["waiting_for_worker"] and site.cli("inbox") == []
    assert [run["waiting_for_worker"] for run in site.cli("tasks", "list")] == [True]
    assert site.worker().result() == [False]


def test_old_runs_finish_on_a_worker_whose_code_matches_their_journal(site):
    rest = op("ask", "go"), op("at_most_once", "ship")
    old_code = code(site, "old", op("none", "plan", prompt="Be terse."), *rest)
    new_code = code(site, "new", op("none", "plan", prompt="Be kind."), *rest)
    first, ids = site.worker(), [f"run-{number}" for number in range(12)]
    for id in ids:
        first.start(file=old_code, id=id)
    until(lambda: len(site.cli("inbox")) == len(ids))
    first.close()
    new, old = site.worker(code=new_code), site.worker()
    site.cli("inbox", "approve", "--all", "--search", "run-")
    for id in ids:
        assert new.result(id) == ["plan", True, "ship"] and "parked" not in events(site, id)
    assert {line["worker"] for line in site.ledger("begin") if line["step"] == "ship"} == {
        old.process.pid
    } or site.server


def test_runs_that_no_workers_code_matches_show_the_difference_and_can_be_decided_together(site):
    rest = op("at_most_once", "pay"), op("ask", "go")
    file, worker = code(site, "code", op("none", "plan", prompt="Be terse."), *rest), site.worker()
    for id in ("a-1", "a-2", "b-1", "b-2"):
        worker.start(file=file, id=id)
    until(lambda: len(site.cli("inbox")) == 4)
    worker.close()
    code(site, "code", op("none", "plan", prompt="Be kind."), *rest)
    worker, _ = site.worker(), site.worker()
    site.cli("inbox", "approve", "--all")
    until(lambda: len(site.cli("inbox", "--reason", "parked")) == 4)
    old, new = site.item("parked")["diff"].splitlines()
    assert "Be terse." in old and "Be kind." in new and new in site.run("inbox").stdout
    assert len(site.cli("inbox", "skip", "--all", "--search", "a-")) == 2
    assert worker.result("a-1") == worker.result("a-2") == ["plan", "pay", True]
    until(lambda: len(site.cli("tasks", "list", "--state", "needs_person")) == 2)
    refusal = site.refused("tasks", "cancel", "--all", "--task", "script")
    assert 'Will stay, with no undo: "pay"' in refusal and "--yes" in refusal
    site.cli("tasks", "cancel", "--all", "--yes")
    assert "cancelled" in worker.result("b-1")["error"] and len(site.ledger("begin")) == 8


def test_a_command_that_could_repeat_a_side_effect_warns_first(embedded):
    site, ask = embedded, op("ask", "go")
    worker = site.worker()
    worker.start(file=code(site, "code", op("at_most_once", "pay"), ask))
    worker.start(op("at_most_once", "pay", plan=["fail", "ok"]), id="doubt")
    site.item("question"), site.item("in_doubt")
    worker.close()
    code(site, "code", op("at_most_once", "charge"), ask)
    site.worker()
    site.cli("inbox", "approve", "run")
    site.item("parked")
    assert 'has already run as "pay"' in site.refused("inbox", "skip", "--all")
    assert "happens twice" in site.refused("inbox", "retry", "--all", "--reason", "in_doubt")
    assert [receipt["run"] for receipt in site.cli("inbox", "retry", "--all")] == ["run"]
    for answer, begun in [("n", 2), ("y", 3)]:
        assert "happens twice" in site.on_terminal(answer, "inbox", "retry", "doubt")
        assert site.workers[-1].wait("doubt") and len(site.ledger("begin")) == begun


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_rolling_restart_leaves_no_effect_in_doubt(site, number):
    runs, settings = 200 if number == signal.SIGTERM else 20, {"grace": 10, "lease": 30}
    ids = site.start_without_worker(runs, op("at_most_once", "pay", pause=1.5), op("at_most_once", "ship", pause=1.5))
    for step in ("pay", "ship"):
        worker = site.worker(serve=True, **settings)
        site.until_ledger("begin", step, runs // 2 if site.server else runs)
        worker.process.send_signal(number)
        assert worker.process.wait(30) == 0 or number == signal.SIGINT
    worker = site.worker(**settings)
    assert [worker.wait(id) for id in ids] == ["completed"] * runs
    assert len(site.ledger("begin")) == 2 * runs


def test_paging_continues_after_a_run_that_no_longer_matches_the_filter(site):
    worker = site.worker()
    for id in "abc":
        worker.start(op("ask", "go"), id=id)
        worker.wait(id)
    until(lambda: len(site.cli("tasks", "list", "--state", "needs_person")) == 3)
    site.cli("inbox", "approve", "c")
    until(lambda: len(site.cli("tasks", "list", "--state", "needs_person")) == 2)
    assert [run["id"] for run in site.cli("tasks", "list", "--state", "needs_person", "--after", "c")] == ["b", "a"]


def test_a_run_whose_undo_was_skipped_reports_the_step_as_not_undone(embedded):
    worker = embedded.worker()
    worker.start(op("idempotent", "pay", undo="idempotent", undo_plan=["fail"]), op("raise", "refused"))
    embedded.item("undo_failed")
    embedded.cli("inbox", "skip", "run")
    assert "not undone: pay" in worker.result()["error"]
    assert "not known whether that step still stands" in embedded.refused("tasks", "retry", "run")
