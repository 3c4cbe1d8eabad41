"""Tests of `tidegate run --resume` and `tidegate resume`."""

import contextlib
import gzip
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest
from conftest import BINARY, ROOT, run_command
from google import genai
from helpers import stats, until

MODEL = "gpt-5.4-mini"
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
PYTHON_PROGRAM = """
import openai
ask, text = openai.OpenAI(api_key="sk-test").chat.completions.create, "start"
for call in range(1, 201):
    request = {"model": "gpt-5.4-mini", "messages": [{"role": "user", "content": f"call {call} after {text}"}]}
    if call % 2:
        text = ask(**request).choices[0].message.content
    else:
        text = "".join(chunk.choices[0].delta.content or "" for chunk in ask(**request, stream=True))
    print(text)
"""


class Provider:
    """A chat API whose every answer differs. `fault` spoils its replies, and `on_call` runs before each."""

    def __init__(self, serve_http):
        self.calls, self.fault, self.compresses, self.on_call = 0, None, False, lambda: None
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{serve_http(lambda request: self.handle(request))}"

    def handle(self, request):
        body = request.rfile.read(int(request.headers.get("content-length", 0)))
        is_stream = b'"stream":true' in body.replace(b" ", b"")
        with self.lock:
            self.calls += 1
            message = {"role": "assistant", "content": f"answer {self.calls}"}
            self.on_call()
        error = {"error": {"message": "no", "type": "invalid_request_error"}}
        if is_stream:
            chunks = [{"choices": [{"index": 0, "delta": message}]}]
            ending = [
                {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
                {"choices": [], "usage": USAGE},
            ]
            chunks += {"cut": [], "error": [error]}.get(self.fault, ending)
            parts = [f"data: {json.dumps(chunk)}\n\n" for chunk in chunks] + ["data: [DONE]\n\n"] * (len(chunks) == 3)
        else:
            answer = {"choices": [{"message": message, "finish_reason": "stop"}], "usage": USAGE}
            parts = [json.dumps(error if self.fault == "error" else answer)]
        parts = [gzip.compress("".join(parts).encode())] if self.compresses else [part.encode() for part in parts]
        with contextlib.suppress(OSError):
            request.send_response(400 if self.fault == "error" and not is_stream else 200)
            request.send_header("content-type", "text/event-stream" if is_stream else "application/json")
            request.send_header("x-ratelimit-remaining-requests", "9999")
            if self.compresses:
                request.send_header("content-encoding", "gzip")
            request.end_headers()
            for part in parts:
                request.wfile.write(part)
                time.sleep(0.05 if self.fault == "slow" else 0)


@pytest.fixture
def provider(serve_http):
    return Provider(serve_http)


@pytest.fixture
def stored(tmp_path):
    """The folder of all names."""
    return tmp_path / "home" / "tidegate" / "resume"


def launch(server, command, *flags, name="job"):
    arguments = [BINARY, "run", "--upstream", server.url, f"--resume={name}", *flags, "--", *command]
    pipes = {stream: subprocess.PIPE for stream in ("stdin", "stdout", "stderr")}
    return subprocess.Popen(arguments, text=True, start_new_session=True, **pipes)


class Run:
    """A run whose command only waits, so that the test makes the calls. `said` is its error output, once it ends."""

    def __init__(self, server, *flags, name="job"):
        self.process = launch(server, ["sh", "-c", "echo $ANTHROPIC_BASE_URL; cat"], *flags, name=name)
        self.url = self.process.stdout.readline().strip()
        assert self.url.startswith("http://127.0.0.1:"), self.process.stderr.read()
        self.client = openai.OpenAI(api_key="sk-first-key", base_url=self.url + "/v1", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.said = self.process.communicate(timeout=20)[1]

    def ask(self, prompt="hello", key=None, **fields):
        request = {"model": MODEL, "messages": [{"role": "user", "content": prompt}]} | fields
        reply = self.client.with_options(api_key=key).chat.completions.create(**request)
        if fields.get("stream"):
            return "".join(choice.delta.content or "" for chunk in reply for choice in chunk.choices)
        return reply.choices[0].message.content


def listing():
    return {row["name"]: row for row in json.loads(run_command("resume", "list", "--json"))}


@pytest.mark.parametrize(
    "command", [[sys.executable, "-u", "-c", PYTHON_PROGRAM], ["node", ROOT / "tests/node/resume.js"]], ids=["py", "js"]
)
def test_a_program_killed_at_call_180_of_200_pays_for_21_more(provider, command):
    # The gateway is killed too, with call 180 in flight.
    provider.on_call = lambda: provider.calls == 180 and os.killpg(first.pid, signal.SIGKILL)
    first = launch(provider, command)
    before = first.communicate(timeout=60)[0].splitlines()
    assert (first.returncode, len(before)) == (-signal.SIGKILL, 179)

    second = launch(provider, command)
    after, said = second.communicate(timeout=60)
    assert (second.returncode, provider.calls - 180) == (0, 21), said
    assert after.splitlines() == before + [f"answer {number}" for number in range(181, 202)]
    assert "179 stored answers" in said and "its tools run again" in said
    assert "200 calls: 21 answered, 0 failed, 179 served again" in said


def test_every_dialect_is_served_again_plain_and_streamed(sim):
    def call_all(run):
        messages, gpt = [{"role": "user", "content": "hello"}], run.client
        claude = anthropic.Anthropic(api_key="k", base_url=run.url).messages
        with genai.Client(api_key="k", http_options={"base_url": run.url}) as google:
            replies = [
                gpt.chat.completions.create(model="m", messages=messages),
                *gpt.chat.completions.create(model="m", messages=messages, stream=True),
                gpt.responses.create(model="m", input="hello"),
                *gpt.responses.create(model="m", input="hello", stream=True),
                gpt.embeddings.create(model="m", input="hello"),
                claude.create(model="m", max_tokens=9, messages=messages),
                *claude.create(model="m", max_tokens=9, messages=messages, stream=True),
                *google.models.generate_content(model="m", contents="hello").candidates,
                *(chunk.candidates[0] for chunk in google.models.generate_content_stream(model="m", contents="hello")),
            ]
        with gpt.responses.connect() as socket:
            socket.send({"type": "response.create", "model": "m", "input": "by socket"})
            return [*replies, next(event for event in socket if event.type == "response.completed")]

    with Run(sim) as first:
        received = call_all(first)
        first.process.kill()
    with Run(sim) as second:
        assert call_all(second) == received
    assert stats(sim)["requests"] == 10 and "10 served again" in second.said


def test_a_stream_is_stored_whole_before_its_finish_reason_is_passed_on(provider):
    request = {"model": MODEL, "messages": [], "stream": True, "stream_options": {"include_usage": True}}
    provider.fault = "slow"
    with Run(provider) as run:
        next(chunk for chunk in run.client.chat.completions.create(**request) if chunk.choices[0].finish_reason)
        run.process.kill()
    with Run(provider) as run:
        assert list(run.client.chat.completions.create(**request))[-1].usage.total_tokens == 1100
    assert provider.calls == 1


def test_a_stream_that_the_program_leaves_is_cancelled_and_not_stored(start):
    sim = start("sim", "--latency", "20", "--first-token", "0", "--reply-tokens", "400")
    with Run(sim) as run:
        with run.client.chat.completions.create(model="m", messages=[], stream=True) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
        until(lambda: stats(sim)["disconnected"] == 1, seconds=5)
    assert "1 abandoned" in run.said and not listing()


def test_identical_requests_get_their_own_answers_in_turn_and_others_match_in_any_order(provider):
    prompts = [f"item {number}" for number in range(30)]
    with Run(provider) as run, ThreadPoolExecutor(8) as pool:
        assert [run.ask() for _ in range(3)] == ["answer 1", "answer 2", "answer 3"]
        answers = list(pool.map(run.ask, prompts))
    for _ in range(2):
        with Run(provider) as run, ThreadPoolExecutor(8) as pool:
            assert list(pool.map(run.ask, prompts[::-1])) == answers[::-1]
            assert [run.ask() for _ in range(5)] == [f"answer {number}" for number in (1, 2, 3, 34, 35)]
    assert provider.calls == 35


@pytest.mark.parametrize("compresses", [False, True])
def test_errors_and_cut_streams_are_not_stored_and_answers_are(provider, compresses):
    provider.compresses = compresses
    with Run(provider) as run:
        for provider.fault, stream in [("error", False), ("error", True), ("cut", True)]:
            with contextlib.suppress(openai.APIError):
                run.ask(stream=stream)
        provider.fault = None
        assert (run.ask(stream=False), run.ask(stream=True)) == ("answer 4", "answer 5")
    with Run(provider) as run:
        assert (run.ask(stream=False), run.ask(stream=True)) == ("answer 4", "answer 5")
    assert "with 2 stored answers" in run.said


def test_labels_and_sdk_headers_are_ignored_and_options_are_not(provider):
    def labelled(session):
        headers = {"idempotency-key": session, "x-stainless-retry-count": str(len(session))}
        return {"user": session, "metadata": {"id": session}, "prompt_cache_key": session, "extra_headers": headers}

    with Run(provider) as run:
        run.ask(extra_body={"a": 1, "b": 2}, stream=True, **labelled("one"))
    with Run(provider) as run:
        same = {"extra_body": {"b": 2, "a": 1}, "stream": True}
        changes = [{"temperature": 0}, {"model": "other"}, {"extra_headers": {"openai-beta": "x"}}]
        assert "answer 1" not in [run.ask(**same | change) for change in [*changes, {"extra_query": {"v": "2"}}]]
        assert run.ask(**same, **labelled("second")) == "answer 1"


def test_another_key_or_server_gets_an_answer_only_on_request(provider, serve_http):
    with Run(provider) as run:
        run.ask()
    with Run(provider) as run:
        assert run.ask(key="sk-rotated") == "answer 2"
    assert "another API key" in run.said and "--resume-any-account" in run.said
    with Run(other := Provider(serve_http)) as run:
        run.ask()
    with Run(provider, "--resume-any-account") as run:
        assert run.ask(key="sk-rotated") == "answer 1"
    assert (provider.calls, other.calls) == (2, 1)


def test_requests_with_state_or_side_effects_always_reach_the_provider(provider):
    for _ in range(2):
        with Run(provider) as run:
            run.client.files.create(file=b"{}", purpose="batch")
            run.client.files.retrieve("file-1")
            run.client.images.generate(prompt="a tide")
            for fields in [{"background": True}, {"conversation": "c"}, {"tools": [{"type": "mcp"}]}]:
                run.ask(extra_body=fields)
    assert provider.calls == 12 and "3 calls with side effects" in run.said and not listing()


def test_a_served_answer_counts_against_no_budget_limit_guard_or_ledger(provider, tmp_path):
    def spending():
        return run_command("usage", "--format", "csv")

    config = tmp_path / "tidegate.toml"
    config.write_text("[guards]\nloop_calls = 1000")
    with Run(provider, "--config", config) as first:
        answers = [first.ask(stream=number % 2 == 0) for number in range(12)]
    spent = spending()
    config.write_text(
        "[guards]\nloop_calls = 3\n[[budgets]]\nscope = 'agent'\nperiod = 'day'\ntokens = 1\n"
        "[providers.main]\nkind = 'openai'\n[[providers.main.limits]]\nrpd = 1"
    )
    with Run(provider, "--config", config, "--agent", "scout") as second:
        assert [second.ask(stream=number % 2 == 0) for number in range(11)] == answers[:11]
        request = {"model": MODEL, "messages": [{"role": "user", "content": "hello"}], "stream": False}
        headers = second.client.chat.completions.with_raw_response.create(**request).headers
        with pytest.raises(openai.APIStatusError, match="budget"):
            second.ask()
    assert headers["x-tidegate-replayed"] == "true" and not re.search("cost|ratelimit", " ".join(headers))
    assert ",12,12000," in spent and spending() == spent
    paid = re.search(r"1,200 out; (\$[\d.]+)", first.said)[1]
    assert f"12 served again, saving {paid} (tokens 12,000 in, 1,200 out)" in second.said


def test_prompts_that_never_match_are_explained_while_the_program_runs(provider):
    with Run(provider) as run:
        run.ask(f"It is {time.time()}")
    with Run(provider) as run:
        for _ in range(10):
            run.ask(f"It is {time.time()}")
        assert "resuming" in run.process.stderr.readline()
        assert "so far, no request matched" in run.process.stderr.readline()
    assert "no request matched" in run.said and "timestamp" in run.said


def test_the_files_are_private_and_a_name_stays_in_its_folder(provider, stored):
    names = ["../../escape", "..", "/tmp/é x"]
    for name in names:
        with Run(provider, name=name) as run:
            run.ask("a secret prompt")
    files = list(stored.glob("*/*"))
    assert len(files) == 3 and list(listing()) == names
    assert not [path for path in [stored, *stored.rglob("*")] if path.stat().st_mode & 0o077]
    assert not [file for file in files if re.search(b"secret|sk-first|answer|content", file.read_bytes())]
    assert "1 to 80 bytes" in run_command("run", "--resume", "", "--", "true", status=2)

    run_command("resume", "remove", "..")
    assert "no answers are stored under `..`" in run_command("resume", "remove", "..", status=1)
    assert len(listing()) == 2
    run_command("resume", "remove", "--all")
    assert not list(stored.iterdir())


def test_a_name_in_use_is_neither_shared_nor_removed(provider):
    with Run(provider) as run:
        run.ask()
        assert "another run is using" in run_command("run", "--resume", "job", "--", "true", status=1)
        assert "a run is using" in run_command("resume", "remove", "job", status=1)
        assert listing()["job"]["running"]
    assert (listing()["job"]["running"], listing()["job"]["answers"]) == (False, 1)


def test_answers_are_bounded_in_size_and_age(provider, stored):
    with Run(provider, "--resume-max-size", "12KB") as run:
        assert [run.ask(str(number)) for number in range(5)][-1] == "answer 5"
    assert "2 answers could not be stored: the limit of 12 KB" in run.said and listing()["job"]["bytes"] == 12 << 10
    os.utime(oldest := min(stored.glob("job/*")), (0, time.time() - 8 * 86_400))
    with Run(provider) as run:
        assert not oldest.exists() and (run.ask("0"), run.ask("1")) == ("answer 6", "answer 2")


def test_the_oldest_names_are_removed_once_the_others_take_too_much(provider, stored):
    for name in ("old", "recent"):
        with Run(provider, name=name) as run:
            run.ask()
        # The file is sparse, so it takes no space.
        os.truncate(next(stored.glob(f"{name}/*")), 3 << 30)
    with Run(provider):
        assert set(listing()) == {"recent", "job"}


def test_a_full_disk_fails_no_call(provider, stored):
    with Run(provider) as run:
        limit = resource.prlimit(run.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(run.process.pid, resource.RLIMIT_FSIZE, (10, limit[1]))
        assert (run.ask(), run.ask(stream=True)) == ("answer 1", "answer 2")
        resource.prlimit(run.process.pid, resource.RLIMIT_FSIZE, limit)
        run.ask()
    assert "2 answers could not be stored" in run.said and len(list(stored.glob("job/*"))) == 1


def test_a_plain_answer_that_follows_keep_alives_is_stored(serve_http):
    def handle(request):
        request.rfile.read(int(request.headers["content-length"]))
        request.send_response(200)
        request.send_header("content-type", "application/json")
        request.end_headers()
        for _ in range(8):
            request.wfile.write(b"\n")
            time.sleep(0.1)
        request.wfile.write(json.dumps({"choices": [{"message": {"content": str(time.time())}}]}).encode())

    server, answers = SimpleNamespace(url=f"http://127.0.0.1:{serve_http(handle)}"), set()
    for _ in range(2):
        with Run(server) as run:
            # The gateway sends its headers after half of the client's timeout.
            answers.add(run.ask(timeout=1))
    assert len(answers) == 1


def test_a_damaged_file_or_an_unwritable_folder_fails_no_call(provider, stored):
    with Run(provider) as run:
        assert [run.ask() for _ in range(3)] == ["answer 1", "answer 2", "answer 3"]
    first, second, _ = sorted(stored.glob("job/*"))
    first.write_bytes(b"")
    second.write_bytes(second.read_bytes()[::-1])
    for _ in range(2):
        with Run(provider) as run:
            assert [run.ask() for _ in range(3)] == ["answer 4", "answer 5", "answer 3"]

    with Run(provider) as run:
        stored.rename(stored.with_name("moved"))
        stored.write_text("not a folder")
        assert (run.ask(), run.ask(stream=True)) == ("answer 6", "answer 7")
    assert "2 answers could not be stored" in run.said
    with Run(provider) as run:
        assert run.ask() == "answer 8"
    assert "no answers will be stored" in run.said
