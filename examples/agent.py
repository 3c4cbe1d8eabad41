"""A four-call agent: plan, use a tool, summarise, verify. It reads OPENAI_API_KEY and OPENAI_BASE_URL."""

import asyncio

import tidegate
from tidegate import End, Message, OpenAIBackend, Text, with_retry, with_timeout

llm = OpenAIBackend("gpt-5.4-mini")
almanac = tidegate.Service("almanac", rpm=60)

SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
TOOLS = [{"type": "function", "function": {"name": "tide_table", "description": "Tide times", "parameters": SCHEMA}}]


@almanac.tool(effect="none")
async def tide_table(query: str) -> str:
    return f"{query}: high water at 06:12 and 18:40"


# If its stream breaks, this node runs again as a whole.
@with_retry
@with_timeout(300)
async def summarise(messages: list[Message]) -> list[Message]:
    print("summary: ", end="")
    async for event in llm.chat(messages):
        match event:
            case Text(text):
                print(text, end="", flush=True)
            case End(reply=reply):
                messages = [*messages, reply.message]
    return messages


async def agent(question: str) -> None:
    messages: list[Message] = [{"role": "user", "content": f"Plan how to answer, in one line: {question}"}]
    plan = await llm.complete(messages)
    print("plan:", plan.text)

    messages += [plan.message, {"role": "user", "content": "Look it up."}]
    asked = await llm.complete(messages, tools=TOOLS, tool_choice="required")
    messages.append(asked.message)
    for call in asked.tool_calls:
        found = await tide_table(**call.arguments)
        print("tool:", found)
        messages.append(call.result(found))

    messages = await summarise(messages)

    messages.append({"role": "user", "content": "Does the summary agree with the tool's result?"})
    print("\nverdict:", (await llm.complete(messages)).text)


with tidegate.scope(agent="harbour"), tidegate.reserve(llm, calls=4, tokens=4000):
    asyncio.run(agent("When is high water?"))
