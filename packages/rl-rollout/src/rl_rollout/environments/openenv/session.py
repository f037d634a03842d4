"""An OpenEnv server as an environment. Each episode is one session on its WebSocket.

The library's client isn't used: when a connection has dropped, it makes the next move in a new session.
"""

import asyncio
import functools
import json
import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus

from rl_config import ConfigError
from rl_config.support.endpoints import takes_proxy
from rl_config.support.retries import is_temporary
from rl_rollout.environments.openenv.text import Actions, observation_text
from rl_rollout.hosts.failure import Failure, Outage

KEY_VARIABLE = "OPENENV_API_KEY"
_CONNECT_SECONDS = 10.0
_CLOSE_SECONDS = 3.0
_MOST_MESSAGE_BYTES = 100 << 20
# The server couldn't make or keep the session.
_SESSION_ERRORS = ("FACTORY_ERROR", "SESSION_ERROR")


def openenv_factory(url: str, what: str, limit_seconds: float) -> Callable[[], "OpenEnv"]:
    """`limit_seconds` is the time limit of a call, within which a silent server must be found down."""
    server = Server(url, what, min(_CONNECT_SECONDS, limit_seconds / 2))
    return lambda: OpenEnv(server, server.actions)


class Server:
    def __init__(self, url: str, what: str, connect_seconds: float) -> None:
        parts = urlsplit(url)
        if not parts.hostname or "@" in parts.netloc or parts.query:
            raise ConfigError(
                f"{what} must be an address such as http://127.0.0.1:8000, with no password or query. "
                f"Put a key into the environment variable {KEY_VARIABLE}."
            )
        self.url, self._what, self._seconds = url.rstrip("/"), what, connect_seconds
        self._proxied = takes_proxy(parts.hostname)
        key = os.environ.get(KEY_VARIABLE, "").strip()
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    @functools.cached_property
    def actions(self) -> Actions:
        url = f"{self.url}/schema"
        try:
            response = httpx.get(url, headers=self._headers, timeout=self._seconds, trust_env=self._proxied)
        except httpx.TransportError as error:
            raise ConnectionError(f"{url} didn't answer: {error}") from None
        if is_temporary(response.status_code):
            raise ConnectionError(f"{url} gave status {response.status_code}.")
        try:
            return Actions(response.raise_for_status().json()["action"])
        except (httpx.HTTPStatusError, ValueError, LookupError, TypeError):
            advice = f"Check {KEY_VARIABLE}." if response.status_code in (401, 403) else "Is it an OpenEnv server?"
            raise ConfigError(f"{self._what}: {url} gave no schema (status {response.status_code}). {advice}") from None

    async def connect(self) -> Any:
        try:
            return await connect(
                f"ws{self.url.removeprefix('http')}/ws",
                additional_headers=self._headers,
                proxy=True if self._proxied else None,
                open_timeout=self._seconds,
                close_timeout=_CLOSE_SECONDS,
                # A server that is busy with a long step answers no ping.
                ping_interval=None,
                max_size=_MOST_MESSAGE_BYTES,
            )
        except InvalidStatus as error:
            kind = ConnectionError if is_temporary(error.response.status_code) else Outage
            raise kind(f"{self.url} refused a session with status {error.response.status_code}.") from error
        except (OSError, InvalidMessage) as error:
            raise ConnectionError(f"{self.url} didn't answer: {error}") from None


class OpenEnv:
    def __init__(self, server: Server, actions: Actions) -> None:
        self._server, self._actions = server, actions
        self._socket: Any = None
        self._unanswered = 0
        self._acted = False

    async def reset(self, /, **row: Any) -> str:
        self._socket = await self._server.connect()
        opening = observation_text((await self._ask("reset", _reset_arguments(row)))["observation"])
        tools = None
        if self._actions.are_tool_calls:
            tools = (await self._ask("step", {"type": "list_tools"}))["observation"]["tools"]
        text = "\n\n".join(filter(None, [opening, self._actions.instruction(tools)]))
        return f"\n\n{text}" if text and row.get("prompt") else text

    async def step(self, reply: str) -> tuple[str, float | None, bool]:
        action = self._actions.read(reply)
        self._acted = True
        result = await self._ask("step", action)
        return observation_text(result["observation"]), result.get("reward"), bool(result.get("done"))

    async def close(self) -> None:
        """The server hangs up once the session's place is free, so the next episode is sure to get it."""
        if self._socket is None:
            return
        try:
            with suppress(ConnectionClosed, TimeoutError):
                await self._socket.send(json.dumps({"type": "close"}))
                await asyncio.wait_for(self._socket.wait_closed(), _CLOSE_SECONDS)
        finally:
            await self._socket.close()

    async def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        self._unanswered += 1
        # A full server says so and hangs up, maybe before this is sent.
        with suppress(ConnectionClosed):
            await self._socket.send(json.dumps({"type": kind, "data": data}))
        try:
            # A move that took too long is still answered, before this one.
            while self._unanswered:
                message = json.loads(await self._socket.recv())
                self._unanswered -= 1
        except ConnectionClosed as error:
            raise ConnectionError(f"{self._server.url} ended the session: {error}") from None
        if message["type"] == "error":
            raise self._error(message["data"])
        return dict(message["data"])

    def _error(self, error: dict[str, Any]) -> Exception:
        code, text = error.get("code"), str(error.get("message"))
        if code == "CAPACITY_REACHED":
            failure = Failure(f"{self._server.url}: {text} Set rollout.max_concurrent_episodes to what it allows.")
            failure.server = "full"
            return failure
        if code in _SESSION_ERRORS and self._acted:
            # An action that one of its own validators refuses does this. That must not be a way around a penalty.
            return Failure(f"{self._server.url} ended the session at this action: {text}", fatal=True)
        if code in _SESSION_ERRORS:
            return Outage(f"{self._server.url}: {text}")
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.get("errors", [])]
        return Failure("; ".join(faults) or text)


def _reset_arguments(row: Mapping[str, Any]) -> dict[str, Any]:
    """The columns that JSON can hold. The seed is the row's own, so that a group's episodes get the same task."""
    columns = {}
    for name, value in row.items():
        with suppress(TypeError, ValueError):
            columns[name] = json.loads(json.dumps(value, allow_nan=False))
    if columns.get("seed") is None:
        columns["seed"] = zlib.crc32(json.dumps(columns, sort_keys=True).encode()) >> 1
    return columns
