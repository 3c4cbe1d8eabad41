"""The CPU for one run of an agent in each framework, with its adapter and without.

Run alone, it is that agent: `adapters.py FRAMEWORK durable|plain TOOL_CALLS`. A framework is imported only when it is
used, so that the others do not count in the peak memory.
"""

from __future__ import annotations

import asyncio
import functools
import json
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias

from bench.common.upstream import MODEL, TEXT, USAGE, completion
from bench.wide.process import cost_of, measured, python
from bench.wide.servers import Cost, Options, Row, answering

TOOL_CALLS = 5
LIMIT = 1000  # in place of the frameworks' limits on turns, which the longer run would reach
Agent: TypeAlias = Callable[[str], Awaitable[object]]
ports_asked: list[int] = []


async def tide_table(port: int) -> str:
    """Gives the time of high water at a port."""
    ports_asked.append(port)
    return f"High water at port {port} is at noon."


def model(request: bytes) -> bytes:
    """Calls the tool as often as the prompt says, and then answers."""
    turns = json.loads(request)["messages"]
    done = sum(turn["role"] == "tool" for turn in turns)
    message: dict[str, object] = {"role": "assistant", "content": TEXT}
    if more := done < int(turns[0]["content"]):
        function = {"name": "tide_table", "arguments": json.dumps({"port": done})}
        message |= {"content": None, "tool_calls": [{"id": f"call_{done}", "type": "function", "function": function}]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if more else "stop"}
    return completion([choice], usage=USAGE).encode()


def pydantic_ai(is_durable: bool) -> Agent:
    from pydantic_ai import Agent, UsageLimits

    agent: Any = Agent(f"openai-chat:{MODEL}", tools=[tide_table])
    if is_durable:
        from tidegate.adapters.pydantic_ai import durable

        agent = durable(agent, id="bench")

    async def run(prompt: str) -> object:
        return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=LIMIT))).output

    return run


def openai_agents(is_durable: bool) -> Agent:
    from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled

    set_tracing_disabled(True)
    set_default_openai_api("chat_completions")
    agent = Agent(name="pilot", model=MODEL, tools=[function_tool(tide_table)])
    runner: Any = Runner
    if is_durable:
        from tidegate.adapters.openai_agents import durable

        runner = durable(Runner, id="bench")

    async def run(prompt: str) -> object:
        return (await runner.run(agent, prompt, max_turns=LIMIT)).final_output

    return run


def langgraph(is_durable: bool) -> Agent:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    graph: Any = create_agent(ChatOpenAI(model=MODEL, use_responses_api=False), [tide_table])
    if is_durable:
        from tidegate.adapters.langgraph import durable

        graph = durable(graph, id="bench")

    async def run(prompt: str) -> object:
        return (await graph.ainvoke({"messages": [("user", prompt)]}, {"recursion_limit": LIMIT}))["messages"][-1].text

    return run


FRAMEWORKS = {"Pydantic AI": pydantic_ai, "The Agents SDK": openai_agents, "LangGraph": langgraph}


async def work(agent: Agent, tool_calls: int) -> None:
    await agent("1")  # frameworks import and set up much on their first run
    ports_asked.clear()
    with measured():
        answer = await agent(str(tool_calls))
    if answer != TEXT or ports_asked != list(range(tool_calls)):
        raise SystemExit(f"a wrong answer, after {len(ports_asked)} tool calls: {answer!r}")


def measure(framework: str, mode: str, tool_calls: int) -> Cost:
    with answering("application/json", model) as url:
        return cost_of(python(__name__, framework, mode, tool_calls), url)


def rows(options: Options) -> Iterator[Row]:
    for framework in FRAMEWORKS:
        for mode, how in (("plain", "without"), ("durable", "with")):
            if options.wants(label := f"{framework}, {how} its adapter"):
                yield Row.of(label, TOOL_CALLS, "tool calls", functools.partial(measure, framework, mode))


if __name__ == "__main__":
    asyncio.run(work(FRAMEWORKS[sys.argv[1]](sys.argv[2] == "durable"), int(sys.argv[3])))
