"""Tests of `tidegate batch`. Run with `--items 20000 -s` for the long version."""

import json
import signal
import subprocess
import time

import pytest
from conftest import BINARY
from helpers import respond, stats, until


def line(number, **body):
    body = {
        "model": "gpt-4o-mini",
        "messages": [{"role": "user", "content": f"Item {number}"}],
        "max_tokens": 16,
    } | body
    return json.dumps({"custom_id": f"item-{number}", "method": "POST", "url": "/v1/chat/completions", "body": body})


class Files:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.errors, self.state = folder / "out.errors.jsonl", folder / "out.jsonl.state"

    def write(self, *lines):
        self.input.write_text("".join(line + "\n" for line in lines))

    def command(self, url):
        return [BINARY, "batch", self.input, self.output, "--upstream", url]

    def run(self, url):
        return subprocess.run(self.command(url), capture_output=True, text=True, timeout=600)

    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def ids(self, file=None):
        return sorted(json.loads(line)["custom_id"] for line in (file or self.output).read_text().splitlines())


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def test_a_batch_killed_twice_outputs_every_item_exactly_once(files, start, request):
    items = request.config.getoption("--items")
    rpm = 24_000
    sim = start("sim", "--rpm", str(rpm), "--burst", "1", "--latency", "0.05", "--reply-tokens", "8")
    files.write(*map(line, range(items)))
    began = time.monotonic()
    for share in (0.25, 0.6):
        with subprocess.Popen(files.command(sim.url), stderr=subprocess.DEVNULL) as process:
            until(lambda: files.count() >= share * items, seconds=300)  # noqa: B023
            process.kill()
    assert files.count() < items
    with files.output.open("a") as output:
        output.write('{"id":"batch_req_0123","custom_id":"item-')
    done = files.run(sim.url)
    assert done.returncode == 0, done.stderr
    assert files.ids() == sorted(f"item-{number}" for number in range(items))
    assert not files.state.exists() and not files.errors.exists()
    seen = stats(sim)
    print(
        f"\n{items} items in {time.monotonic() - began:.1f} s, with a floor of {(items / rpm * 60) - 1:.1f} s: {seen}"
    )
    assert (files.run(sim.url).returncode, stats(sim)["served"]) == (0, seen["served"])
    first = json.loads(files.output.read_text().split("\n", 1)[0])
    assert (first["response"]["status_code"], first["error"]) == (200, None) and first["response"]["body"]["choices"]


@pytest.fixture
def provider(serve_http):
    class Provider:
        statuses, asked, keys = {}, [], set()

    def handle(request):
        content = json.loads(request.rfile.read(int(request.headers["content-length"])))["messages"][0]["content"]
        request.headers.replace_header("content-length", "0")
        Provider.asked.append(content)
        Provider.keys.add(request.headers["authorization"])
        status = Provider.statuses.get(content, 200)
        answer = {"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop"}]}
        if status == "slow":
            time.sleep(1.5)
        respond(request, *((answer,) if status in (200, "slow") else ({"error": {"message": "As scripted."}}, status)))

    Provider.url = f"http://127.0.0.1:{serve_http(handle)}"
    return Provider


def test_failures_are_listed_and_tried_again_unless_the_provider_may_have_acted(files, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-kept-out-of-files")
    provider.statuses = {"Item 1": 400, "Item 2": 500}
    files.write(line(0), line(1), line(2, background=True))
    done = files.run(provider.url)
    assert done.returncode == 1 and "item-1: " in done.stderr and "may have acted" in done.stderr
    assert (files.ids(), files.ids(files.errors)) == (["item-0"], ["item-1", "item-2"])
    assert not any(b"sk-kept" in file.read_bytes() for file in files.input.parent.rglob("*") if file.is_file())
    provider.statuses = {}
    assert files.run(provider.url).returncode == 1
    assert (files.ids(), files.ids(files.errors)) == (["item-0", "item-1"], ["item-2"])
    assert (provider.asked.count("Item 2"), provider.keys) == (1, {"Bearer sk-kept-out-of-files"})


def test_ctrl_c_saves_the_answers_of_calls_in_flight(files, provider):
    provider.statuses = {"Item 0": "slow"}
    files.write(line(0))
    with subprocess.Popen(files.command(provider.url), stderr=subprocess.DEVNULL) as process:
        until(lambda: provider.asked)
        assert "another batch" in files.run(provider.url).stderr
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert (files.run(provider.url).returncode, files.ids(), provider.asked) == (0, ["item-0"], ["Item 0"])


def test_a_request_that_was_removed_after_a_kill_is_not_sent(files, provider):
    provider.statuses = {"Item 0": "slow"}
    files.write(line(0))
    with subprocess.Popen(files.command(provider.url), stderr=subprocess.DEVNULL) as process:
        until(lambda: provider.asked)
        process.kill()
    files.write(line(1))
    assert (files.run(provider.url).returncode, provider.asked) == (0, ["Item 0", "Item 1"])


def test_an_input_file_with_a_bom_and_crlf_is_the_same_batch(files, provider):
    files.write(line(0), line(1))
    files.run(provider.url)
    files.input.write_bytes(f"\ufeff{line(1)}\r\n\r\n  {line(0)}\r\n{line(2)}".encode())
    assert (files.run(provider.url).returncode, len(provider.asked), files.count()) == (0, 3, 3)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (line(0), "used twice"),
        (line(1)[:-1], "one JSON object"),
        (line(1, stream=True), "cannot be streamed"),
        (line(1).replace("/v1/chat", "http://elsewhere.test/v1/chat"), "path of a model call"),
        (line(1).replace("POST", "DELETE"), "must be POST"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_sent(files, provider, second, message):
    files.write(line(0), second)
    done = files.run(provider.url)
    assert "in.jsonl:2: " in done.stderr and message in done.stderr
    assert (done.returncode, provider.asked) == (1, [])


def test_an_unrelated_output_file_or_an_answer_to_a_changed_request_is_refused(files, provider):
    files.write(line(0))
    files.output.write_text("precious")
    assert "not a line of a batch's output" in files.run(provider.url).stderr
    assert files.output.read_text() == "precious"
    files.output.unlink()
    files.run(provider.url)
    files.write(line(0, max_tokens=99))
    assert "an answer to another request" in files.run(provider.url).stderr


def test_all_bad_lines_are_reported_together_and_other_file_formats_are_named(files, provider):
    files.write(*(text for number in range(6) for text in (line(number), line(number).replace("url", "uri"))))
    said = files.run(provider.url).stderr
    assert all(f"in.jsonl:{number}: " in said for number in range(2, 13, 2)) and "6 lines" in said
    for text, cause in [(f"[{line(0)},\n{line(1)}]", "JSON array"), (f"{line(0)}\r{line(1)}\r", "carriage return")]:
        files.input.write_bytes(text.encode())
        assert cause in files.run(provider.url).stderr
    assert provider.asked == []


def test_piped_input_with_an_azure_path_and_a_numeric_id_is_accepted(files, provider):
    text = line(0).replace("/v1/", "/").replace('"item-0"', "17")
    for _ in range(2):
        command = [BINARY, "batch", "/dev/stdin", files.output, "--upstream", provider.url]
        subprocess.run(command, input=text, text=True, check=True, timeout=60)
    assert (files.ids(), provider.asked) == ([17], ["Item 0"])
