"""What every adapter does."""

import asyncio
import contextlib
import json
import threading
import time

import pydantic
import pytest
import tidegate
from conftest import run_command

from . import shop
from .conftest import effects
from .provider import script
from .shop import Basket

pytestmark = pytest.mark.anyio

CHARGE, SHIP, REFUND = (["charge", {"order": "1"}], ["ship", {"order": "1"}], ["refund", {"order": "1"}])


async def test_a_replay_after_an_approval_repeats_nothing_and_restores_everything(agent, store, provider):
    adds = [["add", {"item": item}] for item in "ab"]
    prompt = script([CHARGE, SHIP, *adds], [["broken", {}]], [REFUND])

    @store.define
    async def _(ctx):
        basket = Basket()
        return [*await agent(prompt, basket), sorted(basket.items)]

    item = await store.item()
    assert (item["reason"], item["value"]) == ("question", {"tool": "refund", "arguments": {"order": "1"}})
    assert "refund 1" not in effects()
    output, tokens, items = await store.result("approve")
    assert effects() == ["broken", "charge 1", "pack a", "pack b", "refund 1", "ship 1"]
    assert [request["turn"] for request in provider.requests] == [0, 1, 2, 3]
    assert (tokens, items) == (40, ["a", "b"])
    assert output.startswith("charge 1|ship 1|pack a|pack b|") and output.endswith("|refund 1")
    before, after = ([it for it in req["items"] if "out of stock" in str(it)] for req in provider.requests[2:])
    assert before == after != []
    async with store.open() as run:
        assert [event.value async for event in run.events()] == [output]
    assert b"sk-of-the-provider" not in store.bytes() and b"sk-in-the-basket" not in store.bytes()


async def test_a_rejected_call_does_not_run_and_the_model_is_told(agent, store):
    store.define(lambda ctx: agent(script([REFUND, SHIP])))
    await store.item()
    output, _ = await store.result("reject")
    assert effects() == ["ship 1"] and any(word in output for word in ("denied", "rejected", "not approved"))


@pytest.mark.parametrize(("decision", "times"), [(("answer", "ship 1"), 1), ("retry", 2)])
async def test_a_tool_that_is_cut_off_is_in_doubt(agent, store, decision, times):
    store.define(lambda ctx: agent(script([["ship", {"order": "1", "pause": 0.3}]])))
    await store.cut(effects)
    item = await store.item()
    assert (item["reason"], item["value"]["arguments"]["order"]) == ("in_doubt", "1")
    assert (await store.result(decision))[0] == "ship 1" and len(effects()) == times


async def test_a_tool_that_declares_no_effect_runs_again(agent, store):
    store.define(lambda ctx: agent(script([["ship", {"order": "1", "pause": 0.3}]]), effects={"ship": "none"}))
    await store.cut(effects)
    assert (await store.result())[0] == "ship 1" and len(effects()) == 2


async def test_a_key_of_effects_that_names_nothing_is_logged(agent, framework, store, caplog):
    declared = {"ship": "none", "charge": "idempotent", f"shipp_{framework}": "none"}
    store.define(lambda ctx: agent(script([SHIP]), effects=declared))
    await store.result()
    assert caplog.text.count("`effects` has") == 1 and f"`effects` has 'shipp_{framework}'" in caplog.text


async def test_tools_run_in_parallel_and_finish_when_the_worker_closes(agent, store, provider):
    store.define(lambda ctx: agent(script([[tool, {"order": "1", "pause": 0.3}] for tool in ("charge", "ship")])))
    async with store.open(grace=10):
        while len(effects()) < 2:
            await asyncio.sleep(0.01)
    assert len(provider.requests) == 1 and abs(shop.ledger()[0]["at"] - shop.ledger()[1]["at"]) < 0.5
    assert (await store.result())[0] == "charge 1|ship 1" and len(effects()) == 2


async def test_an_inner_agents_calls_are_steps(agent, store, provider):
    inner = script([CHARGE], [REFUND], run="inner")
    store.define(lambda ctx: agent(script([["delegate", {"input": inner}]]), effects={"delegate": "none"}))
    assert (await store.item())["value"]["tool"] == "refund"
    assert await store.result("approve") == ["charge 1|refund 1", 50]
    assert effects() == ["charge 1", "refund 1"] and len(provider.requests) == 5


async def test_streamed_text_reaches_the_code_and_the_runs_events(agent, store):
    @store.define
    async def _(ctx):
        parts = []
        output, tokens = await agent(script([SHIP]), on_text=parts.append)
        await ctx.ask("replay")
        return ["".join(parts), output, tokens]

    await store.item()
    assert await store.result("approve") == ["ship 1", "ship 1", 20]
    async with store.open() as run:
        assert [event.value async for event in run.events()] == ["sh", "ip 1"]


class Receipt(pydantic.BaseModel):
    total: int


async def test_structured_output_keeps_its_type_on_replay(framework, store):
    agent = shop.FRAMEWORKS[framework](output=Receipt)
    turns = [[["final_result", {"total": 3}]]] if framework == "pydantic_ai" else []

    @store.define
    async def _(ctx):
        receipt, _ = await agent(script(*turns, answer='{"total": 3}'))
        await ctx.ask("replay")
        return receipt == Receipt(total=3)

    await store.item()
    assert await store.result("approve") is True


@pytest.mark.filterwarnings("ignore:.*is in beta")
async def test_mcp_tools_are_steps(framework, store):
    async with contextlib.AsyncExitStack() as stack:
        tools = True
        if framework == "langgraph":
            from fastmcp import Client
            from fastmcp.client.transports import StdioTransport
            from langchain.mcp import as_langchain_tool

            transport = StdioTransport(shop.MCP_SERVER[0], shop.MCP_SERVER[1:], dict(shop.os.environ), keep_alive=False)
            client = await stack.enter_async_context(Client(transport))
            tools = [await as_langchain_tool(tool, client) for tool in await client.list_tools()]
        agent = shop.FRAMEWORKS[framework](mcp=tools)
        if framework == "openai_agents":
            await stack.enter_async_context(agent.server)
        store.define(lambda ctx: agent(script(*([["reserve", {"item": item}]] for item in "ab"), [REFUND])))
        await store.item()
        assert (await store.result("approve"))[0] == "reserve a|reserve b|refund 1"
    assert effects() == ["refund 1", "reserve a", "reserve b"]
    assert len({line["worker"] for line in shop.ledger()[:2]}) == 1


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_a_bare_call_says_what_to_write(agent, framework, store, provider, is_blocking):
    store.define(lambda ctx: agent.bare[is_blocking]())
    item = await store.item()
    assert item["reason"] == "parked" and f"from tidegate.adapters.{framework} import durable" in item["message"]
    assert not provider.requests


async def test_the_journal_grows_linearly(agent, store):
    async def journal_bytes(turns):
        store.folder = store.folder.with_name(f"state-{turns}")
        store.define(lambda ctx: agent(script(*[[["ship", {"order": "x" * 500}]]] * turns, answer="done")))
        await store.result()
        return len(run_command("audit", "export", "--data-dir", store.folder))

    assert await journal_bytes(16) < 4.2 * await journal_bytes(4)


async def test_a_script_gets_the_models_error_and_resumes_once_it_is_retried(agent, store, provider, caplog):
    prompt, settings = script([CHARGE]), {"id": "order-1", "data_dir": store.folder}
    provider.failures = 1
    with pytest.raises(Exception, match="not now") as raised:
        await agent(prompt, **settings)
    assert raised.value.status_code == 400 and b"sk-of-the-provider" not in store.bytes()
    with pytest.raises(raised.type, match="not now"):
        await agent(prompt, **settings)
    assert "`tidegate tasks retry order-1`" in caplog.text and not provider.requests
    run_command("tasks", "retry", "order-1", "--yes", "--data-dir", store.folder)
    assert await agent(prompt, **settings) == await agent(prompt, **settings) == ("charge 1", 20)
    assert effects() == ["charge 1"] and len(provider.requests) == 2
    with pytest.raises(tidegate.ConflictError):
        await agent(json.dumps({}), **settings)
    with pytest.raises(tidegate.InvalidInputError, match="id="):
        await agent(prompt)


async def test_a_script_with_other_deps_conflicts_but_secrets_times_and_clients_may_change(agent, store, provider):
    def run(user):
        basket = Basket(secret=f"private-{time.time()}")
        vars(basket).update(user=user, began=time.time(), client=threading.Event())
        return agent(script(answer="hello"), basket, id="r", data_dir=store.folder)

    assert await run("private-alice") == await run("private-alice") and len(provider.requests) == 1
    with pytest.raises(tidegate.ConflictError, match=r"differs in `(deps|context)\.user`;"):
        await run("bob")
    assert b"private-" not in store.bytes()


async def test_a_failed_model_call_can_go_to_the_inbox(agent, store, provider):
    provider.failures = 1
    store.define(lambda ctx: agent(script([SHIP]), on_failure="ask"))
    assert (await store.item())["reason"] == "failed"
    assert (await store.result("retry"))[0] == "ship 1"


async def test_scripts_that_are_unloaded_while_they_wait_see_each_change_and_event_once(store, provider):
    async def run(name):
        basket, parts = Basket(), []
        prompt = script([["add", {"item": name}]], [REFUND])
        output, tokens = await shop.FRAMEWORKS[name]()(prompt, basket, parts.append, id=name, data_dir=store.folder)
        return (basket.items, tokens) == ([name], 30) and "".join(parts) == output == f"pack {name}|refund 1"

    scripts = asyncio.gather(*map(run, shop.FRAMEWORKS))
    async with tidegate.Tasks(data_dir=store.folder) as tasks:
        while len(await tasks.inbox()) < 3 and not scripts.done():
            await asyncio.sleep(0.05)
        await asyncio.sleep(6.5)
        for item in await tasks.inbox():
            await tasks.decide(item, "approve")
    assert await asyncio.wait_for(scripts, 30) == [True] * 3
    assert len(provider.requests) == 9
