"""The OpenAI Agents SDK through an in-process gateway, with a tool under a limit of its own."""

import tidegate
from agents import Agent, RunConfig, Runner, function_tool

almanac = tidegate.Service("almanac", rpm=60)


# By default the SDK would hand a tool's error to the model as if it were the result.
@function_tool(failure_error_function=None)
@almanac.tool(effect="none")
async def tide_table(query: str) -> str:
    """Looks up tide times."""
    print("tool:", query)
    return f"{query}: high water at 06:12 and 18:40"


agent = Agent(name="harbour", model="gpt-5.4-mini", instructions="Answer from the tide table.", tools=[tide_table])

with tidegate.gateway(), tidegate.scope(agent="harbour", task="high-water"):
    result = Runner.run_sync(agent, "When is high water?", run_config=RunConfig(tracing_disabled=True))
print("answer:", result.final_output)
