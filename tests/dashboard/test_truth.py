"""The Tasks and Inbox pages show the true state of real workers' runs, on every store."""

import json

import pytest
from helpers import until
from playwright.sync_api import expect
from tasks.conftest import op, open_store, postgres, temporal  # noqa: F401


@pytest.fixture(params=["sqlite", "postgres", "temporal"])
def site(request, tmp_path):
    yield from open_store(request, tmp_path, "python")


@pytest.fixture
def show(site, start, visit):
    gateway = start("serve", "--upstream", "http://127.0.0.1:9", *site.flags, env={"TMPDIR": str(site.folder / "here")})
    return lambda view: visit(gateway, view)


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def facts(page):
    return page.get_by_role("region", name="Run", exact=True)


def test_a_decision_and_a_cancel_show_after_the_worker_was_killed(site, show):
    worker = site.worker()
    worker.start(op("ask", "go", boolean=True), id="asks")
    effects = op("idempotent", "book", undo="idempotent"), op("at_most_once", "pay", undo="idempotent")
    worker.start(*effects, op("at_most_once", "mail"), op("ask", "go"), id="acts")
    until(lambda: len(site.cli("inbox")) == 2)
    worker.kill()
    page = show("run?id=asks")
    expect(page.get_by_role("link", name="Inbox 2")).to_be_visible()
    expect(button(page, "Retry run")).to_be_disabled()
    button(page, "Approve").click()
    expect(page.get_by_role("article")).to_contain_text("Approved, and waiting for a worker")
    page.reload()
    expect(facts(page)).to_contain_text("Waiting for a worker")
    expect(facts(page)).to_contain_text("Approved by dashboard")
    expect(page.get_by_role("article")).to_have_count(0)

    page = show("run?id=acts")
    button(page, "Cancel run").click()
    for told in ['Will be undone: "book"', 'if a person approves: "pay"', 'Will stay, with no undo: "mail"']:
        expect(page.get_by_role("dialog")).to_contain_text(told)
    page.get_by_role("dialog").get_by_label("Reason").press("Enter")
    expect(facts(page)).to_contain_text("Cancelled by dashboard")
    page.reload()
    expect(page.get_by_role("article")).to_contain_text('Run idempotent to undo "pay"')
    expect(button(page, "Cancel run")).to_be_disabled()
    button(page, "Approve").click()
    expect(page.get_by_role("article")).to_contain_text("Approved")
    worker = site.worker()
    assert worker.result("asks") == [True] and "cancelled" in worker.result("acts")["error"]
    assert site.steps("effect")[3:] == ["pay:undo", "book:undo"]


def test_rerunning_a_step_in_doubt_needs_confirmation(site, show):
    worker = site.worker()
    for id in ("happened", "did-not"):
        worker.start(op("at_most_once", "pay", plan=["fail", "ok"]), id=id)
    page = show("inbox")
    happened, did_not = (page.get_by_role("article", name=f"{id} pay") for id in ("happened", "did-not"))
    button(happened, "It happened…").click()
    happened.get_by_label("Its result").fill('{"a": 1\n "b": 2}')
    button(happened, "Send answer").click()
    expect(happened.get_by_role("alert")).to_contain_text("line 2")
    happened.get_by_label("Its result").fill("receipt 88")
    happened.get_by_role("link").click()
    page.go_back()
    expect(happened.get_by_label("Its result")).to_have_value("receipt 88")
    button(happened, "It did not happen").click()
    expect(happened.get_by_role("alert")).to_contain_text("You have typed an answer")
    button(happened, "Send answer").click()
    assert worker.result("happened") == ["receipt 88"]

    button(did_not, "It did not happen").click()
    expect(page.get_by_role("dialog")).to_contain_text("it happens twice")
    page.keyboard.press("Enter")
    expect(button(did_not, "It did not happen")).to_be_enabled()
    assert len(site.ledger("begin")) == 2
    button(did_not, "It did not happen").click()
    button(page, "Run it again").click()
    assert worker.result("did-not") == ["pay"]


def test_parked_runs_show_the_code_difference_and_can_be_cancelled_together(site, show):
    file, worker = site.folder / "code.json", site.worker()
    file.write_text(json.dumps({"ops": [op("at_most_once", "pay"), op("ask", "go")]}))
    for number in range(3):
        worker.start(file=file, id=f"run-{number}")
    until(lambda: len(site.cli("inbox")) == 3)
    worker.close()
    file.write_text(json.dumps({"ops": [op("at_most_once", "charge"), op("ask", "go")]}))
    worker = site.worker()
    site.cli("inbox", "approve", "--all")
    until(lambda: len(site.cli("inbox", "--reason", "parked")) == 3)
    page = show("inbox")
    expect(page.get_by_role("main")).to_contain_text("3 items")
    expect(page.get_by_role("article").first).to_contain_text('+ "charge"')
    for skip in (button(page, "Skip").first, button(page, "Skip all parked")):
        skip.click()
        expect(page.get_by_role("dialog")).to_contain_text('has already run as "pay"')
        button(page, "Go back").click()
    button(page, "Cancel all parked").click()
    button(page, "Cancel them").click()
    assert all("cancelled" in worker.result(f"run-{number}")["error"] for number in range(3))
    assert site.steps("begin") == ["pay"] * 3


def test_runs_can_be_found_by_id_task_and_parent(site, show):
    worker = site.worker()
    worker.start(op("child", "kid", op("ask", "go", question="tide " * 20_000)), id="order-17")
    worker.start(op("none", "a"), id="order-28", task="reserving")
    site.item("question")
    page = show("tasks?state=nonsense")
    runs = page.get_by_role("row").get_by_role("link")
    expect(runs).to_have_count(3)
    page.get_by_label("Task", exact=True).fill("reserving")
    page.keyboard.press("Enter")
    expect(runs).to_have_text(["order-28"])
    page.get_by_label("Task", exact=True).fill("")
    page.keyboard.press("Enter")
    expect(runs).to_have_count(3)
    page.get_by_label("Search by id").fill("-17")
    page.keyboard.press("Enter")
    expect(runs).to_have_text(["order-17/kid", "order-17"])
    runs.last.click()
    page.get_by_role("link", name="kid", exact=True).click()
    expect(page.get_by_role("article")).to_contain_text("tide tide")
    facts(page).get_by_role("link", name="order-17").click()
    facts(page).get_by_role("link", name="1 run").click()
    expect(runs).to_have_text(["order-17/kid"])
