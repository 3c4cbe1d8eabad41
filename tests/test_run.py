"""Tests of `tidegate run`."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest
from conftest import BINARY
from helpers import respond, stats

ANSWER = {"choices": [{"message": {"content": "hi"}}], "content": [], "candidates": [{}]}
CALL_OPENAI = (
    "import openai; c = openai.OpenAI(api_key='k'); ask = lambda: c.chat.completions.create(model='m', messages=[])\n"
)


def command(program, *flags):
    return [BINARY, "run", *flags, "--", sys.executable, "-u", "-c", program]


def run(program, *flags, env=None):
    return subprocess.run(
        command(program, *flags), env=os.environ | (env or {}), capture_output=True, text=True, timeout=60
    )


def test_the_commands_output_and_exit_code_pass_through_and_a_summary_follows(sim):
    done = run(CALL_OPENAI + "ask(); ask(); print('mine'); raise SystemExit(7)", "--upstream", sim.url)
    assert (done.returncode, done.stdout) == (7, "mine\n")
    assert "2 calls: 2 answered, 0 failed" in done.stderr


def test_a_missing_command_exits_with_127():
    done = subprocess.run([BINARY, "run", "--", "no-such-command"], capture_output=True, text=True)
    assert done.returncode == 127 and "no-such-command" in done.stderr


def test_each_preset_base_url_becomes_the_upstream_for_its_api(serve_http):
    seen = []

    def handle(request):
        keys = [request.headers[name] for name in ("authorization", "x-api-key", "x-goog-api-key", "api-key")]
        seen.append((request.path.split("?")[0], next(filter(None, keys)).removeprefix("Bearer ")))
        respond(request, ANSWER)

    url = f"http://127.0.0.1:{serve_http(handle)}"
    names = {
        "OPENAI_BASE_URL": "o",
        "ANTHROPIC_BASE_URL": "a",
        "GOOGLE_GEMINI_BASE_URL": "g",
        "AZURE_OPENAI_ENDPOINT": "z",
    }
    program = """
import anthropic, openai
from google import genai
openai.OpenAI(api_key="key-o").chat.completions.create(model="m", messages=[])
anthropic.Anthropic(api_key="key-a").messages.create(model="m", max_tokens=1, messages=[])
with genai.Client(api_key="key-g") as google:
    google.models.generate_content(model="m", contents="hi")
openai.AzureOpenAI(api_key="key-z", api_version="2024-10-21").chat.completions.create(model="d", messages=[])
"""
    done = run(program, env={name: f"{url}/{prefix}" for name, prefix in names.items()})
    assert "4 answered" in done.stderr, done.stderr
    assert seen == [
        ("/o/chat/completions", "key-o"),
        ("/a/v1/messages", "key-a"),
        ("/g/v1/models/m:generateContent", "key-g"),
        ("/z/openai/deployments/d/chat/completions", "key-z"),
    ]


def test_the_gateway_is_exempt_from_the_commands_proxy():
    done = run(
        "import os, json; print(json.dumps(dict(os.environ)))",
        env={"http_proxy": "http://127.0.0.1:9", "NO_PROXY": "a.test"},
    )
    env = json.loads(done.stdout)
    assert env["no_proxy"] == env["NO_PROXY"] == "a.test,127.0.0.1"
    assert "AZURE_OPENAI_ENDPOINT" not in env and "no model calls" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_is_passed_on_and_the_gateway_outlives_the_clean_up(sim, number):
    program = (
        f"import signal, sys, time\nsignal.signal({number}, lambda *_: (ask(), sys.exit(5)))\nprint(); time.sleep(30)"
    )
    arguments = command(CALL_OPENAI + program, "--upstream", sim.url)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(20) == 5 and b"1 answered" in process.stderr.read()


def test_a_command_killed_by_a_signal_exits_with_128_plus_the_signal():
    assert run("import os; os.kill(os.getpid(), 15)").returncode == 143


def test_under_nohup_the_command_survives_a_hangup():
    arguments = ["nohup", *command("import time; print(); time.sleep(1)")]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGHUP)
        assert process.wait(20) == 0


def test_the_agent_and_profile_flags_apply_to_a_program_that_sets_no_headers(sim, tmp_path):
    config = tmp_path / "tidegate.toml"
    config.write_text(
        "[[budgets]]\nscope = 'agent'\nnames = ['scout']\nperiod = 'day'\ntokens = 3\n[profiles.once]\nmax_retries = 0"
    )
    flags = ["--config", str(config), "--upstream", sim.url]
    assert 'for agent "scout"' in run(CALL_OPENAI + "ask(); ask()", *flags, "--agent", "scout").stderr
    failing = CALL_OPENAI + "c = c.with_options(default_headers={'x-sim-fault': 'error'}); ask()"
    assert "retries 0" in run(failing, *flags, "--profile", "once").stderr
    assert "there are: batch" in run("", "--profile", "urgent").stderr


def test_several_runs_share_a_limit_through_their_data_directory(sim, tmp_path):
    config = tmp_path / "tidegate.toml"
    config.write_text("[providers.main]\nkind = 'openai'\n[[providers.main.limits]]\nrpd = 20\nconcurrency = 1")
    arguments = command(CALL_OPENAI + "for _ in range(15): ask()", "--config", str(config), "--upstream", sim.url)
    for process in [subprocess.Popen(arguments, stderr=subprocess.DEVNULL) for _ in range(3)]:
        process.wait(60)
    assert (stats(sim)["served"], stats(sim)["most_in_flight"]) == (20, 1)


@pytest.mark.parametrize("from_keyboard", [True, False])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_on_a_terminal_waiting_is_shown_and_ctrl_c_arrives_once(start, from_keyboard):
    sim = start("sim", "--rpm", "1", "--latency", "0")
    program = """
import signal, sys, threading, time
presses = []
signal.signal(signal.SIGINT, lambda *_: presses.append(1))
ask(); threading.Thread(target=ask, daemon=True).start()
for _ in range(400):
    time.sleep(0.05)
    if presses:
        time.sleep(0.5); sys.exit(40 + len(presses))
"""
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(BINARY, command(CALL_OPENAI + program, "--upstream", sim.url))
    screen, deadline = b"", time.monotonic() + 20
    while b"1 waiting for the limit of 1 requests a minute" not in screen:
        assert time.monotonic() < deadline, screen
        screen += os.read(terminal, 4096)
    if from_keyboard:
        os.write(terminal, b"\x03")
    else:
        os.kill(pid, signal.SIGINT)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 41
    os.close(terminal)


@pytest.mark.parametrize("threads", [1, 4])
def test_a_tight_loop_is_stopped_though_it_sends_no_name(serve_http, threads):
    seen = []

    def handle(request):
        seen.append(request.path)
        time.sleep(0.02)
        respond(request, ANSWER)

    program = f"""{CALL_OPENAI}
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor({threads}).map(lambda _: ask(), range(150)))
"""
    done = run(program, "--upstream", f"http://127.0.0.1:{serve_http(handle)}")
    assert done.returncode == 1 and "repeated a prompt" in done.stderr, done.stderr
    assert 20 <= len(seen) <= 30


def test_an_api_key_goes_only_to_the_base_url_that_its_client_used(serve_http, tmp_path):
    heard = []

    def provider(name):
        def answer(request):
            heard.append((name, request.headers["authorization"]))
            respond(request, ANSWER)

        return f"http://127.0.0.1:{serve_http(answer)}/v1"

    config = tmp_path / "tidegate.toml"
    config.write_text(f"[providers.fast]\nkind = 'groq'\nbase_url = '{provider('groq')}'\n")
    other = "import os; c = openai.OpenAI(api_key='other', base_url=os.environ['OPENAI_API_BASE']); ask()"
    env = {"OPENAI_BASE_URL": provider("first"), "OPENAI_API_BASE": provider("second")}
    done = run(f"{CALL_OPENAI}ask(); {other}", "--config", config, env=env)
    assert heard == [("first", "Bearer k"), ("second", "Bearer other")], done.stderr
