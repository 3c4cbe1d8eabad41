"""A gateway starts from a release's stored `keys.toml`, and its `tidegate.db` or Redis dump."""

import contextlib
import json

import pytest
from conftest import BINARY
from helpers import until

from .programs import MADE_AT, Gateway, clock_at, redis_in

NO_WAIT = {"x-tidegate-profile": "once", "x-tidegate-max-wait": "1"}


@pytest.fixture(params=["closed", "killed", "redis"])
def store(request):
    return request.param


@pytest.fixture
def start_gateway(fixture, store, provider, tmp_path):
    clock = clock_at(MADE_AT + 120)
    with contextlib.ExitStack() as stack:
        flags = ["--data-dir", str(fixture / store)]
        if store == "redis":
            flags = ["--redis", f"redis://127.0.0.1:{stack.enter_context(redis_in(fixture / store, clock))}"]
        yield lambda: stack.enter_context(Gateway([BINARY], fixture, flags, tmp_path / "log", provider.env | clock))


def test_stored_state_is_fully_restored_and_survives_another_restart(fixture, store, provider, start_gateway):
    stored = json.loads((fixture / f"{store}.json").read_text())
    for _ in range(2):
        gateway = start_gateway()
        shown = gateway.shown()
        for name, spent in stored["spent"].items():
            # One stream was in flight when the gateway was killed, and may be charged its estimate.
            unsettled = name == "fleet " and store != "closed"
            assert 0 <= shown["spent"][name]["tokens"] - spent["tokens"] <= (50 if unsettled else 0), name
            assert -1e-9 < shown["spent"][name]["usd"] - spent["usd"] < (0.01 if unsettled else 1e-9), name
        for part in ("pools", "limits", "used today", "stopped"):
            assert shown[part] == stored[part]
        until(lambda: {alert["id"] for alert in provider.alerts} >= set(stored["alerts"]))
        gateway.process.terminate()
        assert gateway.process.wait(30) == 0
        # An unreadable log entry is skipped, and this alert is the only sign of that.
        assert "records_lost" not in gateway.log.read_text()


def test_stored_limits_budgets_and_guard_stops_still_apply(start_gateway):
    gateway = start_gateway()

    def outcome(*arguments, agent="reader", **more):
        _, headers, _ = gateway.call(*arguments, headers=NO_WAIT | {"x-tidegate-agent": agent}, **more)
        return headers.get("x-tidegate-error", "answered")

    assert [outcome(f"Day {number}", "daily") for number in range(3)] == ["answered", "answered", "quota_exhausted"]
    assert outcome("More", key="capped") == "budget"
    assert [outcome("New", agent=agent) for agent in ("looper", "searcher", "forgiven")] == [
        "guard",
        "guard",
        "answered",
    ]


def test_stored_answers_are_served(start_gateway, provider):
    gateway = start_gateway()
    _, headers, whole = gateway.call("Whole", headers={"Idempotency-Key": "whole"})
    assert (json.loads(whole)["choices"][0]["message"]["content"], headers["x-tidegate-replayed"]) == (
        "Whole then",
        "true",
    )
    _, _, stream = gateway.call("Streamed", headers={"Idempotency-Key": "streamed"}, stream=True)
    assert "Streamed then" in stream and stream.endswith("data: [DONE]\n\n")
    assert gateway.call("invalid", "invalid", headers={"Idempotency-Key": "invalid"})[0] == 400
    assert gateway.call("Another", headers={"Idempotency-Key": "whole"})[0] == 422
    assert provider.prompts == []

    for prompt, match in (("When is high water?", "exact"), ("Please, when is high water?", "semantic")):
        provider.faults[prompt] = "down"
        _, headers, body = gateway.call(prompt, "cached", headers=NO_WAIT)
        assert headers["x-tidegate-cache"] == match and "When is high water? then" in body


@pytest.mark.parametrize("store", ["closed"])
def test_stored_tidegate_keys_keep_their_permissions(start_gateway):
    gateway = start_gateway()
    statuses = {key: gateway.call("Hello", key=key)[0] for key in gateway.keys}
    assert statuses == {"fleet": 200, "capped": 429, "uploader": 200, "viewer": 403, "admin": 403, "revoked": 401}
    assert [gateway.call("Hello", model, "capped")[0] for model in ("other", "plush")] == [403, 403]
    assert gateway.call("Hello", key="capped", headers={"x-tidegate-profile": "interactive"})[0] == 403
    assert [gateway.admin("budgets", key=key)[0] for key in ("viewer", "fleet")] == [200, 403]
    assert gateway.admin("guards/looper", "DELETE", key="viewer")[0] == 403
