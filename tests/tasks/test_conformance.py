"""Task behaviour that is the same in Python and Rust, on SQLite and on Temporal.

The tests make a person's decisions through the `tidegate` command.
"""

import asyncio
import base64
import json
import time

import pytest
import tidegate
from helpers import respond, stats, until
from standardwebhooks import Webhook

from .conftest import op


def test_steps_run_in_order_or_in_parallel_and_each_run_id_runs_once(site):
    worker = site.worker()
    both = op("all", None, op("none", "slow", pause=0.5), op("idempotent", "quick"))
    ops = op("at_most_once", "pay"), both, op("sleep", "rest", seconds=0.1), op("none", "large", size=3_000_000)
    for _ in range(2):
        assert worker.start(*ops) == "run"
        assert worker.result() == ["pay", ["slow", "quick"], None, 3_000_000]
    assert site.steps("effect") == ["pay", "quick", "slow", "large"]
    assert "has another input" in worker.start(op("none", "other"))["error"]
    assert "is of the task script" in worker.start(*ops, task="reserving")["error"]
    assert "no run" in worker.result("unknown")["error"]
    assert site.cli("audit", "verify")["fault_count"] == 0


@pytest.mark.parametrize("effect", ["none", "idempotent"])
def test_after_a_crash_only_the_interrupted_step_reruns_with_the_same_idempotency_key(site, effect):
    site.worker().start(op("at_most_once", "pay"), op(effect, "cut", plan=["hang", "ok"]))
    site.until_ledger("effect", "cut")
    assert site.restart().result() == ["pay", "cut"]
    pay, first, second = site.ledger("begin")
    assert (first["attempt"], second["attempt"]) == (1, 2)
    assert first["key"] == second["key"] != pay["key"]


@pytest.mark.parametrize(
    ("choice", "result", "effects"),
    [(["answer", "run", "pay", '"by hand"'], ["by hand"], 1), (["retry", "run"], ["pay"], 2)],
)
def test_an_interrupted_at_most_once_step_waits_for_a_person(site, choice, result, effects):
    site.worker().start(op("at_most_once", "pay", plan=["hang", "ok"]))
    site.until_ledger("effect", "pay")
    site.workers[0].kill()
    assert site.server or site.show()["steps"][0]["status"] == "interrupted"
    worker = site.worker()
    assert worker.wait() == "needs_person"
    assert site.item("in_doubt")["value"]["name"] == "pay"
    assert "one by one" in site.refused("tasks", "retry", "run")
    assert site.steps("begin") == ["pay"]
    site.cli("inbox", *choice)
    assert (worker.result(), len(site.ledger("effect"))) == (result, effects)


@pytest.mark.parametrize(("cut", "seen", "result"), [("hang", "effect", "found"), ("stall", "begin", "pay")])
def test_reconcile_resolves_a_step_in_doubt(site, cut, seen, result):
    site.worker().start(op("reconciled", "pay", plan=[cut, "ok"]))
    site.until_ledger(seen, "pay")
    worker = site.restart()
    if site.server and cut == "stall":
        # On Temporal, a lost worker may be merely disconnected and still running the step.
        assert "not taken effect so far" in site.item("in_doubt")["message"]
        site.cli("inbox", "retry", "run")
    assert worker.result() == [result]
    assert site.steps("effect") == site.steps("reconcile") == ["pay"]


def test_a_timed_out_step_is_retried_if_idempotent_and_otherwise_is_in_doubt(site):
    worker = site.worker()
    worker.start(
        op("timed", "a", plan=["hang", "ok"]),
        op("timed", "b", plan=["fail"], catch=True),
        op("timed_once", "c", plan=["hang"]),
    )
    assert "timed out" in site.item("in_doubt")["message"]
    site.cli("inbox", "answer", "run", "c", "null")
    assert worker.result() == ["a", "caught", None]
    assert site.steps("begin") == ["a", "a", "b", "b", "b", "c"]


def test_a_step_with_no_retries_left_goes_to_the_inbox_and_can_be_retried_or_aborted(site):
    worker = site.worker()
    worker.start(op("none", "flaky", plan=["fail"]))
    assert "as planned" in site.item("failed")["message"]
    site.cli("tasks", "retry", "run")
    site.until_ledger("begin", "flaky", 6)
    assert "attempt 6" in site.item("failed")["message"]
    site.cli("inbox", "abort", "run", "--by", "on-call", "--why", "hopeless")
    assert 'aborted at "flaky" by on-call (hopeless)' in worker.result()["error"]
    assert [line["attempt"] for line in site.ledger("begin")] == [1, 2, 3, 4, 5, 6]


def test_a_retry_after_wait_survives_a_restart_and_uses_no_attempt(site):
    site.worker().start(op("none", "limited", plan=["throttle", "ok"], wait=4))
    site.until_state("sleeping")
    due = site.show()["steps"][0]["due"]
    assert site.restart().result() == ["limited"]
    assert time.time() >= due
    assert [line["attempt"] for line in site.ledger("begin")] == [1, 1]


def test_an_answer_applies_once_and_may_come_early_or_with_no_worker(site):
    worker = site.worker()
    worker.start(
        op("ask", "first", question={"plan": "é"}), op("ask", "second"), op("ask", "third", timeout=0.2, catch=True)
    )
    assert site.item("question")["value"] == {"plan": "é"}
    assert site.cli("inbox", "answer", "run", "second", "[2]")["early"]
    assert "answered already" in site.refused("inbox", "answer", "run", "second", "3")
    worker.close()
    assert not site.cli("inbox", "approve", "run", "--by", "finance", "--why", "within budget")["early"]
    assert "answered already" in site.refused("inbox", "reject", "run", "first")
    assert site.worker().result() == [True, [2], "caught"]
    assert {"type": "answered", "step": "first", "choice": "approve", "by": "finance", "why": "within budget"} in [
        entry["event"] for entry in site.trail()
    ]


def test_an_answer_in_time_counts_however_late_a_worker_reads_it(site):
    site.worker().start(op("ask", "go", timeout=4))
    deadline = site.item("question")["deadline"]
    site.workers[0].kill()
    site.cli("inbox", "approve", "run")
    until(lambda: time.time() > deadline)
    assert site.worker().result() == [True]


@pytest.mark.parametrize(("questions", "state"), [(["go"], "completed"), (["go", "other"], "needs_person")])
def test_wait_does_not_report_a_question_whose_answer_is_queued(site, questions, state):
    site.worker().start(op("all", None, *(op("ask", name) for name in questions)))
    until(lambda: len(site.cli("inbox")) == len(questions))
    site.workers[0].kill()
    site.cli("inbox", "answer", "run", "go", "true")

    async def wait():
        async with tidegate.Tasks(**site.place) as onlooker:
            waiting = asyncio.ensure_future(onlooker.run("run").wait())
            await asyncio.sleep(0.5)
            assert state == "needs_person" or not waiting.done()
            await asyncio.to_thread(site.worker)
            return await asyncio.wait_for(waiting, 60)

    assert asyncio.run(wait()) == state


def test_a_question_that_loses_a_race_leaves_the_inbox_for_good(site):
    worker = site.worker()
    worker.start(
        op("race", None, op("ask", "late"), op("sleep", "timer", seconds=0.2)), op("idempotent", "a"), op("ask", "last")
    )
    until(lambda: [item["step"] for item in site.cli("inbox")] == ["last"])
    worker.close()
    site.cli("inbox", "approve", "run")
    assert site.worker().result() == [None, "a", True]
    assert [entry["event"]["step"] for entry in site.trail() if entry["event"]["type"] == "asked"] == ["late", "last"]


def test_undo_runs_in_reverse_order_through_a_crash_an_approval_and_a_failure(site):
    site.worker().start(
        op("idempotent", "book", undo="idempotent", undo_plan=["fail", "fail", "fail", "ok"]),
        op("at_most_once", "pay", undo="idempotent"),
        op("unapproved", "mail", undo="idempotent", undo_plan=["stall", "ok"]),
        op("at_most_once", "ship", undo="idempotent", plan=["refuse"]),
    )
    site.until_ledger("begin", "mail:undo")
    assert site.show()["state"] == "compensating"
    worker = site.restart()
    assert site.item("undo_approval")["step"] == "pay:undo"
    assert site.steps("effect") == ["book", "pay", "mail", "mail:undo"]
    site.cli("inbox", "approve", "run")
    assert site.item("undo_failed")["step"] == "book:undo"
    site.cli("inbox", "retry", "run")
    assert worker.result()["error"].endswith("failed: declined")
    undone = [(line["step"], line["undone"]) for line in site.ledger("effect")[3:]]
    assert undone == [("mail:undo", "mail"), ("pay:undo", "pay"), ("book:undo", "book")]
    assert "has been undone" in site.refused("tasks", "retry", "run")


def test_undo_waits_for_a_step_in_doubt(site):
    worker = site.worker()
    worker.start(op("idempotent", "book", undo="idempotent"), op("unapproved", "pay", undo="idempotent", plan=["fail"]))
    site.item("in_doubt")
    site.cli("tasks", "cancel", "run")
    assert (site.show()["state"], site.steps("effect")) == ("needs_person", ["book"])
    site.cli("inbox", "answer", "run", "pay", "1")
    assert "cancelled by" in worker.result()["error"]
    assert site.steps("effect") == ["book", "pay:undo", "book:undo"]


def test_cancelling_stops_steps_and_children_but_lets_a_side_effect_finish(site):
    worker = site.worker()
    child = op("child", "kid", op("idempotent", "inner", undo="idempotent"), op("sleep", "long", seconds=86400))
    worker.start(
        op("all", None, child, op("none", "read", plan=["hang"]), op("unapproved", "pay", pause=1.5, undo="idempotent"))
    )
    site.until_ledger("begin", "pay")
    site.until_ledger("effect", "inner")
    site.cli("tasks", "cancel", "run", "--by", "ops")
    assert "cancelled by ops" in worker.result()["error"]
    assert sorted(site.steps("effect")) == ["inner", "inner:undo", "pay", "pay:undo", "read"]
    assert {run["id"]: run["state"] for run in site.cli("tasks", "list")} == {
        "run": "cancelled",
        "run/kid": "cancelled",
    }


def test_a_failed_run_is_retried_from_where_it_failed_with_its_child(site):
    worker = site.worker()
    handled = op("at_most_once", "card", plan=["refuse", "ok"], catch=True)
    worker.start(handled, op("child", "kid", op("at_most_once", "pay"), op("none", "send", plan=["refuse", "ok"])))
    assert "declined" in worker.result()["error"]
    assert "is a child" in site.refused("tasks", "retry", "run/kid")
    site.cli("tasks", "retry", "run")
    assert worker.result() == ["caught", ["pay", "send"]]
    assert site.steps("effect") == ["pay", "send"]


@pytest.fixture
def edit(site):
    """Starts a run that pays and then waits. Returns a function that restarts its worker with edited code."""
    file = site.folder / "code.json"

    def edit(*ops):
        if site.workers:
            site.workers[-1].close()
        file.write_text(json.dumps({"ops": [*ops, op("ask", "go"), op("at_most_once", "ship")]}))
        return site.worker()

    edit(op("none", "plan"), op("at_most_once", "pay")).start(file=file)
    site.item("question")
    return edit


def test_runs_continue_after_a_compatible_code_edit(site, edit):
    worker = edit(op("none", "added"), op("at_most_once", "pay"))
    site.cli("inbox", "approve", "run", "go")
    assert worker.result() == ["added", "pay", True, "ship"]
    assert site.steps("effect") == ["plan", "pay", "added", "ship"]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (op("at_most_once", "charge"), "passes over"),
        (op("at_most_once", "pay", cents=5), "another input"),
        (op("idempotent", "pay"), "is now"),
    ],
)
def test_a_run_whose_code_contradicts_its_journal_is_parked_until_the_code_is_fixed(site, edit, changed, message):
    edit(op("none", "plan"), changed)
    site.cli("inbox", "approve", "run", "go")
    assert message in site.item("parked")["message"]
    assert site.steps("begin") == ["plan", "pay"]
    assert edit(op("none", "plan"), op("at_most_once", "pay")).result() == ["plan", "pay", True, "ship"]


def test_skipping_a_parked_run_continues_it_with_the_new_code(site, edit):
    worker = edit(op("idempotent", "notify"), op("at_most_once", "pay"))
    site.cli("inbox", "approve", "run", "go")
    site.item("parked")
    site.cli("inbox", "skip", "run")
    assert worker.result() == ["notify", "pay", True, "ship"]
    assert site.steps("effect") == ["plan", "pay", "notify", "ship"]


def test_a_duplicate_step_name_or_an_oversized_result_is_reported_and_not_retried(site):
    worker = site.worker()
    worker.start(op("none", "a"), op("none", "a"))
    assert 'has a step "a" already' in site.item("parked")["message"]
    worker.start(op("none", "huge", size=17 << 20), id="other")
    assert "over the limit of 16 MB" in site.item("failed")["message"]
    assert site.steps("begin") == ["a", "huge"]


def test_closing_lets_a_step_finish_and_the_next_worker_resumes_the_run(site):
    worker = site.worker()
    worker.start(
        op("all", None, op("at_most_once", "pay", pause=0.4), op("none", "read", plan=["hang", "ok"])),
        op("none", "last"),
    )
    site.until_ledger("begin", "pay")
    site.until_ledger("begin", "read")
    worker.close()
    assert site.worker().result() == [["pay", "read"], "last"]
    assert sorted(site.steps("begin")) == ["last", "pay", "read", "read"]


def test_a_recorded_model_call_is_not_repeated_after_a_restart(site, sim):
    site.worker(provider=sim.url).start(op("model", "chat", turns=3), op("none", "cut", plan=["hang", "ok"]))
    site.until_ledger("begin", "cut")
    assert site.restart(provider=sim.url).result() == [6, "cut"]
    assert stats(sim)["served"] == 3
    assert all(step["cost"] > 0 for step in site.show()["steps"][:3])


def test_a_task_sleeps_until_the_daily_quota_covers_its_reservation(site, sim):
    config = site.folder / "tidegate.toml"
    config.write_text(f"[providers.sim]\nkind = 'openai'\nbase_url = '{sim.url}'\n[[providers.sim.limits]]\nrpd = 6\n")
    worker = site.worker(provider=sim.url, config=str(config))
    worker.start(op("model", "chat", turns=4), task="reserving")
    assert worker.result() == [8]
    worker.start(op("model", "chat", turns=4), task="reserving", id="second")
    site.until_state("sleeping", "second")
    assert site.show("second")["steps"][0]["due"] > time.time() and stats(sim)["served"] == 4


def test_a_final_error_is_not_retried_by_the_step(site, start):
    sim = start("sim", "--fault-rate", "1", "--latency", "0")
    site.worker(provider=sim.url).start(op("model", "chat"))
    assert "server_error" in site.item("failed")["message"]
    assert stats(sim)["faults"] == 3


def test_an_inbox_item_is_sent_to_the_webhook_until_it_is_accepted(site, serve_http):
    secret, heard = "whsec_" + base64.b64encode(b"a secret of some length").decode(), []

    def receive(request):
        body = request.rfile.read(int(request.headers["content-length"]))
        heard.append(Webhook(secret).verify(body, dict(request.headers)))
        request.headers.replace_header("content-length", "0")
        respond(request, {}, 500 if len(heard) == 1 else 200)

    site.worker(webhook=f"http://127.0.0.1:{serve_http(receive)}/hook", secret=secret).start(
        op("ask", "<!channel>", question=5)
    )
    until(lambda: len(heard) == 2)
    assert heard[0]["id"] == heard[1]["id"] and "<" not in heard[1]["text"]
    assert (heard[1]["type"], heard[1]["data"]["step"], heard[1]["data"]["value"]) == ("needs_person", "<!channel>", 5)
