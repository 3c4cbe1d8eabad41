"""Behaviour that every dashboard view shares."""

from urllib.parse import quote

import pytest
from helpers import get
from playwright.sync_api import expect

from .workload import call, trip_guard

MARKUP = "<img src=x onerror=alert(1)><b>" + "W" * 90


def test_caller_supplied_text_is_escaped_and_fits_a_narrow_screen(serve, visit, orders):
    gateway = serve("--record-prompts", config="[[budgets]]\nscope = 'agent'\nperiod = 'day'\ntokens = 900_000\n")
    trip_guard(gateway, MARKUP)
    assert call(gateway, "other", MARKUP, model=MARKUP) == 200
    orders({MARKUP: {MARKUP: MARKUP}})
    page = visit(gateway, width=360)
    views = {name.lower(): name for name in ("Overview", "Spend", "Agents", "Calls", "Tasks", "Inbox")}
    for view, title in (views | {f"run?id={quote(MARKUP)}": MARKUP}).items():
        page.goto(f"{gateway.url}/#/{view}")
        expect(page.get_by_role("heading", level=1)).to_have_text(title)
        expect(page.get_by_text("Loading…")).to_have_count(0)
        expect(page.get_by_role("main")).to_contain_text(MARKUP)
        for summary in page.locator("summary").all()[:2]:
            summary.click()
        if view == "calls":
            expect(page.locator("pre").first).to_contain_text(MARKUP)
        assert page.locator("main img, main b").count() == 0, view
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, view


def test_the_page_reports_an_unreachable_gateway_and_recovers(serve, visit, orders, context):
    orders({"order-1": "rope"})
    page = visit(serve(), "inbox")
    page.get_by_label("Reason").fill("half a thou")
    context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("The gateway is unreachable")
    context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_empty()
    expect(page.get_by_label("Reason")).to_have_value("half a thou")
    expect(page.get_by_label("Reason")).to_be_focused()


def test_the_page_polls_only_for_its_view_and_not_while_hidden(serve, visit):
    page = visit(serve(), "calls")
    expect(page.get_by_text("No calls yet")).to_be_visible()
    # A headless page is never hidden, so this fakes it.
    hide = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(hide, True)
    asked = []
    page.on("request", lambda request: asked.append(request.url.rsplit("/", 1)[1]))
    page.wait_for_timeout(1300)
    # A poll in flight may finish, but no new one starts.
    assert not any(path.startswith("status") for path in asked)
    with page.expect_response("**/calls?*"):
        page.evaluate(hide, False)
    assert set(asked) == {"status?limit=1&history=false", "calls?limit=100"}


@pytest.fixture
def neighbour(serve_http, context):
    """A page from another origin: a different port on this machine."""

    def blank(request):
        request.send_response(200)
        request.send_header("content-type", "text/html")
        request.end_headers()
        request.wfile.write(b"<p>Another origin</p>")

    page = context.new_page()
    page.goto(f"http://127.0.0.1:{serve_http(blank)}/")
    return page


def test_another_origin_cannot_act_or_frame_the_page(serve, orders, neighbour):
    gateway = serve()
    trip_guard(gateway, "looper")
    orders({"order-1": "rope"})
    attempt = "([url, options]) => fetch(url, options).then(reply => reply.type, () => 'blocked')"
    api = f"{gateway.url}/tidegate/v1"
    assert neighbour.evaluate(attempt, [f"{api}/guards/looper", {"method": "DELETE"}]) == "blocked"
    # This request needs no CORS preflight, so it reaches the gateway.
    approval = {"method": "POST", "mode": "no-cors", "body": '{"run": "order-1", "choice": "approve"}'}
    neighbour.evaluate(attempt, [f"{api}/inbox", approval])
    assert get(gateway, "/tidegate/v1/guards")["count"] == len(get(gateway, "/tidegate/v1/inbox")["items"]) == 1

    neighbour.set_content(f'<iframe src="{gateway.url}/"></iframe>')
    [frame] = neighbour.main_frame.child_frames
    assert frame.locator("#app").count() == 0
