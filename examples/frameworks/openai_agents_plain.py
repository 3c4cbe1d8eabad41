"""An agent in the OpenAI Agents SDK that books a berth."""

import sys

from agents import Agent, Runner, function_tool


@function_tool
def book_berth(port: str) -> str:
    """Books a berth."""
    print("booked:", port)
    return f"berth 4 in {port}"


agent = Agent(name="harbour", model="gpt-5.4-mini", instructions="You run a harbour office.", tools=[book_berth])
prompt = sys.argv[1] if sys.argv[1:] else "Book a berth in Dover."
result = Runner.run_sync(agent, prompt)
print(result.final_output)
