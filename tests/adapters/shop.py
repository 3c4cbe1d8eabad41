"""The same agent in each framework. Its tools write their effects to a ledger, outside the store."""

import asyncio
import json
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

MODEL = "gpt-5.4-mini"
MCP_SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


@dataclass
class Basket:
    """What the tools share."""

    secret: str = "sk-in-the-basket"
    items: list[str] = field(default_factory=list)


def note(effect):
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(json.dumps({"effect": effect, "at": time.time(), "worker": os.getpid()}) + "\n")
    return effect


def ledger():
    return [json.loads(line) for line in Path(os.environ["LEDGER"]).read_text().split("\n")[:-1]]


def charge(order: str, pause: float = 0) -> str:
    """Charges a card, blocking."""
    time.sleep(pause)
    note(f"charge {order}")
    time.sleep(pause)
    return f"charge {order}"


async def ship(order: str, pause: float = 0) -> str:
    """Ships an order."""
    await asyncio.sleep(pause)
    note(f"ship {order}")
    await asyncio.sleep(pause)
    return f"ship {order}"


def refund(order: str) -> str:
    """Refunds an order, with approval."""
    return note(f"refund {order}")


def pack(basket, item):
    basket.items.append(item)
    return note(f"pack {item}")


def pydantic_ai(mcp=False, output=str):
    from pydantic_ai import Agent, ModelRetry, RunContext, RunUsage, Tool
    from tidegate.adapters.pydantic_ai import durable

    toolsets = []
    if mcp:
        from fastmcp.client.transports import StdioTransport
        from pydantic_ai.mcp import MCPToolset

        toolsets = [MCPToolset(StdioTransport(MCP_SERVER[0], MCP_SERVER[1:], dict(os.environ), keep_alive=False))]
    tools = [charge, ship, Tool(refund, requires_approval=True)]
    agent = Agent(f"openai-chat:{MODEL}", deps_type=Basket, tools=tools, toolsets=toolsets, output_type=output)
    helper = Agent(f"openai-chat:{MODEL}", tools=tools)

    @agent.instructions
    def clock() -> str:
        return f"It is {time.time()}."

    @agent.tool
    def add(ctx: RunContext[Basket], item: str) -> str:
        return pack(ctx.deps, item)

    @agent.tool_plain
    def broken() -> str:
        raise ModelRetry(f"out of stock at {note('broken')} {time.time()}")

    @agent.tool
    async def delegate(ctx: RunContext[Basket], input: str) -> str:
        return (await helper.run(input, usage=ctx.usage)).output

    async def run(prompt, basket=None, on_text=None, **settings):
        if on_text:
            async with durable(agent, **settings).run_stream_events(prompt, deps=basket, usage=RunUsage()) as events:
                async for event in events:
                    if event.event_kind == "part_start":
                        on_text(getattr(event.part, "content", ""))
                    elif event.event_kind == "part_delta":
                        on_text(getattr(event.delta, "content_delta", ""))
            result = events.result
        else:
            result = await durable(agent, **settings).run(prompt, deps=basket)
        return result.output, result.usage.input_tokens

    run.bare = [lambda: agent.run("{}"), lambda: agent.run_sync("{}")]
    return run


def openai_agents(mcp=False, output=str):
    from agents import Agent, RunContextWrapper, Runner, function_tool, set_tracing_disabled
    from agents.mcp import MCPServerStdio
    from agents.models import openai_provider
    from tidegate.adapters.openai_agents import durable

    set_tracing_disabled(True)
    openai_provider._http_client = None  # Its connections belong to an earlier test's event loop.

    @function_tool
    def add(ctx: RunContextWrapper[Basket], item: str) -> str:
        return pack(ctx.context, item)

    @function_tool(failure_error_function=lambda _, error: str(error))
    def broken() -> str:
        raise KeyError(f"out of stock at {note('broken')} {time.time()}")

    tools = [function_tool(charge), function_tool(ship), function_tool(refund, needs_approval=True)]
    helper = Agent(name="helper", model=MODEL, tools=tools)
    command = {"command": MCP_SERVER[0], "args": MCP_SERVER[1:], "env": dict(os.environ)}
    server = MCPServerStdio(command, client_session_timeout_seconds=60)
    agent = Agent(
        name="shop",
        model=MODEL,
        instructions=lambda context, agent: f"It is {time.time()}.",
        tools=[*tools, add, broken, helper.as_tool("delegate", "Delegates.")],
        mcp_servers=[server] if mcp else [],
        output_type=output,
    )

    async def run(prompt, basket=None, on_text=None, **settings):
        if on_text:
            result = durable(Runner, **settings).run_streamed(agent, prompt, context=basket)
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    on_text(event.data.delta)
        else:
            result = await durable(Runner, **settings).run(agent, prompt, context=basket, max_turns=100)
        return result.final_output, result.context_wrapper.usage.input_tokens

    run.bare, run.server = [lambda: Runner.run(agent, "{}"), lambda: Runner.run_sync(agent, "{}")], server
    return run


def langgraph(mcp=(), output=str):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain.agents.structured_output import ProviderStrategy
    from langchain.tools import ToolRuntime
    from langchain_core.callbacks import UsageMetadataCallbackHandler
    from langchain_core.tools import ToolException, tool
    from langchain_openai import ChatOpenAI
    from tidegate.adapters.langgraph import durable

    model = ChatOpenAI(model=MODEL, stream_usage=True)
    approvals = [HumanInTheLoopMiddleware({"refund": True})]
    helper = create_agent(model, [charge, ship, refund], middleware=approvals)

    @tool
    def add(item: str, runtime: ToolRuntime[Basket]) -> str:
        """Adds an item."""
        return pack(runtime.context, item)

    @tool
    def broken() -> str:
        """Fails."""
        raise ToolException(f"out of stock at {note('broken')} {time.time()}")

    @tool
    def delegate(input: str) -> str:
        """Delegates."""
        return helper.invoke({"messages": [("user", input)]})["messages"][-1].text

    broken.handle_tool_error = True
    graph = create_agent(
        model,
        [charge, ship, refund, add, broken, delegate, *mcp],
        middleware=approvals,
        context_schema=Basket,
        response_format=None if output is str else ProviderStrategy(output),
    )

    async def run(prompt, basket=None, on_text=None, **settings):
        usage = UsageMetadataCallbackHandler()
        arguments = {"messages": [("user", prompt)]}, {"callbacks": [usage]}
        if on_text:
            modes = ["messages", "values"]
            async for mode, event in durable(graph, **settings).astream(*arguments, context=basket, stream_mode=modes):
                if mode == "values":
                    state = event
                elif event[0].type != "tool":
                    on_text(event[0].text)
        else:
            state = await durable(graph, **settings).ainvoke(*arguments, context=basket)
        tokens = sum(counts["input_tokens"] for counts in usage.usage_metadata.values())
        return state.get("structured_response") or str(state["messages"][-1].text), tokens

    run.bare = [lambda: graph.ainvoke({"messages": []}), lambda: graph.invoke({"messages": []})]
    return run


def plain_nodes():
    """A graph whose nodes call the model and the tools themselves, and declare nothing."""
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI
    from langgraph.graph import END, START, MessagesState, StateGraph
    from tidegate.adapters.langgraph import durable

    tools = {function.__name__: tool(function) for function in (charge, ship, refund)}
    model = ChatOpenAI(model=MODEL).bind_tools(list(tools.values()))

    def think(state):
        return {"messages": [model.invoke(state["messages"])]}

    async def act(state):
        calls = state["messages"][-1].tool_calls
        return {"messages": await asyncio.gather(*(tools[call["name"]].ainvoke(call) for call in calls))}

    builder = StateGraph(MessagesState).add_node(think).add_node(act).add_edge(START, "think").add_edge("act", "think")
    graph = builder.add_conditional_edges("think", lambda it: "act" if it["messages"][-1].tool_calls else END).compile()

    async def run(prompt, basket=None, **settings):
        messages = (await durable(graph, **settings).ainvoke({"messages": [("user", prompt)]}))["messages"]
        return str(messages[-1].text), sum(it.usage_metadata["input_tokens"] for it in messages if it.type == "ai")

    return run


FRAMEWORKS = {build.__name__: build for build in (pydantic_ai, openai_agents, langgraph)}
