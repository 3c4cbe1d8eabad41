"""An MCP server on standard input and output, with one tool that has an effect."""

import json
import os

from mcp.server.mcpserver import MCPServer

server = MCPServer("warehouse")


@server.tool(structured_output=False)
def reserve(item: str) -> str:
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(json.dumps({"effect": f"reserve {item}", "worker": os.getpid()}) + "\n")
    return f"reserve {item}"


server.run()
