"""Kills workers at random points. Run with `--kills 500 -s` for the long version, which prints statistics."""

import random
import statistics
import time
from collections import Counter

from helpers import until

from .conftest import op

FUNCTIONS = ["none", "idempotent", "at_most_once", "reconciled", "idempotent"]
AT_ONCE = 8


def test_no_effect_is_repeated_and_no_run_is_lost(local, request):
    site = local
    kills, rng, ids, recoveries = request.config.getoption("--kills"), random.Random(6), [], []
    for _ in range(kills):
        restarted = time.time()
        worker = site.worker()
        recoveries.append(restarted)
        for _ in range(AT_ONCE if not ids else 1):
            ids.append(f"run-{len(ids)}")
            worker.start(
                *[
                    op(function := rng.choice(FUNCTIONS), f"{n}-{function}", pause=rng.choice([0, 0.002, 0.01]))
                    for n in range(10)
                ],
                id=ids[-1],
            )
        time.sleep(rng.uniform(0, 0.06))
        worker.kill()
    worker = site.worker()
    states = {id: worker.wait(id) for id in ids}
    until(lambda: not site.cli("tasks", "list", "--state", "running"))

    in_inbox = {item["run"] for item in site.cli("inbox", "--limit", 10**6)}
    assert {id for id, state in states.items() if state != "completed"} == in_inbox
    effects = Counter((line["run"], line["step"]) for line in site.ledger("effect"))
    assert all(count == 1 for (_, step), count in effects.items() if step.endswith(("at_most_once", "reconciled")))
    assert all(sum(run == id for run, _ in effects) == 10 for id in set(ids) - in_inbox)
    begun = site.ledger("begin")
    assert len({(line["run"], line["step"], line["key"]) for line in begun}) == len({line["key"] for line in begun})
    assert len({line["key"] for line in begun}) == len({(line["run"], line["step"]) for line in begun})

    # Every attempt in the ledger was first recorded in the journal, and none came after its step completed.
    intents, completed, delays = set(), set(), []
    for id in ids:
        for entry in site.trail(id):
            event = entry["event"]
            if event["type"] == "attempting":
                assert (id, event["step"]) not in completed
                intents.add((id, event["step"], event["attempt"]))
            elif event["type"] == "completed":
                completed.add((id, event["step"]))
            elif event["type"] == "recovered" and entry["at"] < recoveries[-1]:
                delays.append(entry["at"] - max(at for at in recoveries if at <= entry["at"]))
    attempts = [(line["run"], line["step"], line["attempt"]) for line in begun]
    assert len(set(attempts)) == len(attempts) and set(attempts) <= intents
    assert site.cli("audit", "verify")["fault_count"] == 0
    assert any(line["attempt"] > 1 for line in begun) and delays
    print(
        f"\n{kills} kills, {len(ids)} runs: {len(ids) - len(in_inbox)} completed, {len(in_inbox)} in the inbox.",
        f"{sum(line['attempt'] > 1 for line in begun)} reruns, {len(site.ledger('reconcile'))} reconciled.",
        f"From launch to recovery: median {statistics.median(delays):.3f} s, longest {max(delays):.3f} s.",
    )
