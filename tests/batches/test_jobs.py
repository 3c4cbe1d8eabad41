"""Limits, failures, deadlines and edits."""

import json
import signal
import subprocess
import time

import pytest
from conftest import BINARY
from docs.blocks import find
from helpers import until

from .conftest import VIA, every_vendor, only
from .vendors import Anthropic, Azure, Gemini, OpenAI


@only(OpenAI, Azure, Gemini)
def test_jobs_are_split_to_fit_the_queue(batch, vendor):
    vendor.queue_limit, vendor.job_seconds = 6, 0.2
    batch.write(range(10))
    assert "was refused" in batch.run(*VIA)
    batch.assert_answered_once(range(10))
    assert not vendor.ordinary and not batch.state.exists()


def test_one_file_can_mix_vendors_models_and_paths(batch, vendor, serve_vendor):
    anthropic, gemini = serve_vendor(Anthropic), serve_vendor(Gemini)
    inputs = {"model": "text-embedding-3-small", "input": ["Word"] * 20_000}
    embeddings = [{"custom_id": number, "url": "/v1/embeddings", "body": inputs} for number in range(3)]
    url = "/v1/models/gemini-embedding-001:embedContent"
    embeddings.append({"custom_id": 3, "url": url, "body": {"content": {"parts": [{"text": "Word"}]}}})
    batch.write([0, batch.line(1, model="gpt-4o-mini"), batch.line(2, anthropic), batch.line(3, gemini), *embeddings])
    batch.run(*VIA)
    assert {line["custom_id"] for line in batch.read(batch.output)} == {0, 1, 2, 3, "№ 0", "№ 1", "№ 2", "№ 3"}
    assert sorted(len(job.requests) for job in vendor.own_jobs()) == [1, 1, 1, 2]
    assert (len(anthropic.jobs), len(gemini.jobs)) == (1, 2)


@every_vendor
def test_only_errors_that_can_pass_are_retried(batch, vendor):
    vendor.failures |= {"Item 1": [500, 429], "Item 2": [400], "Item 3": [500] * 4}
    batch.write(range(4))
    assert "№ 2 and 1 more: As scripted." in batch.run(*VIA, status=1)
    assert batch.failures() == {"№ 2": "As scripted.", "№ 3": "As scripted."}
    replies = [line["response"] for line in batch.read(batch.errors)]
    assert [reply["status_code"] for reply in replies] == [400, 500] and "As scripted." in str(replies[1]["body"])
    assert [len(job.requests) for job in vendor.own_jobs()] == [4, 2, 2, 1]
    batch.run(*VIA)
    batch.assert_answered_once(range(4))
    assert not batch.errors.exists()


@only(OpenAI, Anthropic)
def test_a_request_that_spoils_its_job_fails_alone(batch):
    batch.write([0, batch.line(1, malformed=True), 2])
    batch.run(*VIA, status=1)
    assert list(batch.failures()) == ["№ 1"] and "malformed" in batch.failures()["№ 1"]
    batch.assert_answered_once([0, 2])


@only(Anthropic)
def test_bad_requests_that_are_named_one_at_a_time_cost_the_others_nothing(batch, vendor):
    sizes, create = [], vendor.create
    vendor.create = lambda request: sizes.append(request.body.count(b"custom_id")) or create(request)
    batch.write(batch.line(number, malformed=True) if number % 10 == 5 else number for number in range(200))
    batch.run(*VIA, "--deadline", "1d", status=1)
    assert set(batch.failures().values()) == {"malformed: Extra inputs are not permitted"}
    assert "requests." not in batch.errors.read_text() and not vendor.ordinary and sum(sizes) < 6 * 200
    batch.assert_answered_once([number for number in range(200) if number % 10 != 5])


@only(Anthropic)
def test_check_names_the_form_that_a_line_needs(batch, vendor):
    body = vendor.body("Hello")
    uncapped = {"custom_id": 0, "url": vendor.path, "body": {"model": vendor.model, "messages": body["messages"]}}
    batch.configure(provider("main", vendor))
    batch.write([uncapped, {"custom_id": "a", "params": body}, {"key": "b", "request": {}}])
    said = batch.run("--check", status=1).splitlines()
    assert "`max_tokens`" in said[1] and '"url": "/v1/messages"' in said[2] and ":generateContent" in said[3]


def test_the_manuals_lines_go_to_three_vendors(batch, vendor, serve_vendor):
    anthropic, gemini = serve_vendor(Anthropic), serve_vendor(Gemini)
    # The mock has only one version of Gemini's API.
    batch.input.write_text(find("batches.md", "custom_id").text.replace("/v1beta/", "/v1/"))
    batch.run(*VIA)
    assert vendor.batched == anthropic.batched == gemini.batched == {"Hello": 1}


@only(OpenAI, Anthropic)
def test_only_the_rest_of_an_expired_job_is_sent_again(batch, vendor):
    batch.write(range(6))
    batch.stall()
    vendor.end_jobs("expired")
    batch.wait()
    batch.assert_answered_once(range(6))


@only(Gemini)
@pytest.mark.parametrize("ending", ["expired", "failed"])
def test_a_job_that_ends_with_no_results_is_sent_again_and_what_it_ran_is_estimated(batch, vendor, ending):
    batch.write(range(6))
    batch.stall()
    vendor.end_jobs(ending)
    batch.wait()
    usage = batch.usage()
    assert (len(batch.read(batch.output)), usage["calls"]) == (6, 9) and 0 < usage["estimated_usd"] < usage["usd"]


def test_a_job_that_someone_cancels_at_the_vendor_is_not_created_again(batch, vendor):
    batch.write(range(4))
    batch.stall("--deadline", "1d")
    vendor.end_jobs("cancelled")
    batch.wait(status=1)
    assert set(batch.failures()) == {"№ 2", "№ 3"}
    batch.assert_answered_once(range(2))


@every_vendor
def test_near_the_deadline_the_unfinished_requests_become_ordinary_calls(batch, vendor):
    batch.write(range(6))
    began = time.monotonic()
    batch.stall("--deadline", "1.6s")
    assert "still running 1s before it" in batch.wait()
    batch.assert_answered_once(range(6))
    assert (len(vendor.batched), len(vendor.ordinary)) == (3, 3) and not batch.state.exists()
    assert time.monotonic() - began > 0.8


def test_ctrl_c_leaves_the_job_running_and_cancel_collects_what_it_finished(batch, vendor):
    batch.write(range(4))
    batch.stall()
    second = subprocess.run(batch.command(*VIA), capture_output=True, text=True, timeout=30)
    assert "another batch" in second.stderr
    batch.process.send_signal(signal.SIGINT)
    assert "--cancel" in batch.wait(status=130)
    assert [(job.state, job.is_cancelling) for job in vendor.own_jobs()] == [("running", False)]
    assert not any(vendor.key.encode() in file.read_bytes() for file in batch.folder.rglob("*") if file.is_file())
    assert "in jobs at a provider, so not counted: 4 requests" in batch.run(*VIA, "--check")
    batch.input.write_text(batch.input.read_text() + "{")
    batch.run(*VIA, "--cancel")
    batch.assert_answered_once(range(2))


def test_an_empty_input_cancels_nothing_and_cancel_needs_no_input(batch, vendor):
    batch.write(range(4))
    batch.stall()
    batch.kill()
    batch.write([])
    assert "has no requests" in batch.run(*VIA, status=1) and not vendor.own_jobs()[0].is_cancelling
    batch.input.unlink()
    assert "out.removed.jsonl has 2 answers" in batch.run("--cancel")
    vendor.stall_at = None
    batch.write(range(4))
    batch.run(*VIA)
    batch.assert_answered_once(range(4))
    assert not (batch.folder / "out.removed.jsonl").exists()


def test_a_run_without_via_waits_for_the_jobs_and_sends_only_new_lines(batch, vendor):
    batch.write(range(4))
    batch.stall()
    batch.kill()
    batch.write(range(6))
    batch.start()
    until(lambda: len(vendor.ordinary) == 2)
    vendor.stall_at = None
    batch.wait()
    batch.assert_answered_once(range(6))
    assert len(vendor.batched) == 4 and not batch.state.exists()


def test_an_ordinary_answer_that_a_kill_kept_out_of_the_output_is_not_bought_again(batch, vendor):
    vendor.failures["Item 2"] = [400]
    batch.write(range(3))
    batch.run(status=1)
    reply = batch.read(batch.errors)[0]["response"]
    assert (reply["status_code"], reply["body"]) == (400, vendor.error(400, "As scripted."))
    batch.output.write_bytes(batch.output.read_bytes()[:-20])
    batch.run(*VIA)
    assert (len(batch.read(batch.output)), list(vendor.batched), vendor.ordinary.total()) == (3, ["Item 2"], 2)
    assert not batch.state.exists()


def test_answers_to_edited_and_removed_lines_are_kept_apart(batch, vendor):
    batch.write(range(3))
    batch.stall()
    batch.kill()
    vendor.stall_at = None
    batch.write([batch.line(1, max_tokens=99), 2, 3])
    batch.run(*VIA)
    ids = [
        sorted(line["custom_id"] for line in batch.read(batch.folder / name))
        for name in ("out.jsonl", "out.removed.jsonl")
    ]
    assert ids == [["№ 1", "№ 2", "№ 3"], ["№ 0", "№ 1"]]
    assert [len(job.requests) for job in vendor.own_jobs()] == [3, 2]
    assert batch.usage()["usd"] == pytest.approx(vendor.usd)
    batch.write([0, batch.line(1, max_tokens=99), 2, 3])
    assert "4 of them answered already" in batch.run(*VIA, "--check")
    batch.run(*VIA)
    assert (len(batch.read(batch.output)), len(vendor.jobs)) == (4, 2)
    assert [line["custom_id"] for line in batch.read(batch.folder / "out.removed.jsonl")] == ["№ 1"]


def test_a_job_with_no_line_left_in_the_input_is_cancelled(batch, vendor):
    batch.write(range(4))
    batch.stall()
    batch.kill()
    vendor.faults["after cancel"].append(lambda: setattr(vendor, "stall_at", None))
    batch.write([4])
    batch.run(*VIA)
    assert vendor.own_jobs()[0].state == "cancelled" and not batch.state.exists()


def provider(name, vendor):
    variable = next(name for name in vendor.environment() if "KEY" in name)
    return f'[providers.{name}]\nkind = "{vendor.kind}"\nbase_url = "{vendor.url}"\napi_key_env = "{variable}"\n'


@only(OpenAI, Gemini)
def test_a_route_or_a_providers_name_selects_the_provider(batch, vendor, serve_vendor):
    first = serve_vendor(type(vendor))
    batch.configure(
        provider("first", first) + provider("second", vendor) + f'[routes.cheap]\ntargets = ["second/{vendor.model}"]'
    )
    lines = [json.dumps(batch.line(number)) for number in range(2)]
    names = ["cheap", f"second/{vendor.model}"]
    batch.write(json.loads(line.replace(vendor.model, name)) for line, name in zip(lines, names, strict=True))
    batch.run(*VIA)
    batch.assert_answered_once(range(2))
    assert len(vendor.jobs) == 1 and not first.requests


def test_a_job_is_collected_after_its_provider_is_renamed(batch, vendor):
    batch.write(range(4))
    batch.stall()
    batch.kill()
    vendor.stall_at = None
    batch.configure(provider("main", vendor))
    batch.run(*VIA)
    batch.assert_answered_once(range(4))


@only(Anthropic, Gemini)
def test_the_key_goes_only_to_the_configured_address(batch, vendor, serve_http):
    elsewhere = []
    vendor.public_url = f"http://127.0.0.1:{serve_http(lambda request: elsewhere.append(request.path))}"
    batch.write(range(2))
    batch.run(*VIA)
    batch.assert_answered_once(range(2))
    assert not elsewhere


def test_what_no_batch_api_takes_is_sent_at_the_full_price_only_with_a_deadline(batch, vendor):
    batch.configure(provider("main", vendor) + provider("other", vendor).replace('"openai"', '"deepseek"'))
    batch.write([0, batch.line(1, model=f"other/{vendor.model}"), batch.line(2, background=True)])
    said = batch.run(*VIA, status=1)
    assert "in.jsonl:2: provider `other` has no batch API" in said and "in.jsonl:3: it has side effects" in said
    assert not vendor.requests and not batch.state.exists()
    batch.run(*VIA, "--deadline", "1d")
    assert (list(vendor.batched), sorted(vendor.ordinary)) == (["Item 0"], ["Item 1", "Item 2"])


def test_a_server_without_a_batch_api_or_a_wrong_key_fails_at_once(batch, vendor, monkeypatch):
    batch.write(range(2))
    vendor.root = "/nowhere"
    assert "no batch API" in batch.run(*VIA, status=1)
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    assert "Incorrect API key" in batch.run(*VIA, status=1)
    assert len(batch.failures()) == 2 and not vendor.ordinary and not batch.state.exists()


def test_jobs_stay_within_a_budget_and_a_killed_run_is_charged_to_it_once(batch, vendor):
    batch.configure('[[budgets]]\nscope = "fleet"\nperiod = "month"\nusd = 0.0002')
    vendor.faults["after create"].append(batch.kill_and_hang_up)
    batch.write(range(20))
    batch.run(*VIA, status=-9)
    batch.run(*VIA, status=1)
    assert 0.00015 < vendor.usd <= 0.0002 and all("budget" in message for message in batch.failures().values())
    assert {line["error"]["code"] for line in batch.read(batch.errors)} == {"budget"}
    batch.assert_answered_once(range(20 - len(batch.failures())))


def test_check_gives_the_cost_and_needs_no_key_network_or_output(batch, vendor, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    batch.write(range(100, 1100))
    command = [BINARY, "batch", batch.input, "--check", "--redis", vendor.url.replace("http", "redis")]
    said = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    assert said == find("batches.md", "The input is valid").text
    ordinary, batched = (float(line.split("up to $")[1].split()[0]) for line in said.splitlines() if "up to" in line)
    # The output caps allow 16 tokens a line, and each prompt has fewer than 20.
    assert 16 * 4.5e-3 < ordinary < 16 * 4.5e-3 + 20 * 0.75e-3 and batched == pytest.approx(ordinary / 2, abs=1e-4)
    batch.configure(provider("main", vendor))
    assert f"${batched:.4f}\n" in batch.run(*VIA, "--check")
    batch.write([0, batch.line(1, stream=True)])
    assert "in.jsonl:2: a request in a batch cannot be streamed" in batch.run(*VIA, "--check", status=1)
    assert not vendor.requests and sorted(file.name for file in batch.folder.iterdir()) == [
        "in.jsonl",
        "log",
        "tidegate.toml",
    ]
