"""LangGraph through an in-process gateway: runs share one client, and each pauses for a person's approval."""

import asyncio
from typing import TypedDict

import tidegate
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt


class Notice(TypedDict, total=False):
    port: str
    draft: str
    approved: bool


async def main() -> None:
    model = ChatOpenAI(model="gpt-5.4-mini")

    @tidegate.with_retry
    @tidegate.with_timeout(300)
    async def write(state: Notice) -> Notice:
        return {"draft": (await model.ainvoke(f"Write a one-line tide notice for {state['port']}.")).text}

    @tidegate.with_retry
    async def review(state: Notice) -> Notice:
        return {"approved": interrupt(state["draft"])}

    steps = StateGraph(Notice).add_sequence([write, review]).add_edge(START, "write")
    graph = steps.compile(checkpointer=InMemorySaver())

    async def run(port: str) -> None:
        thread: RunnableConfig = {"configurable": {"thread_id": port}}
        with tidegate.scope(agent=port, task=f"notice-{port}"):
            await graph.ainvoke({"port": port}, thread)
            notice = await graph.ainvoke(Command(resume=True), thread)
        print(f"{port}: approved={notice['approved']}: {notice['draft']}")

    await asyncio.gather(run("Dover"), run("Calais"))


with tidegate.gateway():
    asyncio.run(main())
