"""Events, progress, schedules and starting by name, in both languages and on every store."""

import json
import time
import urllib.request
from datetime import datetime

from helpers import until

from .conftest import op


def send(worker, name, value, event_id=None):
    return worker.ask("send", "run", name=name, value=value, event_id=event_id)


def test_events_are_taken_in_order_and_a_repeated_id_does_nothing(site):
    worker = site.worker()
    worker.start(op("event", "go"), op("event", "paid"), op("event", "paid"), op("event", "paid"))
    assert [send(worker, "paid", 1, "a"), send(worker, "paid", 2, "a"), send(worker, "paid", None)] == [
        True,
        False,
        True,
    ]
    site.until_state("sleeping")
    assert site.cli("inbox") == []
    worker.kill()
    assert site.cli("tasks", "send", "run", "paid", "3", "--id", "a")["duplicate"]
    assert not site.cli("tasks", "send", "run", "go", '"now"', "--id", "a")["duplicate"]
    worker = site.worker()
    assert send(worker, "paid", {"cents": 4}, "b")
    assert worker.result() == ["now", 1, None, {"cents": 4}]
    assert send(worker, "paid", 5, "b") is False
    assert "has ended" in send(worker, "paid", 5, "c")["error"]
    assert [step["step"] for step in site.show()["steps"]] == ["go#1", "paid#1", "paid#2", "paid#3"]


def test_an_event_meets_its_deadline_by_when_it_was_sent_not_by_when_a_worker_reads_it(store):
    worker = store.worker()
    for id in ("early", "late"):
        worker.start(op("event", "paid", timeout=4, catch=True), op("event", "paid", timeout=1, catch=True), id=id)
    deadline = time.monotonic() + 4.5
    store.until_state("sleeping", "late")
    worker.kill()
    store.cli("tasks", "send", "early", "paid", "1")
    time.sleep(deadline - time.monotonic() + 0.5)
    store.cli("tasks", "send", "late", "paid", "2")
    worker = store.worker()
    assert [worker.result("early"), worker.result("late")] == [[1, "caught"], ["caught", 2]]


def test_an_event_whose_wait_has_lost_a_race_goes_to_the_next_wait(site):
    worker = site.worker()
    worker.start(op("race", None, op("event", "paid"), op("event", "cancelled")), op("event", "paid"))
    site.until_state("sleeping")
    worker.kill()
    site.cli("tasks", "send", "run", "cancelled", "1")
    site.cli("tasks", "send", "run", "paid", "2")
    assert site.worker().result() == [1, 2]


def test_an_event_of_the_wrong_type_goes_to_a_person_who_can_wait_for_another(site):
    worker = site.worker()
    worker.start(op("event", "paid", boolean=True))
    send(worker, "paid", {"not": "a boolean"})
    item = site.item("failed")
    assert item["value"] == {"not": "a boolean"} and "event could not be used" in item["message"]
    site.cli("inbox", "retry", "run")
    send(worker, "paid", True)
    assert worker.result() == [True]


def test_progress_is_numbered_across_steps_and_restarts_and_resumes_anywhere(site):
    worker, tokens = site.worker(), [f"token {number}\n" for number in range(300)]
    worker.start(op("none", "draft", emit=tokens), op("idempotent", "mail", emit=[{"to": 1}], plan=["stall", "ok"]))
    site.until_ledger("begin", "mail")
    with site.client() as client:
        assert next(client.run("run").events(300)).value == {"to": 1}
    worker = site.restart()
    events = worker.ask("events", "run", after=0)
    assert [event["number"] for event in events] == list(range(1, 303))
    assert [event["value"] for event in events[:300]] == tokens
    assert [(event["step"], event["attempt"]) for event in events[-3:]] == [("draft", 1), ("mail", 1), ("mail", 2)]
    for after in (1, 299, 301, 302, 1000):
        assert worker.ask("events", "run", after=after) == events[after:]
    assert "no run" in worker.ask("events", "other", after=0)["error"]
    printed = site.run("tasks", "events", "run", "--after", 300, "--json").stdout
    assert [json.loads(line) for line in printed.splitlines()] == events[300:]


def test_parallel_steps_share_one_sequence_of_progress(store):
    worker = store.worker()
    worker.start(op("all", None, *[op("none", f"s{step}", emit=["x" * 50_000] * 6) for step in range(5)]))
    assert [event["number"] for event in worker.ask("events", "run", after=0)] == list(range(1, 31))
    if store.server:
        running = ("workflow", "count", "-n", store.place["namespace"], "-q", "ExecutionStatus = 'Running'")
        until(lambda: store.server.ask(*running).strip() == "Total: 0")


def test_a_run_started_by_name_gets_its_tasks_settings(site):
    site.worker().close()
    script = json.dumps({"ops": [op("ask", "ship")]})
    assert [site.cli("tasks", "start", "reserving", script, "--id", "run")["new"] for _ in range(2)] == [True, False]
    assert "another input" in site.refused("tasks", "start", "reserving", "{}", "--id", "run")
    assert site.show()["waiting_for_worker"]
    site.worker()
    item = site.item("question")
    assert round(item["deadline"] - item["opened_at"]) == 3600


def test_a_schedule_starts_one_run_for_each_time_however_many_workers_there_are(site):
    schedule = {"input": {"ops": [op("at_most_once", "report")]}, "cron": "* * * * * *", "zone": "Asia/Kolkata"}
    workers = [site.worker(), site.worker()]
    for worker in workers:
        assert worker.ask("schedule", "often", **schedule) is None
    until(lambda: len(site.ledger("effect")) >= 3)
    for worker in workers:
        worker.close()
    (listed,) = site.cli("tasks", "schedules")
    assert (listed["task"], listed["zone"]) == ("script", "Asia/Kolkata")
    time.sleep(3)
    worker = site.worker()
    until(lambda: len({line["run"] for line in site.ledger("effect") if line["worker"] == worker.process.pid}) >= 3)
    site.cli("tasks", "unschedule", "often")
    deleted = time.time()
    time.sleep(2.5)
    ids = [line["run"] for line in site.ledger("effect")]
    times = sorted(datetime.fromisoformat(id.removeprefix("often@")).timestamp() for id in ids)
    assert len(set(ids)) == len(ids) and ids[0].endswith("+05:30") and times[-1] <= deleted
    assert max(later - earlier for earlier, later in zip(times, times[1:], strict=False)) >= 3
    assert "no schedule" in site.refused("tasks", "unschedule", "often")
    assert "time zone" in worker.ask("schedule", "often", **schedule | {"zone": "Paris"})["error"]


def test_the_admin_api_starts_a_run_streams_its_progress_and_sends_it_an_event(store, start):
    def request(path, body=None, **headers):
        data, url = body and json.dumps(body).encode(), f"{gateway.url}/tidegate/v1/tasks{path}"
        headers["content-type"] = "application/json"
        return urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=30)

    def message(stream):
        text = b"".join(iter(stream.readline, b"\n")).decode()
        return message(stream) if text == ":\n" else text

    store.worker()
    gateway = start("serve", "--upstream", "http://127.0.0.1:9", *store.flags)
    ops = [op("none", "a", emit=["one\n\n"]), op("event", "paid"), op("none", "b", emit=[2])]
    assert json.load(request("", {"task": "script", "id": "a/b", "input": {"ops": ops}})) == {"run": "a/b", "new": True}
    with request("/a%2Fb/events") as stream:
        assert stream.headers["content-type"] == "text/event-stream"
        assert message(stream) == 'id: 1\ndata: {"number":1,"step":"a","attempt":1,"value":"one\\n\\n"}\n'
        assert not json.load(request("/a%2Fb/send", {"name": "paid", "id": "1"}))["duplicate"]
        rest = [message(stream), message(stream)]
        assert rest[0].startswith("id: 2\n") and rest[1] == 'event: end\ndata: {"state":"completed"}\n'
        assert stream.read() == b""
    with request("/a%2Fb/events?after=0", **{"last-event-id": "1"}) as stream:
        assert [message(stream), message(stream)] == rest
