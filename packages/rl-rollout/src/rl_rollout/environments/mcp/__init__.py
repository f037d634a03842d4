"""MCP servers as tools. It needs the extra `mcp`."""
