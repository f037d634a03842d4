"""HTTP requests to one of `rollout.urls`, with time limits and bounded retries."""

import asyncio
import contextlib
import math
import textwrap
import time
from collections.abc import Collection, Iterator
from typing import Any

import httpx

from rl_config import RolloutConfig
from rl_config.support import retries
from rl_config.support.endpoints import check_endpoint, read_api_key, takes_proxy
from rl_config.support.redaction import redacted
from rl_controller.replicas import ReplicaDown

_RETRIES = 3
_QUICK_SECONDS = 10


class Refused(ValueError):
    """The server is there, and won't do this."""


class Connection:
    """A server that is unreachable, silent or busy raises `ReplicaDown`."""

    def __init__(self, url: str, config: RolloutConfig) -> None:
        check_endpoint(url, config.api_key_env, "rollout", "urls")
        self._url, self._config, self._key = url, config, read_api_key(config.api_key_env, "rollout")
        address = httpx.URL(url)
        self._options: dict[str, Any] = {
            "base_url": url.rstrip("/").removesuffix("/v1"),
            "headers": {"Authorization": f"Bearer {self._key}"} if self._key else {},
            "trust_env": takes_proxy(address.host),
            "verify": httpx.create_ssl_context() if address.scheme == "https" else False,
            # httpx takes time for each idle connection at each request.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=0),
        }
        self._client, self._calls = httpx.AsyncClient(**self._options), set[asyncio.Task[Any]]()
        self._pauses: set[asyncio.Task[None]] = set()
        self._moved_at = 0.0
        self.aborts = 0
        """The owner counts them here, so that a request from before one isn't sent again."""

    def ask(self, route: str, body: Any = None) -> Any:
        """Once, and blocking."""
        seconds = min(self._config.timeout_seconds, _QUICK_SECONDS if body is None else math.inf)
        try:
            with httpx.Client(**self._options, timeout=seconds) as client:
                return self._result(client.request("GET" if body is None else "POST", route, json=body))
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None

    async def post(self, route: str, body: Any = None, aborts: int | None = None, final: tuple[int, ...] = ()) -> Any:
        """With retries, unless the status is `final`. None if there have been more than `aborts` aborts."""
        failures = 0
        while aborts in (None, self.aborts):
            if not self._calls:
                self._moved_at = time.monotonic()
            call = asyncio.create_task(self._client.post(route, json=body, timeout=httpx.Timeout(None, connect=30)))
            self._calls.add(call)
            try:
                # A request may wait long in the server's queue, as long as others finish.
                while not call.done():
                    if (left := self._moved_at + self._config.timeout_seconds - time.monotonic()) <= 0:
                        limit = f"{self._config.timeout_seconds:g} s (rollout.timeout_seconds)"
                        raise ReplicaDown(f"{self._url} has answered nothing for {limit}.")
                    await asyncio.wait([call], timeout=left)
            finally:
                self._calls.discard(call)
                call.cancel()
            if call.cancelled():
                break
            status, asked_seconds = 0, 0.0
            try:
                response = call.result()
                status, asked_seconds = response.status_code, retries.retry_after(response.headers.get("Retry-After"))
                result = self._result(response, final)
                self._moved_at = time.monotonic()
                return result
            except httpx.HTTPError as error:
                down = self._unreachable(error)
            except ReplicaDown as error:
                down = error
            failures += 1
            if failures > _RETRIES or asked_seconds > retries.LONGEST_RETRY_AFTER_SECONDS:
                raise down
            if aborts in (None, self.aborts):
                await self._pause(retries.retry_delay(failures, status, asked_seconds))
        return None

    def cancel_all(self) -> None:
        for task in self._calls | self._pauses:
            task.cancel()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError):
            raise Refused(f"{self._url} doesn't answer as an OpenAI-compatible server does.") from None

    async def _pause(self, seconds: float) -> None:
        """Waits before the next try. `cancel_all` ends the wait."""
        pause = asyncio.create_task(asyncio.sleep(seconds))
        self._pauses.add(pause)
        try:
            await asyncio.wait([pause])
        finally:
            self._pauses.discard(pause)
            pause.cancel()

    def _result(self, response: httpx.Response, final: Collection[int] = ()) -> Any:
        if response.is_success:
            with contextlib.suppress(ValueError):
                return response.json()
            return {}
        text = textwrap.shorten(redacted(response.text), 400)
        message = f"{self._url} answers {response.url.path} with {response.status_code}: {text}"
        if retries.is_temporary(response.status_code) and response.status_code not in final:
            raise ReplicaDown(message)
        raise Refused(message)

    def _unreachable(self, error: httpx.HTTPError) -> ReplicaDown:
        return ReplicaDown(f"{self._url} can't be reached ({str(error) or type(error).__name__}).")
