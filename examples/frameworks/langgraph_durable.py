"""An agent in LangGraph that books a berth."""

import sys

from langchain.agents import create_agent
from tidegate.adapters.langgraph import durable


def book_berth(port: str) -> str:
    """Books a berth."""
    print("booked:", port)
    return f"berth 4 in {port}"


graph = create_agent("openai:gpt-5.4-mini", [book_berth], system_prompt="You run a harbour office.")
prompt = sys.argv[1] if sys.argv[1:] else "Book a berth in Dover."
result = durable(graph, id="berth-17").invoke({"messages": [{"role": "user", "content": prompt}]})
print(result["messages"][-1].text)
