"""A connection to an MCP server that all episodes of a host share. It is made again when it is lost."""

import asyncio
import contextvars
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CONNECTION_CLOSED

from rl_config.support.endpoints import takes_proxy
from rl_config.support.redaction import redacted
from rl_config.support.retries import is_temporary, retry_after, retry_delay
from rl_rollout.environments.mcp.servers import HttpServer, StdioServer
from rl_rollout.hosts.failure import Failure, Outage

# Our code for a JSON-RPC error that stands for an HTTP status.
_HTTP_STATUS = -31000


class Connection:
    """Everything here runs on one event loop."""

    def __init__(self, server: HttpServer | StdioServer) -> None:
        self.server = server
        self._holder: asyncio.Task[None] | None = None
        self._client: asyncio.Future[Any]
        self._release: asyncio.Event

    async def request[T](self, send: Callable[[Any], Awaitable[T]], retry_seconds: float, start_seconds: float) -> T:
        """Raises `Outage` once the server has been down or full for `retry_seconds`, or took too long to start."""
        began, failures, lost = time.monotonic(), 0, False
        while True:
            client = None
            try:
                async with asyncio.timeout(max(began + start_seconds - time.monotonic(), 1)):
                    client = await asyncio.shield(self._connected())
                release = self._release
                return await send(client)
            except Exception as raised:
                error = _innermost(raised)
            code = error.code if isinstance(error, MCPError) else None
            status, asked = error.data if isinstance(error, MCPError) and code == _HTTP_STATUS else (0, 0.0)
            text = redacted(str(error) or type(error).__name__)
            if client is not None and (code == CONNECTION_CLOSED or status == 404):
                release.set()
                if lost:
                    # It came back in between, so the call is the cause. That must not be a way around a penalty.
                    raise Failure(f"The server lost the connection twice during this call: {text}")
                lost = True
            elif client is not None and not status:
                raise Failure(text)
            elif (status and not is_temporary(status)) or isinstance(error, FileNotFoundError | PermissionError):
                raise Outage(f"The MCP server {self.server.name} can't be used: {text}")
            elif time.monotonic() >= began + retry_seconds:
                state = "full" if status in (429, 503) else "down"
                fault = f"was {state} for {retry_seconds:g} s" if retry_seconds else "didn't start"
                raise Outage(f"The MCP server {self.server.name} {fault}: {text}")
            failures += 1
            await asyncio.sleep(min(retry_delay(failures, status, asked), began + retry_seconds - time.monotonic()))

    async def close(self) -> None:
        if self._holder:
            self._release.set()
            await self._holder

    def _connected(self) -> asyncio.Future[Any]:
        if self._holder is None or self._holder.done() or self._release.is_set():
            self._client, self._release = asyncio.get_running_loop().create_future(), asyncio.Event()
            # In a context of its own, or the server's process would be killed with the call that started it.
            holding = self._hold(self._client, self._release)
            self._holder = asyncio.create_task(holding, context=contextvars.Context())
        return self._client

    async def _hold(self, ready: asyncio.Future[Any], release: asyncio.Event) -> None:
        """The library's client must be entered and left by one task."""
        try:
            async with _client(self.server) as client:
                ready.set_result(client)
                await release.wait()
        except Exception as error:
            # After that, each open request gets an error of its own.
            if not ready.done():
                ready.set_exception(error)


class _HttpClient(httpx2.AsyncClient):  # type: ignore[misc]
    """The library hides a response's status, on which a retry depends. So it travels as a JSON-RPC error."""

    async def send(self, request: Any, **options: Any) -> Any:
        response = await super().send(request, **options)
        status = response.status_code
        session_lost = status == 404 and "mcp-session-id" in request.headers
        # With 500 a server may report the fault of one call.
        refused = status in (401, 403) or (is_temporary(status) and status != 500)
        if request.method != "POST" or not (refused or session_lost):
            return response
        await response.aclose()
        asked = retry_after(response.headers.get("retry-after"))
        error = {"code": _HTTP_STATUS, "message": f"It gave status {status}.", "data": [status, asked]}
        return httpx2.Response(status, json={"jsonrpc": "2.0", "id": 0, "error": error}, request=request)


@asynccontextmanager
async def _client(server: HttpServer | StdioServer) -> AsyncIterator[Any]:
    if isinstance(server, StdioServer):
        program = StdioServerParameters(command=server.command, args=server.args, env=server.env, cwd=server.cwd)
        async with Client(program) as client:
            yield client
        return
    proxied = takes_proxy(urlsplit(server.url).hostname or "")
    # The host limits each call's time, and the number of episodes limits the connections.
    timeout, limits = httpx2.Timeout(None, connect=10), httpx2.Limits(max_connections=None)
    # Later releases drop a large result by default. The host cuts it to what fits.
    has_size_limit = "max_sse_event_size" in inspect.signature(streamable_http_client).parameters
    options = {"max_sse_event_size": None} if has_size_limit else {}
    async with (
        _HttpClient(headers=server.headers, timeout=timeout, limits=limits, trust_env=proxied) as http,
        Client(streamable_http_client(server.url, http_client=http, **options)) as client,
    ):
        yield client


def _innermost(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error
