"""The tools of MCP servers."""

import atexit
import json
from contextlib import suppress
from typing import Any

from rl_config import ConfigError
from rl_config.support.redaction import without_keys
from rl_rollout.environments.mcp.connection import Connection
from rl_rollout.environments.mcp.servers import StdioServer, read_servers
from rl_rollout.environments.schemas import WrittenSchema
from rl_rollout.environments.tools import Scene, Tool
from rl_rollout.hosts.calls import shared_loop
from rl_rollout.hosts.failure import Failure, Outage

_CLOSE_SECONDS = 3.0


def mcp_tools(entry: str, what: str, first_contact_seconds: float, limit_seconds: float) -> list[Tool]:
    """Connects to the servers that `entry` names. `limit_seconds` is the time limit of a call."""
    tools = []
    for server in read_servers(entry, what):
        connection = Connection(server)
        atexit.register(_close, connection)
        # A program that ends at its start won't do better the next time.
        retry_seconds = 0 if isinstance(server, StdioServer) else first_contact_seconds
        try:
            listed = shared_loop().submit(connection.request(_list_tools, retry_seconds, limit_seconds)).result()
        except (Outage, Failure) as error:
            raise ConfigError(f"{what}: {error}") from None
        if not listed:
            raise ConfigError(f"{what}: the MCP server {server.name} has no tools.")
        tools += [_tool(connection, tool, limit_seconds) for tool in listed]
    return tools


async def _list_tools(client: Any) -> list[Any]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _tool(connection: Connection, tool: Any, limit_seconds: float) -> Tool:
    # An outage must be found before the call's time is up, which would count against the model.
    seconds = limit_seconds / 2

    async def call(arguments: dict[str, Any], _: Scene) -> Any:
        request = connection.request(lambda client: client.call_tool(tool.name, arguments), seconds, seconds)
        return await shared_loop().run(request)

    function = {"name": tool.name, "description": tool.description or tool.name, "parameters": tool.input_schema}
    return Tool(WrittenSchema({"type": "function", "function": function}), call, _read)


def _read(result: Any, _: Scene) -> str:
    parts = []
    for block in result.content:
        if block.type == "resource_link":
            parts.append(str(block.uri))
        elif (text := getattr(getattr(block, "resource", block), "text", None)) is not None:
            parts.append(text)
        else:
            raise Failure(f"Content of the type {block.type} is not supported.")
    if not parts and result.structured_content is not None:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    # Only this process knows the keys of the servers' file.
    text = without_keys("\n".join(parts))
    if result.is_error:
        raise Failure(text)
    return text


def _close(connection: Connection) -> None:
    with suppress(TimeoutError):
        shared_loop().submit(connection.close()).result(_CLOSE_SECONDS)
