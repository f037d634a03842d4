"""An MCP server for the tests. As a program it serves on stdio."""

import os

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError


def build():
    server = MCPServer("tests", log_level="CRITICAL")

    @server.tool()
    def divide(a: int, b: int) -> int:
        """Divides whole numbers."""
        if not b:
            raise ToolError("b is 0")
        return a // b

    @server.tool()
    def letters(count: int) -> str:
        return "x" * count

    return server


if __name__ == "__main__":
    server = build()

    @server.tool()
    def whoami() -> str:
        return f"{os.getpid()} {os.environ['GREETING']} {os.environ.get('NOT_PASSED')}"

    @server.tool()
    def crash() -> str:
        os._exit(1)

    server.run()
