"""The dashboard's views of pools, agents and calls."""

import re
from concurrent.futures import ThreadPoolExecutor

from helpers import get
from playwright.sync_api import expect

from .workload import call, trip_guard


def test_empty_views_say_what_to_do(serve, visit):
    gateway = serve()
    page = visit(gateway)
    expect(page.get_by_role("main")).to_contain_text(f"OPENAI_BASE_URL={gateway.url}/v1")
    advice = {"Agents": "x-tidegate-agent", "Calls": "Send one", "Tasks": "tidegate batch", "Inbox": "ctx.ask"}
    for tab, text in advice.items():
        page.get_by_role("link", name=tab, exact=True).click()
        expect(page.get_by_role("main")).to_contain_text(text)


def test_the_overview_names_the_limit_that_is_delaying_calls(start, visit):
    sim = start("sim", "--latency", "0.02", "--rpm", "500", "--tpm", "6000")
    gateway = start("serve", "--upstream", sim.url)
    page = visit(gateway)
    verdict = page.get_by_role("region", name="What binds")
    assert call(gateway, "light") == 200
    expect(verdict).to_contain_text("No rate limit is holding calls back")

    # The first call uses most of the minute's tokens, so the second waits for half a minute.
    report = "tide " * 3600
    assert call(gateway, "heavy", report, max_tokens=10) == 200
    with ThreadPoolExecutor(1) as caller:
        try:
            caller.submit(call, gateway, "heavy", report, max_tokens=10)
            expect(verdict).to_contain_text("Tokens per minute is holding calls back")
            expect(verdict).to_contain_text("Requests per minute is at")
            expect(verdict).to_contain_text("Heaviest user: heavy")
            binding = page.get_by_role("listitem").filter(has_text="Binding")
            expect(binding).to_contain_text("of 6,000 · from the provider's headers")
            expect(page.get_by_role("img", name="Tokens per minute at")).to_be_visible()
        finally:
            gateway.kill()


def test_a_timeline_shows_a_fallback_and_stays_open_when_new_calls_arrive(start, sim, visit):
    broke = start("sim", "--fault-rate", "1", "--faults", "no-credit")
    urls = {"main": broke.url, "spare": sim.url}
    config = "".join(f"[providers.{name}]\nkind = 'openai'\nbase_url = '{url}'\n" for name, url in urls.items())
    config += "[routes.smart]\ntargets = ['main/big', 'spare/small']\n"
    gateway = start("serve", "--record-prompts", config=config)
    assert call(gateway, "calm", model="spare/small") == call(gateway, "moved", "Is it ebbing?", model="smart") == 200

    page = visit(gateway, "calls")
    rows = page.get_by_role("group")
    expect(rows).to_have_count(2)
    page.get_by_label("Only troubled").check()
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("fell back")
    rows.get_by_text("moved").click()
    timeline = page.get_by_role("list", name="Timeline")
    expect(timeline).to_contain_text(re.compile("Failed main/big.*Sent spare/small"))
    expect(rows).to_contain_text("Is it ebbing?")

    timeline.select_text()
    page.get_by_label("Agent").evaluate("box => box.value = 'half typed'")
    selected = page.evaluate("String(getSelection())")
    assert call(gateway, "later", model="smart") == 200
    expect(page.get_by_text("Paused while you read")).to_be_visible()
    assert page.evaluate("String(getSelection())") == selected != ""
    expect(page.get_by_label("Agent")).to_have_value("half typed")
    page.get_by_role("button", name="Show newer").click()
    expect(rows).to_have_count(2)
    expect(timeline).to_be_visible()

    page.get_by_label("Agent").fill("later")
    page.keyboard.press("Enter")
    expect(rows).to_have_text([re.compile("later")])


def test_a_tripped_guard_can_be_reset_from_the_dashboard(serve, visit):
    gateway = serve(config="[[budgets]]\nscope = 'fleet'\nperiod = 'month'\ntokens = 2_000_000\n")
    trip_guard(gateway, "team/looper #1")
    page = visit(gateway)
    page.get_by_role("link", name="1 tripped guard").click()
    expect(page.get_by_role("region", name="Budgets")).to_contain_text("of 2M tokens")
    page.get_by_role("button", name="Reset team/looper #1").click()
    expect(page.get_by_role("status")).to_contain_text("can go on")
    assert get(gateway, "/tidegate/v1/guards")["stopped"] == []
    assert call(gateway, "team/looper #1") == 200


def test_the_demo_shows_a_binding_limit_an_inbox_item_and_a_tripped_guard(start, visit):
    page = visit(start("demo", "--dashboard"))
    expect(page.get_by_role("region", name="What binds")).to_contain_text("Tokens per minute is holding calls back")
    expect(page.get_by_role("region", name="Needs a person")).to_contain_text(re.compile("tripped guard.*inbox item"))
