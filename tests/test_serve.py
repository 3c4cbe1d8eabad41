"""`tidegate serve`, `check` and `demo` as processes."""

import re
import subprocess
import time
from types import SimpleNamespace

import pytest
from conftest import BINARY
from helpers import chat, get, respond

KEY = "sk-a-configured-secret"


def tidegate(*arguments):
    return subprocess.run([BINARY, *arguments], capture_output=True, text=True, timeout=60)


def provider(url, more=""):
    return f"[providers.main]\nkind = 'openai'\nbase_url = '{url}'\n{more}\n"


def test_check_prints_the_settings_or_points_at_the_line(tmp_path):
    config = tmp_path / "tidegate.toml"
    config.write_text(provider("http://127.0.0.1:9", "[[providers.main.limits]]\ntpm = 200_000"))
    assert "200000 tokens a minute" in tidegate("check", "--config", config).stdout
    config.write_text(config.read_text().replace("tpm", "tmp"))
    for command in ("check", "serve"):
        done = tidegate(command, "--config", config)
        assert done.returncode == 1 and f"{config}:5:1: unknown field `tmp`" in done.stderr


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_listening_beyond_loopback_is_refused(address):
    done = tidegate("serve", "--listen", address)
    assert done.returncode == 1 and "not a loopback address" in done.stderr


def test_a_day_counter_survives_being_killed(start, sim):
    config = provider(sim.url, "[[providers.main.limits]]\nrpd = 3")
    first = start("serve", config=config)
    assert [chat(first)[0] for _ in range(2)] == [200, 200]
    time.sleep(0.5)
    first.kill()
    second = start("serve", config=config)
    assert [chat(second)[0] for _ in range(2)] == [200, 429]


def test_an_api_key_appears_in_no_log_reply_or_file(start, serve_http, tmp_path):
    def echo(request):
        respond(request, {"error": {"code": "insufficient_quota", "message": request.headers["authorization"]}}, 429)

    config = provider(f"http://127.0.0.1:{serve_http(echo)}", "api_key_env = 'SECRET'")
    gateway = start("serve", config=config, env={"SECRET": KEY})
    assert "Bearer [redacted]" in chat(gateway)[2]
    gateway.wait_for("quota_exhausted")
    gateway.process.terminate()
    gateway.process.wait()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(path.suffix == ".db" for path in files)
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


def test_a_stuck_log_sink_stops_no_call(sim):
    with subprocess.Popen(
        [BINARY, "serve", "--listen", "0", "--upstream", sim.url], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            gateway = SimpleNamespace(url=re.search(r"http://\S+", process.stderr.readline())[0])
            # This logs far more than the unread pipe can buffer.
            assert all(chat(gateway, {"x-tidegate-profile": "none"})[0] == 400 for _ in range(1500))
            assert chat(gateway)[0] == 200
        finally:
            process.kill()


def test_a_client_still_uploading_an_oversized_body_receives_the_413(start, sim):
    gateway = start("serve", "--upstream", sim.url)
    status, _, body = chat(gateway, padding="x" * (65 << 20))
    assert status == 413 and "64 MB" in body


def test_exact_tokens_refuses_a_call_that_the_estimate_would_admit(start, sim, tmp_path):
    rare_characters = [{"role": "user", "content": "龘靐齉" * 200}]
    for exact, status in (("false", 200), ("true", 413)):
        config = provider(sim.url, f"exact_tokens = {exact}\n[[providers.main.limits]]\ntpm = 600")
        assert (
            chat(start("serve", "--data-dir", str(tmp_path / exact), config=config), messages=rare_characters)[0]
            == status
        )


def test_the_demo_finishes_more_tasks_and_pays_less_with_the_gateway():
    done = tidegate("demo")
    plain, governed = map(int, re.search(r"Tasks finished +(\d+) of 50 +(\d+) of 50", done.stdout).groups())
    assert done.returncode == 0 and plain < governed == 50
    cached = done.stdout.partition("system prompt")[2]
    plain, governed = map(float, re.search(r"Bill +\$(\S+) +\$(\S+)", cached).groups())
    assert governed < plain / 2 and re.search(r"Tasks finished .* 30 of 30\n", cached)


def test_reset_works_on_a_data_directory_with_no_gateway(start, tmp_path):
    sim, state = start("sim", "--rpm", "600", "--latency", "0"), tmp_path / "kept"

    def limits_after(act):
        gateway = start("serve", "--upstream", sim.url, "--data-dir", state)
        act(gateway)
        [pool] = get(gateway, "/tidegate/v1/status")["pools"]
        gateway.process.terminate()
        assert gateway.process.wait(30) == 0
        return len(pool["limits"])

    assert [limits_after(chat), limits_after(id)] == [1, 1]
    assert "no pool or provider is called `other`" in tidegate("reset", "other", "--data-dir", state).stderr
    assert tidegate("reset", "--data-dir", state).stdout.startswith("Reset upstream/")
    assert limits_after(id) == 0
