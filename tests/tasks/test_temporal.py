"""Temporal-specific behaviour. `test_conformance.py` also runs on Temporal."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from collections import Counter
from datetime import timedelta
from urllib.request import Request, urlopen

import pytest
import tidegate
import tidegate.temporal
from conftest import BINARY, Server
from helpers import MESSAGES, fault, free_port, stats, until
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from .conftest import op, open_site


def history(site, id="run"):
    return json.loads(site.server.ask("workflow", "show", "-w", id, "-n", site.place["namespace"], "-o", "json"))[
        "events"
    ]


def attributes(events, kind):
    return [event[f"{kind}EventAttributes"] for event in events if f"{kind}EventAttributes" in event]


def test_three_workers_share_a_limit_through_redis_while_one_is_killed(remote, redis, start):
    sim = start("sim", "--rpm", "360", "--burst", "1", "--latency", "0.3", "--reply-tokens", "8")
    url = redis().url
    workers = [remote.worker(provider=sim.url, redis=url, lease=6) for _ in range(3)]
    ids, began = [f"agent-{number}" for number in range(50)], time.monotonic()
    for id in ids:
        ops = op("model", "plan", turns=2), op("at_most_once", "pay", pause=0.3), op("model", "verify", turns=2)
        workers[0].start(*ops, op("idempotent", "file"), id=id)
    victim = workers[2].process.pid
    until(lambda: len(remote.ledger("effect")) > 5 and remote.ledger()[-1]["worker"] == victim, seconds=120)
    workers[2].kill()
    states = Counter(workers[0].wait(id) for id in ids)
    took, seen = time.monotonic() - began, stats(sim)
    until(lambda: len({item["run"] for item in remote.cli("inbox")}) == states["needs_person"])
    assert states["completed"] + states["needs_person"] == 50
    assert {item["reason"] for item in remote.cli("inbox")} <= {"in_doubt"}
    paid = Counter(line["run"] for line in remote.ledger("begin") if line["step"] == "pay")
    assert set(paid.values()) == {1} and len({line["worker"] for line in remote.ledger()}) == 3
    assert seen["throttled"] <= 0.02 * seen["served"]
    print(f"\n{dict(states)} in {took:.0f} s: {seen}")


def test_steps_are_activities_that_temporal_does_not_retry_and_a_wait_is_a_timer(remote):
    worker = remote.worker()
    worker.start(op("none", "limited", plan=["throttle", "ok"], wait=1.5), op("at_most_once", "pay", plan=["refuse"]))
    assert "declined" in worker.result()["error"]
    until(lambda: attributes(history(remote), "workflowExecutionFailed"))
    events = history(remote)
    scheduled = attributes(events, "activityTaskScheduled")
    assert [step["retryPolicy"]["maximumAttempts"] for step in scheduled] == [1, 1, 5]
    assert all(step["heartbeatTimeout"] for step in scheduled)
    failures = [step["failure"]["applicationFailureInfo"] for step in attributes(events, "activityTaskFailed")]
    assert [(failure["type"], failure.get("nonRetryable")) for failure in failures] == [
        ("Postponed", None),
        ("StepFailed", True),
    ]
    assert attributes(events, "timerFired")
    assert "declined" in attributes(events, "workflowExecutionFailed")[0]["failure"]["message"]


def test_a_long_conversation_stays_within_the_payload_and_history_limits(remote, sim):
    remote.worker(provider=sim.url).start(
        op("model", "chat", turns=44, words=11_000), op("ask", "go"), op("model", "more")
    )
    until(lambda: remote.cli("inbox"), seconds=120)
    remote.workers[0].close()
    remote.cli("inbox", "approve", "run")
    assert remote.worker(provider=sim.url).result() == [88, True, 2]
    assert stats(sim)["served"] == 45 and len(remote.show()["steps"]) == 46
    assert attributes(history(remote), "workflowExecutionStarted")[0]["continuedExecutionRunId"]
    assert remote.cli("audit", "verify")["fault_count"] == 0
    running = ["workflow", "count", "-n", remote.place["namespace"], "-q", "ExecutionStatus = 'Running'"]
    until(lambda: remote.server.ask(*running).strip() == "Total: 0")


def test_a_run_with_many_parallel_steps_continues_as_new_and_runs_each_step_once(remote):
    worker, names = remote.worker(lease=30), [str(number) for number in range(1500)]
    worker.start(op("all", None, op("ask", "go"), *(op("at_most_once", name) for name in names)))
    until(lambda: len(remote.ledger("effect")) == len(names), seconds=240)
    assert (worker.wait(), remote.item("question")["step"]) == ("needs_person", "go")
    remote.cli("inbox", "approve", "run", "go")
    assert worker.result() == [[True, *names]]
    assert sorted(remote.steps("begin")) == sorted(names)
    assert attributes(history(remote), "workflowExecutionStarted")[0]["continuedExecutionRunId"]


def test_cancelling_in_temporal_undoes_the_run_and_terminating_is_reported(remote):
    worker = remote.worker()
    for id, command in (("run", "cancel"), ("other", "terminate")):
        worker.start(op("idempotent", "book", undo="idempotent"), op("ask", "go"), id=id)
        worker.wait(id)
        for stray in ([], ["--input", '{"id": 1, "command": {"value": {}}}']):
            remote.server.ask(
                "workflow", "signal", "-w", id, "-n", remote.place["namespace"], "--name", "tidegate.mail", *stray
            )
        remote.server.ask("workflow", command, "-w", id, "-n", remote.place["namespace"])
    assert "cancelled by a request to Temporal" in worker.result()["error"]
    assert "terminated in Temporal" in worker.result("other")["error"]
    assert sorted(remote.steps("effect")) == ["book", "book", "book:undo"]


def test_an_unreachable_server_or_a_wrong_namespace_is_named(remote):
    with pytest.raises(AssertionError, match="has no namespace"):
        remote.worker(namespace="misspelt")
    with pytest.raises(AssertionError, match="cannot use Temporal at 127.0.0.1"):
        remote.worker(temporal=f"127.0.0.1:{free_port()}")


def test_an_accepted_run_outlives_an_outage_of_the_server(remote_alone):
    site = remote_alone
    worker = site.worker()
    worker.start(op("at_most_once", "pay"), op("sleep", "rest", seconds=3), op("idempotent", "ship"))
    site.until_state("sleeping")
    site.server.stop(signal.SIGKILL)
    assert "Temporal at" in site.refused("tasks", "show", "run")
    site.server.start()
    until(lambda: site.run("tasks", "show", "run").returncode == 0)
    assert worker.result() == ["pay", None, "ship"]
    assert site.steps("begin") == ["pay", "ship"]


def test_tls_and_the_api_key_reach_the_server(remote, tls_front, monkeypatch):
    address, heard = tls_front(remote.server.port)
    with pytest.raises(AssertionError, match="cannot use Temporal"):
        remote.worker(temporal=address, api_key="a-secret-key")
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(remote.folder / "ca.pem"))
    worker = remote.worker(temporal=address, api_key="a-secret-key")
    worker.start(op("none", "a"))
    assert worker.result() == ["a"]
    assert heard() == {"Bearer a-secret-key"}
    assert not any("a-secret-key" in log.read_text() for log in remote.folder.glob("*.log"))


def test_the_packages_cli_and_map_work_on_temporal(temporal):
    namespace = temporal.new_namespace()

    @tidegate.task
    async def job(ctx, number):
        return number or await ctx.ask("go", answer=int)

    def command(*words):
        flags = ["--temporal", temporal.address, "--namespace", namespace, "--json"]
        return json.loads(subprocess.check_output([sys.executable, "-m", "tidegate", *words, *flags], timeout=60))

    async def main():
        async with tidegate.Tasks([job], temporal=temporal.address, namespace=namespace) as tasks:
            transitions = tasks.transitions()
            summary = await tasks.map(job, range(5))
            assert (summary.completed, summary.failed[0].state) == (4, "needs_person")
            assert (await anext(transitions)).state == "running"
            await asyncio.to_thread(command, "inbox", "answer", summary.failed[0].id, "go", "9")
            return sorted([item.result async for item in tasks.map(job, range(5))])

    assert asyncio.run(main()) == [1, 2, 3, 4, 9]
    assert command("audit", "verify")["fault_count"] == 0


@workflow.defn
class Own:
    @workflow.run
    async def run(self, fault: str) -> str:
        return await workflow.execute_activity("summarise", fault, start_to_close_timeout=timedelta(seconds=30))


def test_tidegate_errors_become_temporal_failures_in_a_user_defined_activity(temporal, sim):
    namespace, attempts = temporal.new_namespace(), []
    llm = tidegate.OpenAIBackend("sim", base_url=sim.url, retry=tidegate.RetryPolicy(max_retries=0))

    @activity.defn
    async def summarise(name: str) -> str:
        attempts.append(name)
        with tidegate.temporal.failures():
            return (await llm.complete(MESSAGES, headers=fault(name))).text

    async def main():
        client = await Client.connect(temporal.address, namespace=namespace)
        async with Worker(
            client,
            task_queue="own",
            workflows=[Own],
            activities=[summarise],
            workflow_runner=UnsandboxedWorkflowRunner(),
        ):
            assert await client.execute_workflow(Own.run, "throttle*1", id="first", task_queue="own")
            with pytest.raises(WorkflowFailureError) as caught:
                await client.execute_workflow(Own.run, "context", id="second", task_queue="own")
            return caught.value.cause.cause

    failure = asyncio.run(main())
    assert (failure.type, failure.non_retryable, attempts) == (
        "context_length",
        True,
        ["throttle*1", "throttle*1", "context"],
    )
    limited = tidegate.temporal.as_failure(tidegate.QuotaExhaustedError(kind="quota_exhausted", retry_after=3600))
    assert (limited.non_retryable, limited.next_retry_delay) == (False, timedelta(hours=1))


@pytest.mark.parametrize("command", [[BINARY], [sys.executable, "-m", "tidegate"]], ids=["binary", "package"])
def test_a_gateway_shows_runs_on_temporal_and_records_whose_key_decided(command, tmp_path, temporal):
    for site in open_site(tmp_path, "python", temporal):
        key = subprocess.check_output([BINARY, "keys", "create", "dana", "--role", "admin"], text=True).strip()
        flags = [f"--{name}={value}" for name, value in site.place.items()]
        gateway = Server(["serve", "--upstream", "http://127.0.0.1:9", *flags], tmp_path / "log", {}, command)

        def ask(path, body=None, url=gateway.url, key=key):
            request = Request(f"{url}/tidegate/v1/{path}", body, {"authorization": f"Bearer {key}"})
            with urlopen(request, timeout=30) as reply:
                return json.load(reply)

        try:
            worker = site.worker()
            worker.start(op("ask", "approve"))
            until(lambda: ask("inbox")["items"])
            ask("inbox", b'{"run": "run", "choice": "approve", "by": "lee"}')
            assert worker.wait() == "completed"
            assert "dana, for lee" in [line["entry"]["event"].get("by") for line in ask("tasks/run/audit")["entries"]]
            gateway.process.terminate()
            assert gateway.process.wait(30) == 0
        finally:
            gateway.kill()
