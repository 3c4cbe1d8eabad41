"""The Spend page, and what a viewer sees who is confined to one team."""

import csv
import re

import pytest
from playwright.sync_api import expect

from .conftest import both_devices
from .workload import call

BUDGETS = "[[budgets]]\nscope = 'team'\nperiod = 'month'\nusd = 5\n[prices.'*']\ninput = 300\noutput = 900\n"


@pytest.fixture
def teams(serve, keys):
    """A gateway that two teams have used, and the keys of a viewer and of one confined to `search`."""
    agent_keys = {team: keys.create(f"{team}-key", "agent", "--team", team, "--shared") for team in ("search", "ads")}
    viewers = [keys.create("boss", "viewer"), keys.create("lead", "viewer", "--team", "search")]
    gateway = serve(*keys.flags, config=BUDGETS)
    for number, (team, agent) in enumerate([("search", "=crawler"), ("search", "indexer"), ("ads", "bidder")]):
        headers = {"authorization": f"Bearer {agent_keys[team]}"}
        assert call(gateway, agent, f"Tide table {number}. " * 5, headers) == 200
    return gateway, *viewers


def sign_in(page, press, key):
    page.get_by_label("Key").fill(key)
    press(page.get_by_role("button", name="Sign in"))


def dollars(cells):
    return [float(text.removeprefix("$")) for text in cells.all_inner_texts()]


@both_devices
def test_spending_is_charted_broken_down_and_downloaded(teams, visit, press):
    gateway, viewer, _ = teams
    page = visit(gateway, "spend")
    sign_in(page, press, viewer)
    breakdown = page.get_by_role("region", name="Breakdown")
    expect(breakdown.locator("td.lead")).to_have_text(["search", "ads"])
    [total] = dollars(page.get_by_role("region", name="Totals").get_by_role("definition").first)
    assert sum(dollars(breakdown.locator("td[data-title=Spend]"))) == pytest.approx(total, abs=1e-4)
    expect(page.get_by_role("region", name="Totals")).to_contain_text("Cache saved")
    expect(page.get_by_role("region", name="Budgets")).to_contain_text(re.compile(r"Team search.*of \$5\.00"))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    press(breakdown.get_by_role("link", name="search"))
    expect(breakdown).to_contain_text("By agent")
    expect(breakdown.locator("td.lead")).to_have_count(2)
    with page.expect_download() as download:
        press(page.get_by_role("button", name="Download CSV"))
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert {(row["team"], row["agent"]) for row in rows} == {("search", "'=crawler"), ("search", "indexer")}

    press(page.get_by_role("link", name="All months"))
    bars = page.get_by_role("img", name="Spending by month").locator("g")
    expect(bars).to_have_count(14)
    expect(bars.last).to_contain_text("2 calls")
    press(bars.nth(3))
    expect(page.get_by_role("img", name="Spending by day")).to_be_visible()
    expect(breakdown).to_contain_text("Nothing was spent")
    press(page.get_by_role("link", name="Today"))
    press(page.get_by_role("link", name="Team: search"))
    page.get_by_label("Break down by").select_option("model")
    expect(breakdown.locator("td[data-title=Calls]")).to_have_text(["3"])


@both_devices
def test_a_confined_viewer_sees_one_team_on_every_page(teams, visit, press):
    gateway, _, confined = teams
    page = visit(gateway, "inbox")
    sign_in(page, press, confined)
    tabs = page.get_by_role("navigation", name="Views").get_by_role("link")
    expect(tabs).to_have_text(["Overview", "Spend", "Agents", "Calls"])
    for tab in reversed(tabs.all()):
        press(tab)
        expect(page.get_by_role("heading", level=1)).to_have_text(tab.inner_text())
        expect(page.get_by_role("main")).to_contain_text("team search")
        expect(page.get_by_text("Loading…")).to_have_count(0)
        assert not re.search(r"\bads\b|bidder", page.get_by_role("main").inner_text())
    page.goto(f"{gateway.url}/#/spend?team=ads")
    expect(page.get_by_role("alert")).to_contain_text("confined to the team")
    expect(tabs).to_have_count(4)


def test_signing_in_shows_progress_and_drops_the_last_error(teams, visit, press):
    gateway, viewer, _ = teams
    page = visit(gateway)
    sign_in(page, press, "tg-wrong")
    expect(page.get_by_role("main")).to_contain_text(re.compile("needs one of its own keys|not known here"))
    held = []
    page.route("**/status?*", lambda route: held.append(route))
    sign_in(page, press, viewer)
    expect(page.get_by_role("button", name="Signing in…")).to_be_visible()
    expect(page.get_by_role("main").get_by_role("alert")).to_have_count(0)
    page.unroute_all()
    expect(page.get_by_role("region", name="Needs a person")).to_be_visible()
