"""The Tasks and Inbox pages, and which roles may make decisions."""

import re

from helpers import get
from playwright.sync_api import expect

HUGE = 2**64 + 1


def item(page, run):
    return page.get_by_role("article", name=f"{run} approve")


def events(gateway, run, kind):
    entries = [line["entry"] for line in get(gateway, f"/tidegate/v1/tasks/{run}/audit")["entries"]]
    return [entry for entry in entries if entry["event"]["type"] == kind]


def sign_in(page, key):
    page.get_by_label("Key").fill(key)
    page.keyboard.press("Enter")


def test_only_an_admin_can_decide_and_the_audit_trail_records_the_keys_name(serve, visit, orders, keys):
    agent, viewer, admin = keys.create("bot", "agent"), keys.create("vic", "viewer"), keys.create("ada", "admin")
    orders({"order-1": "rope"})
    page = visit(serve(*keys.flags), "inbox")
    sign_in(page, agent)
    expect(page.get_by_role("main").get_by_role("alert")).to_be_visible()

    sign_in(page, viewer)
    expect(item(page, "order-1")).to_contain_text("rope")
    expect(item(page, "order-1").get_by_role("button")).to_have_count(0)
    page.get_by_role("button", name="Sign out").click()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0

    sign_in(page, admin)
    page.get_by_label("Reason").fill("within budget")
    page.get_by_role("button", name="Approve").click()
    expect(item(page, "order-1")).to_contain_text("Approved")
    page.get_by_role("link", name="order-1").click()
    page.reload()
    answered = page.get_by_role("region", name="Audit trail").get_by_role("row", name="Answered")
    expect(answered).to_contain_text(re.compile("by ada.*why within budget"))


def test_an_item_can_be_answered_by_keyboard_and_large_integers_stay_exact(serve, visit, orders):
    orders({"order-1": {"account": HUGE}})
    gateway = serve()
    page = visit(gateway)

    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"Tab does not reach {target}")

    tab_to(page.get_by_role("link", name="1 inbox item"))
    page.keyboard.press("Enter")
    expect(item(page, "order-1")).to_contain_text(str(HUGE))
    tab_to(page.get_by_label("Your name"))
    page.keyboard.type("Grace")
    tab_to(page.get_by_role("button", name="Answer…"))
    page.keyboard.press("Enter")
    page.keyboard.type('{"receipt": ')
    tab_to(page.get_by_role("button", name="Send answer"))
    page.keyboard.press("Enter")
    expect(item(page, "order-1").get_by_role("alert")).to_contain_text("has to be JSON or plain text")

    page.keyboard.press("Shift+Tab")
    orders({"order-2": "tar"})
    expect(item(page, "order-2")).to_be_visible()
    page.keyboard.type(f"{HUGE + 2}}}")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(item(page, "order-1")).to_contain_text("Answered")
    assert [entry["event"]["by"] for entry in events(gateway, "order-1", "answered")] == ["Grace"]
    assert get(gateway, "/tidegate/v1/tasks/order-1")["steps"][1]["result"] == {"receipt": HUGE + 2}


def test_an_item_closed_elsewhere_does_not_shift_other_items_on_the_page(serve, visit, orders, context):
    orders({"first": "rope"})
    orders({"second": "tar"})
    gateway = serve()
    page = visit(gateway, "inbox", width=360)
    abort = item(page, "second").get_by_role("button", name="Abort")
    abort.hover()
    place = abort.bounding_box()
    assert place["height"] >= 44
    assert context.request.post(f"{gateway.url}/tidegate/v1/inbox", data={"run": "first", "choice": "reject"}).ok
    expect(item(page, "first")).to_contain_text("Closed elsewhere: rejected by admin API")
    expect(item(page, "first").get_by_role("button", name="Approve")).to_be_disabled()
    assert abort.bounding_box() == place

    [waiting] = get(gateway, "/tidegate/v1/inbox")["items"]
    abort.click()
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(abort).to_be_focused()
    assert not events(gateway, "second", "answered")
    abort.click()
    with page.expect_request(lambda request: request.method == "POST") as sent:
        page.get_by_role("button", name="Abort run").click()
    decision = {"run": "second", "step": "approve", "entry": waiting["entry"], "choice": "abort", "by": "dashboard"}
    assert sent.value.post_data_json == decision
    expect(item(page, "second")).to_contain_text("Aborted")


def test_runs_are_paged_filtered_cancelled_and_retried(serve, visit, orders):
    orders({f"order-{number}": number for number in range(52)})
    gateway = serve()
    page = visit(gateway, "tasks")
    runs = page.get_by_role("link", name="order-")
    expect(runs).to_have_count(50)
    page.get_by_role("button", name="Older").click()
    expect(runs).to_have_text(["order-1", "order-0"])
    runs.last.click()
    expect(page.get_by_role("region", name="Steps")).to_contain_text('{"quoted":0}')

    page.get_by_role("button", name="Cancel run").click()
    page.get_by_role("dialog").get_by_label("Reason").fill("ordered twice")
    page.keyboard.press("Enter")
    expect(page.get_by_role("region", name="Audit trail")).to_contain_text("ordered twice")
    expect(page.get_by_role("region", name="Run", exact=True)).to_contain_text("Cancelled")

    page.get_by_role("link", name="All runs").click()
    page.get_by_label("State").select_option("cancelled")
    expect(runs).to_have_text(["order-0"])
    runs.click()
    page.get_by_role("button", name="Retry run").click()
    page.get_by_role("dialog").get_by_role("button", name="Retry run").click()
    expect(page.get_by_role("region", name="Audit trail")).to_contain_text("Reopened")
