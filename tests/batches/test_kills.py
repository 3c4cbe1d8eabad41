"""Kills and lost replies. Run with `-k five --items 60000 -s` for the long version."""

import shutil
import time

import psutil
import pytest
from helpers import until

from .conftest import VIA, every_vendor, only
from .vendors import Anthropic, Gemini, OpenAI
from .vendors.vendor import HangUp, Refusal


def raising(error):
    def fault():
        raise error

    return fault


@every_vendor
def test_a_batch_killed_five_times_is_answered_once_for_half_the_bill(batch, vendor, request):
    is_long = any(argument.startswith("--items") for argument in request.config.invocation_params.args)
    items = request.config.getoption("--items") if is_long else 40
    batch.write(range(items))
    vendor.queue_limit, vendor.job_seconds = items * 0.9, 3 * is_long

    def kill_while_writing():
        until(lambda: batch.output.stat().st_size > 0, seconds=120)
        batch.kill_and_hang_up()

    def kill_if_created():
        # OpenAI fails a job for want of room only after creating it.
        if vendor.own_jobs()[-1].state == "failed":
            return vendor.faults["after create"].append(kill_if_created)
        batch.kill_and_hang_up()

    has_files = vendor.kind != "anthropic"
    kills = [
        ("after upload" if has_files else "after list", batch.kill_and_hang_up),
        ("before create", batch.kill_and_hang_up),
        ("after create", kill_if_created),
        ("half of the results", kill_while_writing),
        ("before delete" if has_files else "after poll", batch.kill_and_hang_up),
    ]
    began = time.monotonic()
    for event, kill in kills:
        # Anthropic's first download only shows whose job it is.
        vendor.faults[event] += [None] * (event == "half of the results" and not has_files) + [kill]
        batch.start(*VIA)
        batch.wait(status=-9, seconds=600)
    batch.start(*VIA)
    memory = 0
    while batch.process.poll() is None:
        memory = max(memory, psutil.Process(batch.process.pid).memory_info().rss)
        time.sleep(0.05)
        assert time.monotonic() < began + 30 + items / 50
    batch.wait()
    seconds = time.monotonic() - began
    batch.assert_answered_once(range(items))
    assert vendor.usd == pytest.approx(vendor.list_usd / 2) and not vendor.ordinary and not batch.state.exists()
    sizes = [len(job.requests) for job in vendor.own_jobs() if job.state == "completed"]
    print(f"\n{vendor.kind}: {items} lines in jobs of {sizes}, {seconds:.0f} s, {memory >> 20} MB in the last run")
    print(f"billed ${vendor.usd:.6f} of ${vendor.list_usd:.6f}; the ledger has ${batch.usage()['usd']:.6f}")


@pytest.mark.parametrize(
    ("vendor", "error"),
    [(OpenAI, HangUp()), (Anthropic, Refusal(500, "Oops.")), (Gemini, HangUp())],
    indirect=["vendor"],
)
def test_a_job_that_was_created_despite_an_error_is_found_among_other_peoples(batch, vendor, error):
    def create_others():
        # These fill more than a page, and some have as many requests as ours.
        for number in range(120):
            vendor.add_foreign_job(5 if number % 50 == 0 else 1)
        raise error

    vendor.add_foreign_job(5)
    vendor.faults["after create"].append(create_others)
    batch.write(range(5))
    assert "found as" in batch.run(*VIA)
    batch.assert_answered_once(range(5))
    assert len(vendor.own_jobs()) == 1


@only(Anthropic)
def test_someone_elses_job_of_the_same_size_is_neither_cancelled_nor_taken_for_ours(batch, vendor):
    def create_another():
        vendor.add_foreign_job(4)
        raise HangUp

    vendor.faults["before create"].append(create_another)
    vendor.stall_at = 0
    batch.write(range(4))
    batch.start(*VIA, "--deadline", "1s")
    until(lambda: "deadline is near" in batch.log.read_text())
    vendor.stall_at = None
    assert "was not created" in batch.wait()
    batch.assert_answered_once(range(4))
    assert [job.state for job in vendor.jobs.values()] == ["completed"]


def test_a_job_that_is_slow_to_appear_in_the_listing_is_not_created_again(batch, vendor):
    hidden = {}

    def hide():
        hidden.update([vendor.jobs.popitem()])
        raise HangUp

    vendor.faults["after create"].append(hide)
    vendor.faults["before list"] += [None, None, None, lambda: vendor.jobs.update(hidden)]
    batch.flags = []
    batch.write(range(3))
    batch.run(*VIA)
    batch.assert_answered_once(range(3))


@only(Anthropic)
def test_a_job_that_is_collected_twice_is_in_the_ledger_once(batch, vendor):
    """Restoring the state directory has the effect of a kill just before the job is marked as collected."""
    vendor.faults["before download"].append(batch.kill_and_hang_up)
    batch.write(range(3))
    batch.run(*VIA, status=-9)
    uncollected = shutil.copytree(batch.state, batch.folder / "copy")
    batch.run(*VIA)
    uncollected.rename(batch.state)
    assert "with 3 of 3 answered" in batch.run(*VIA)
    batch.assert_answered_once(range(3))


def test_outages_at_every_step_are_outlasted(batch, vendor):
    for event in ("after upload", "before poll", "before download", "before delete"):
        vendor.faults[event].append(raising(Refusal(500, "Oops.")))
    vendor.faults["half of the results"].append(raising(HangUp()))
    batch.write(range(10))
    batch.run(*VIA)
    batch.assert_answered_once(range(10))


@pytest.mark.parametrize("event", ["after create", "after poll"])
def test_a_job_is_not_created_again_with_another_accounts_key(batch, vendor, serve_vendor, monkeypatch, event):
    vendor.faults[event].append(batch.kill_and_hang_up)
    batch.write(range(3))
    batch.run(*VIA, status=-9)
    other = serve_vendor(type(vendor))
    assert "cannot be collected" in batch.run(*VIA, status=1) and not other.jobs
    monkeypatch.setenv("OPENAI_BASE_URL", vendor.url + "/v1")
    batch.run(*VIA)
    batch.assert_answered_once(range(3))


def test_a_job_that_the_vendor_has_lost_is_sent_again_only_on_request(batch, vendor):
    vendor.faults["before poll"].append(vendor.jobs.clear)
    batch.write(range(3))
    name = batch.run(*VIA, status=1).split("--forget ")[1].split("`")[0]
    assert "no job called" in batch.run(*VIA, "--forget", "typo", status=1)
    assert "paid for again" in batch.run(*VIA, "--forget", name)
    assert len(batch.read(batch.output)) == 3 and batch.usage()["estimated_usd"] > 0 and not batch.state.exists()


def test_forget_leaves_a_job_that_can_be_collected(batch, vendor):
    batch.write(range(4))
    batch.stall()
    batch.kill()
    batch.start(*VIA, "--forget", vendor.own_jobs()[0].id)
    until(lambda: "--forget does not apply" in batch.log.read_text())
    vendor.stall_at = None
    batch.wait()
    batch.assert_answered_once(range(4))


def test_a_result_that_stays_missing_is_sent_again_alone(batch, vendor):
    download = vendor.download

    def lose_a_line(*arguments):
        reply = download(*arguments)
        reply.body = reply.body.partition(b"\n")[2] or reply.body
        return reply

    vendor.download = lose_a_line
    batch.write(range(5))
    batch.run(*VIA)
    assert [len(job.requests) for job in vendor.own_jobs()] == [5, 1] and len(batch.read(batch.output)) == 5
    assert batch.usage()["calls"] == 6 and not batch.state.exists()


@pytest.mark.parametrize(
    ("vendor", "error"),
    [(Anthropic, Refusal(429, "Rate limit reached for requests")), (OpenAI, Refusal(500, "Oops."))],
    indirect=["vendor"],
)
def test_an_error_that_says_nothing_about_size_does_not_shrink_the_job(batch, vendor, error):
    vendor.faults["before create"].append(raising(error))
    batch.write(range(8))
    batch.run(*VIA)
    assert [len(job.requests) for job in vendor.own_jobs()] == [8]
