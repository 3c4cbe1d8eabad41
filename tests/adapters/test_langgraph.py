import asyncio
import operator
import uuid
from typing import Annotated, TypedDict

import pytest
from conftest import run_command
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, before_model, wrap_model_call, wrap_tool_call
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import NodeTimeoutError
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, Send, interrupt
from tidegate import ConflictError, adapters
from tidegate.adapters.langgraph import durable

from . import shop
from .conftest import effects
from .provider import script
from .shop import MODEL, charge, note, ship

pytestmark = pytest.mark.anyio

CHARGE = ["charge", {"order": "1"}]


class Log(TypedDict):
    log: Annotated[list, operator.add]


def chain(*nodes, state=Log, **options):
    builder = StateGraph(state).add_sequence(nodes)
    return builder.add_edge(START, next(iter(builder.nodes))).compile(**options)


async def test_a_plain_node_that_is_cut_off_is_in_doubt(store):
    async def notify(state):
        return {"log": [await ship("1", pause=0.3)]}

    store.define(lambda ctx: durable(chain(notify)).ainvoke({"log": []}))
    await store.cut(effects)
    assert (await store.item())["value"] == {"node": "notify"}
    assert await store.result(("answer", {"log": ["sent"]})) == {"log": ["sent"]} and effects() == ["ship 1"]


@pytest.mark.parametrize("declared", [{}, {"act": "none"}])
async def test_a_node_that_runs_again_does_not_repeat_its_finished_calls(store, provider, declared):
    def act(state):
        first = ChatOpenAI(model=MODEL).invoke(script(answer="one")).text
        paid = tool(charge).invoke({"order": "1"})
        provider.latency = 0.3
        return {"log": [first, paid, *(it.text for it in ChatOpenAI(model=MODEL).stream(script(answer="two")))]}

    store.define(lambda ctx: durable(chain(act), effects=declared).ainvoke({"log": []}))
    await store.cut(lambda: len(provider.requests) == 2)
    if not declared:
        assert (await store.item())["reason"] == "in_doubt"
    assert await store.result("retry") == {"log": ["one", "charge 1", "two"]}
    assert effects() == ["charge 1"] and sum('"one"' in it["items"][0]["content"] for it in provider.requests) == 1


async def test_a_node_that_makes_other_calls_when_it_runs_again_is_stopped(store, provider):
    async def act(state):
        await tool(charge).ainvoke({"order": uuid.uuid4().hex})
        await ChatOpenAI(model=MODEL).ainvoke(script(answer="done"))

    provider.latency = 0.3
    store.define(lambda ctx: durable(chain(act), effects={"act": "none"}).ainvoke({"log": []}))
    await store.cut(lambda: provider.requests)
    assert "other calls than before" in (await store.item())["message"] and len(effects()) == 1


async def test_interrupts_are_questions_and_the_calls_before_them_are_not_repeated(store):
    def review(state):
        paid = tool(charge).invoke({"order": "1"})
        return {"log": [paid, interrupt("where?"), interrupt("sure?", response_schema=bool)]}

    store.define(lambda ctx: durable(chain(review)).ainvoke({"log": []}))
    assert (await store.item())["value"] == "where?"
    assert (await store.item(("answer", {"port": "Dover"})))["value"] == "sure?"
    assert await store.result("reject") == {"log": ["charge 1", {"port": "Dover"}, False]}
    assert effects() == ["charge 1"]


async def test_an_interrupt_that_cannot_reach_the_inbox_is_an_error(store):
    inner = chain(("ask", lambda state: {"log": [interrupt(note("ask"))]}))

    async def blocks(state):
        return inner.invoke(state)

    store.define(lambda ctx: durable(chain(blocks)).ainvoke({"log": []}))
    assert "add that graph as a node" in (await store.item())["message"] and effects() == ["ask"]


def tool_loop(tools, *, interrupt_before=None, checkpointer=None, **options):
    async def think(state):
        return {"messages": [await ChatOpenAI(model=MODEL).ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(think).add_node(ToolNode(tools, **options))
    builder.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return builder.compile(checkpointer, interrupt_before=interrupt_before)


async def answer_of(graph, prompt, **settings):
    state = await durable(graph, **settings).ainvoke({"messages": [prompt]}, {"configurable": {"thread_id": "1"}})
    return str(state["messages"][-1].text)


async def test_a_tool_that_interrupts_or_raises_does_not_make_its_neighbour_run_again(store):
    @tool
    def confirm() -> str:
        """Asks."""
        return interrupt("who?")

    @tool
    def broken() -> str:
        """Fails."""
        return note("broken").missing

    graph = tool_loop([charge, confirm, broken], handle_tool_errors=True)
    store.define(lambda ctx: answer_of(graph, script([CHARGE, ["confirm", {}], ["broken", {}]])))
    await store.item()
    assert (await store.result(("answer", "Ada"))).startswith("charge 1|Ada|Error: AttributeError(")
    assert effects() == ["broken", "charge 1"]


async def test_a_breakpoint_and_per_call_middleware_ask_with_the_tools_arguments(store):
    paused = tool_loop([charge], interrupt_before=["tools"], checkpointer=InMemorySaver())
    middleware = HumanInTheLoopMiddleware({"charge": True}, interrupt_mode="per_call")
    reviewed = create_agent(ChatOpenAI(model=MODEL), [charge], middleware=[middleware])

    @store.define
    async def _(ctx):
        return [await answer_of(graph, script([CHARGE])) for graph in (paused, reviewed)]

    call = {"tool": "charge", "arguments": {"order": "1"}}
    assert (await store.item())["value"] == {"next": ["tools"], "calls": [call]} and not effects()
    assert (await store.item("approve"))["value"] == call
    assert await store.result("approve") == ["charge 1"] * 2 and len(effects()) == 2


async def test_subgraphs_sends_commands_and_routing_replay_the_same(store):
    def work(name):
        return {"log": [note(f"work {name}")]}

    def fan_out(state):
        return [Send("work", f"{name} {uuid.uuid4()}") for name in "ab"]

    def hand_off(state):
        return Command(graph=Command.PARENT, goto="last", update={"log": [note("hand off")]})

    def last(state):
        return {"log": [note("last")]}

    builder = StateGraph(Log).add_node(work).add_node("inner", chain(hand_off)).add_node(last)
    graph = builder.add_conditional_edges(START, fan_out).add_edge("work", "inner").compile()
    store.define_replayed(lambda: durable(graph).ainvoke({"log": []}))
    await store.item()
    assert sorted((await store.result("approve"))["log"]) == effects() and len(effects()) == 4


async def test_a_nodes_retry_policy_still_applies(store):
    def flaky(state):
        if len(note("try") and effects()) < 2:
            raise ConnectionError("reset")
        return {"log": ["done"]}

    builder = StateGraph(Log).add_node(flaky, retry_policy=RetryPolicy(initial_interval=0.01, jitter=False))
    store.define_replayed(lambda: durable(builder.add_edge(START, "flaky").compile()).ainvoke({"log": []}))
    await store.item()
    assert await store.result("approve") == {"log": ["done"]} and len(effects()) == 2


async def test_a_checkpointers_thread_is_read_and_written_once(store):
    def reply(state):
        forget = [RemoveMessage(id=it.id) for it in state["messages"] if it.text == "forget"]
        return {"messages": [*forget, AIMessage(f"seen {len(state['messages'])}")]}

    graph, thread = chain(reply, state=MessagesState, checkpointer=InMemorySaver()), {"configurable": {"thread_id": 1}}
    await graph.ainvoke({"messages": ["before"]}, thread)

    @store.define
    async def _(ctx):
        await durable(graph).ainvoke({"messages": ["forget"]}, thread)
        await ctx.ask("replay")
        await durable(graph).ainvoke({"messages": ["after"]}, thread)
        return [it.content for it in (await durable(graph).aget_state(thread)).values["messages"]]

    await store.item()
    expected = ["before", "seen 1", "seen 3", "after", "seen 4"]
    assert await store.result("approve") == expected
    assert [it.content for it in graph.get_state(thread).values["messages"]] == expected


@pytest.mark.parametrize("style", ["copy", "mutate", "command"])
async def test_a_node_that_returns_the_whole_state_does_not_store_it_each_time(store, style):
    class State(TypedDict):
        lines: list

    def grow(state):
        if style == "mutate":
            state["lines"].append("x" * 1000)
            return state
        update = {"lines": [*state["lines"], "x" * 1000]}
        return Command(update=update) if style == "command" else update

    builder = StateGraph(State).add_node(grow).add_edge(START, "grow")
    graph = builder.add_conditional_edges("grow", lambda it: "grow" if len(it["lines"]) < 20 else END).compile()
    store.define_replayed(lambda: durable(graph).ainvoke({"lines": []}))
    await store.item()
    assert run_command("audit", "export", "--data-dir", store.folder).count("x" * 1000) == 20
    assert await store.result("approve") == {"lines": ["x" * 1000] * 20}


async def test_the_tasks_of_an_entrypoint_are_steps(store):
    @entrypoint()
    async def pay(orders):
        return [*await asyncio.gather(*map(task(charge), orders)), await task(ship)("3"), interrupt("done?")]

    store.define(lambda ctx: durable(pay).ainvoke(["1", "2"]))
    await store.item()
    assert await store.result(("answer", "yes")) == ["charge 1", "charge 2", "ship 3", "yes"] and len(effects()) == 3


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_node_can_call_a_task(store, is_async):
    async def pay(state):
        return {"log": [await task(ship)("1"), interrupt("done?")]}

    def pay_blocking(state):
        return {"log": [task(charge)("1").result(), interrupt("done?")]}

    store.define(lambda ctx: durable(chain(pay if is_async else pay_blocking)).ainvoke({"log": []}))
    await store.item()
    assert await store.result(("answer", "yes")) == {"log": [*effects(), "yes"]}


async def test_a_task_in_a_node_keeps_its_retry_policy_and_timeout(store):
    @task(retry_policy=RetryPolicy(initial_interval=0.01, jitter=False))
    async def connect():
        note("connect")
        if len(effects()) < 3:
            raise ConnectionError
        return "connected"

    @task(timeout=0.05)
    async def hang():
        await asyncio.sleep(5)

    async def work(state):
        connected = await connect()
        try:
            return {"log": [connected, await hang()]}
        except NodeTimeoutError:
            return {"log": [connected, "timed out"]}

    store.define(lambda ctx: durable(chain(work), effects={"hang": "none"}).ainvoke({"log": []}))
    assert await store.result() == {"log": ["connected", "timed out"]} and effects() == ["connect"] * 3


def test_a_blocking_script_can_invoke_and_stream_with_blocking_middleware(store, provider):
    @before_model
    def audit(state, runtime):
        note("audit")

    middleware = [
        audit,
        wrap_model_call(lambda it, call: call(it)),
        wrap_tool_call(lambda it, call: call(it), name="t"),
    ]
    plain = create_agent(ChatOpenAI(model=shop.MODEL), [charge], middleware=middleware)
    for _ in range(2):
        graph = durable(plain, id="order", data_dir=store.folder)
        assert graph.invoke({"messages": [script([CHARGE])]})["messages"][-1].text == "charge 1"
        *_, last = graph.stream({"messages": [script(answer="again")]})
        assert last["model"]["messages"][0].text == "again"
    assert effects() == ["audit"] * 3 + ["charge 1"] and len(provider.requests) == 3


THREAD = {"configurable": {"thread_id": 1}}


def flaky_graph(failures, is_nested=False):
    """`pay` has an effect. It runs beside `quote`, which fails as often as `failures` has items."""

    async def pay(state):
        return {"log": [note("pay")]}

    async def call_model():
        await asyncio.sleep(0.2)
        if failures:
            raise ConnectionError(failures.pop())

    async def quote(state):
        await adapters.model_step("model", call_model)
        return {"log": ["quote"]}

    builder = StateGraph(Log).add_node(pay).add_node(quote).add_edge(START, "pay").add_edge(START, "quote")
    if is_nested:
        builder = StateGraph(Log).add_node("inner", builder.compile()).add_edge(START, "inner")
    return builder.compile(InMemorySaver())


@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_failed_turn_is_in_the_thread_and_resumes_without_its_effects(store, is_nested):
    async def program(graph, runner):
        with pytest.raises(ConnectionError):
            await runner.ainvoke({"log": ["hello"]}, THREAD)
        state = graph.get_state(THREAD)
        return state.values, state.next, await runner.ainvoke(None, THREAD), graph.get_state(THREAD).values

    plain, graph, restarted = (flaky_graph(["down"], is_nested) for _ in range(3))
    expected = await program(plain, plain)
    assert await program(graph, durable(graph, id="r", data_dir=store.folder)) == expected
    assert effects() == ["pay", "pay"]
    history = list(graph.get_state_history(THREAD))
    for each in (graph, restarted):
        assert (await program(each, durable(each, id="r", data_dir=store.folder)))[2:] == expected[2:]
    assert effects() == ["pay", "pay"] and list(graph.get_state_history(THREAD)) == history


async def test_saving_a_failed_turn_leaves_the_run_able_to_retry(store):
    graph = flaky_graph(["down"])
    store.define(lambda ctx: durable(graph, effects={"quote": "none"}).ainvoke({"log": []}, THREAD))
    assert (await store.advance())["state"] == "failed" and graph.get_state(THREAD).next == ("quote",)
    run_command("tasks", "retry", "run", "--yes", "--data-dir", store.folder)
    assert await store.result() == graph.get_state(THREAD).values == {"log": ["pay", "quote"]}
    assert effects() == ["pay"]


async def test_a_turn_that_its_caller_cancels_is_in_the_thread(store):
    async def wait(state):
        await asyncio.sleep(30)

    graph = chain(("pay", lambda state: {"log": [note("pay")]}), wait, checkpointer=InMemorySaver())
    runner = durable(graph, id="r", data_dir=store.folder, effects={"wait": "none"})
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(runner.ainvoke({"log": []}, THREAD), 1.5)
    assert (graph.get_state(THREAD).values, graph.get_state(THREAD).next) == ({"log": ["pay"]}, ("wait",))


async def test_a_script_with_another_thread_conflicts(store):
    graph = chain(("pay", lambda state: {"log": [note("pay")]}), checkpointer=InMemorySaver())
    await durable(graph, id="r", data_dir=store.folder).ainvoke({"log": []}, THREAD)
    with pytest.raises(ConflictError, match="differs in `thread_id`"):
        await durable(graph, id="r", data_dir=store.folder).with_config(thread_id=2).ainvoke({"log": []})
