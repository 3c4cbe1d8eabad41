"""A release's runs resume: in `tasks.db`, on Temporal and in a batch. Steps report whether they ran `then` or `now`."""

import gzip
import json
import subprocess
from collections import defaultdict

import pytest
from conftest import BINARY
from tasks.temporal_server import Temporal

from .histories import import_histories
from .programs import Runs, batch_command

SHIPPED = ["quote then", "charge then", "ship now"]


def stored_states(runs, name):
    """Returns the stored states. `answered` is listed as running, because listings include answers not yet applied."""
    return json.loads((runs.fixture / f"{name}.json").read_text())["states"] | {"answered": "running"}


def assert_fully_restored(runs, name):
    assert runs.states() == stored_states(runs, name)
    assert_audit_trail_intact(runs, name)


def assert_audit_trail_intact(runs, name):
    trail = runs.fixture / "trail.jsonl"
    trail.write_bytes(gzip.decompress((runs.fixture / f"{name}.audit.jsonl.gz").read_bytes()))
    assert runs.json("audit", "verify", "--against", trail)["fault_count"] == 0


def assert_ended(runs, name, endings):
    """`endings` maps each run to its result (or else its state) and the steps that ran in this test."""
    runs.until_states({id: end if isinstance(end, str) else "completed" for id, (end, _) in endings.items()})
    keys = {(run, step): key for run, step, key in json.loads((runs.fixture / f"{name}.json").read_text())["attempts"]}
    steps = defaultdict(list)
    for run, step, key in runs.attempts():
        steps[run].append(step)
        assert keys.get((run, step), key) == key
    for id, (end, ran) in endings.items():
        assert steps.pop(id, []) == ran, id
        assert isinstance(end, str) or runs.json("tasks", "show", id)["result"] == end
    assert not steps and runs.json("inbox") == []
    assert_audit_trail_intact(runs, name)


def test_stored_runs_in_every_state_resume(fixture, provider, tmp_path):
    runs = Runs([BINARY], fixture, {"data_dir": str(fixture / "tasks")}, tmp_path / "ledger")
    assert_fully_restored(runs, "tasks")
    assert {item["run"]: item["reason"] for item in runs.json("inbox")}.items() >= {
        "question": "question",
        "parent/part": "question",
        "parked": "parked",
        "step-failed": "failed",
        "in-doubt": "in_doubt",
        "undo-approval": "undo_approval",
        "undo-failed": "undo_failed",
    }.items()
    with runs.worker(provider.env):
        for id in ("question", "parent/part", "undo-approval"):
            runs.command("inbox", "approve", id)
        for id in ("step-failed", "undo-failed"):
            runs.command("inbox", "retry", id)
        runs.command("tasks", "retry", "failed")
        runs.until_item("charging", "in_doubt")
        for id in ("in-doubt", "charging"):
            runs.command("inbox", "answer", id, "charge", '"charge then"')
        anew = (["quote now", "charge now", "ship now"], ["quote", "charge", "ship"])
        shipped = ("answered", "parent/part", "sleeping", "held", "running", "charging", "in-doubt")
        endings = dict.fromkeys(shipped, (SHIPPED, ["ship"]))
        endings |= dict.fromkeys(("undo-approval", "undo-failed", "compensating"), ("cancelled", ["charge:undo"]))
        endings |= {
            "completed": (["quote then", "Tides then", "charge then", "ship then"], []),
            "cancelled": ("cancelled", []),
            "pruned": ("completed", []),
            "failed": anew,
            "step-failed": anew,
            "question": (["quote then", "Tides then", "charge then", "ship now"], ["ship"]),
            "parent": (["quote then", "charge then", SHIPPED, "ship now"], ["ship"]),
            # It began under a worker without `TROUBLE`, whose steps say `now` too.
            "parked": (["quote now", "charge now", "ship now"], ["ship"]),
        }
        assert_ended(runs, "tasks", endings)
    assert provider.prompts == []


@pytest.fixture
def temporal(tmp_path):
    server = Temporal(tmp_path)
    yield server
    server.stop()


def test_stored_runs_on_temporal_resume(fixture, provider, temporal, tmp_path):
    place = {"temporal": temporal.address, "namespace": temporal.new_namespace()}
    import_histories(place, fixture / "temporal.histories.json.gz")
    runs = Runs([BINARY], fixture, place, tmp_path / "ledger")
    runs.until_states(stored_states(runs, "temporal"))
    assert_fully_restored(runs, "temporal")
    with runs.worker(provider.env):
        for id in ("question", "paged"):
            runs.command("inbox", "approve", id)
        runs.command("inbox", "answer", "in-doubt", "charge", '"charge then"')
        runs.command("tasks", "cancel", "sleeping")
        runs.until_item("sleeping", "undo_approval")
        runs.command("inbox", "approve", "sleeping")
        endings = dict.fromkeys(("answered", "paged", "running", "in-doubt"), (SHIPPED, ["ship"]))
        endings |= {
            "completed": (["quote then", "charge then", "ship then"], []),
            "question": (["quote then", "Tides then", "charge then", "ship now"], ["ship"]),
            "sleeping": ("cancelled", ["charge:undo"]),
        }
        assert_ended(runs, "temporal", endings)
    assert provider.prompts == []


def test_a_stored_interrupted_batch_does_only_the_remaining_items(fixture, provider, monkeypatch):
    for name, value in provider.env.items():
        monkeypatch.setenv(name, value)
    done = subprocess.run(batch_command([BINARY], fixture / "batch"), capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "unrepeatable: the provider may have acted" in done.stderr, done.stderr
    assert sorted(provider.prompts) == ["in-flight", "rejected", "unsent"]
    lines = map(json.loads, (fixture / "batch" / "out.jsonl").read_text().splitlines())
    answers = sorted(line["response"]["body"]["choices"][0]["message"]["content"] for line in lines)
    assert answers == ["answered-1 then", "answered-2 then", "in-flight now", "rejected now", "unsent now"]
