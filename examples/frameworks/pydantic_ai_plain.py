"""An agent in Pydantic AI that books a berth."""

import sys

from pydantic_ai import Agent

agent = Agent("openai:gpt-5.4-mini", instructions="You run a harbour office.")


@agent.tool_plain
def book_berth(port: str) -> str:
    """Books a berth."""
    print("booked:", port)
    return f"berth 4 in {port}"


prompt = sys.argv[1] if sys.argv[1:] else "Book a berth in Dover."
result = agent.run_sync(prompt)
print(result.output)
