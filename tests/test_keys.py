"""`tidegate keys`: updates, expiry, rotation, and the record of those changes."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from conftest import run_command
from helpers import chat, get, until


@pytest.fixture
def keys(tmp_path):
    def keys(*arguments, status=0):
        environment = {"SUDO_USER": "dana"}
        return run_command("keys", *arguments, "--keys", tmp_path / "keys.toml", env=environment, status=status).strip()

    return keys


@pytest.fixture
def serve(start, sim, tmp_path):
    return lambda: start("serve", "--upstream", sim.url, "--keys", tmp_path / "keys.toml")


def call(gateway, key):
    return chat(gateway, {"authorization": f"Bearer {key}"})


def test_an_update_changes_only_what_it_names_and_every_change_is_recorded(keys, tmp_path):
    secret = keys("create", "crawler", "--team", "search", "--usd", "5", "--route", "gpt-*", "--expires", "90d")
    keys("update", "crawler", "--team", "ads", "--rpm", "60", "--period", "month")
    keys("update", "crawler", "--rpm", "60")
    [entry] = json.loads(keys("list", "--json"))
    assert [entry[name] for name in ("team", "usd", "period", "rpm", "routes")] == ["ads", 5, "month", 60, ["gpt-*"]]
    assert abs(datetime.fromisoformat(entry["expires"]) - datetime.now(UTC) - timedelta(days=90)) < timedelta(minutes=5)
    assert "$5 / month  60 rpm" in keys("list")
    keys("update", "crawler", "--unset", "usd,expires")
    new_secret = keys("rotate", "crawler")
    keys("create", "other")
    keys("revoke", "crawler")

    history = json.loads(keys("history", "crawler", "--json"))
    assert [change["action"] for change in history] == ["create", "update", "update", "rotate", "revoke"]
    assert history[1]["settings"] == {"team": ["search", "ads"], "rpm": [None, 60], "period": ["day", "month"]}
    assert history[1]["by"] == "dana" and "team search -> ads" in keys("history")
    recorded = (tmp_path / "keys.toml.history").read_text()
    assert not [text for text in (secret, new_secret, entry["blake3"]) if text in recorded]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["update", "nobody", "--rpm", "1"], 1, "no key of this name"),
        (["update", "crawler", "--rpm", "4", "--unset", "rpm"], 1, "both given"),
        (["update", "crawler", "--rpm", "0"], 1, "above zero"),
        (["update", "crawler", "--team", "a/b"], 1, "a team's name has"),
        (["update", "crawler", "--period", "day"], 1, "`usd` or `tokens`"),
        (["update", "crawler", "--role", "viewer"], 1, "only an agent's key"),
        (["create", "boss", "--role", "admin", "--team", "ads"], 1, "it has no team"),
        (["update", "crawler", "--expires", "90"], 2, "such as 90d"),
        (["update", "crawler", "--expires", "2020-01-01"], 2, "not in the future"),
    ],
)
def test_a_bad_change_is_refused_and_leaves_no_trace(keys, tmp_path, arguments, status, message):
    keys("create", "crawler", "--tpm", "500")
    before = {file: file.read_bytes() for file in tmp_path.glob("keys.toml*")}
    assert message in keys(*arguments, status=status)
    assert {file: file.read_bytes() for file in tmp_path.glob("keys.toml*")} == before


def test_a_key_expires_and_an_old_secret_lasts_for_its_grace_period(keys, serve):
    old, viewer = keys("create", "crawler"), keys("create", "viewer", "--role", "viewer")
    gateway = serve()
    brief, new = keys("create", "brief", "--expires", "6s"), keys("rotate", "crawler", "--grace", "6s")
    until(lambda: call(gateway, new)[0] == 200)
    assert call(gateway, old)[0] == call(gateway, brief)[0] == 200
    until(lambda: call(gateway, old)[0] == call(gateway, brief)[0] == 401)
    assert "the key `brief` expired at" in call(gateway, brief)[2] and call(gateway, new)[0] == 200
    assert "has a new secret" in call(gateway, old)[2]
    status = run_command("status", "--url", gateway.url, env={"TIDEGATE_KEY": viewer})
    assert "NEEDS A PERSON" in status and "the key `brief` expired at" in status
    assert "give --expires too" in keys("rotate", "brief", status=1)
    keys("update", "brief", "--expires", "1h")
    until(lambda: call(gateway, brief)[0] == 200)


def test_an_expiry_can_be_typed_as_a_toml_date(keys, serve, tmp_path):
    secret = keys("create", "crawler")
    with (tmp_path / "keys.toml").open("a") as file:
        file.write("expires = 2020-06-30\n")
    gateway = serve()
    assert "expired at 2020-06-30T00:00:00Z" in call(gateway, secret)[2] and get(gateway, "/healthz")["status"] == "ok"
