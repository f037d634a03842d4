"""Requests to one service: their tries, their pace, and when to give up on it."""

import asyncio
import itertools
import json
import ssl
import time
from typing import Any

import httpx

from rl_config import RewardServiceConfig
from rl_config.support import retries
from rl_config.support.endpoints import read_api_key, takes_proxy
from rl_config.support.redaction import looks_like_key, redacted, remember
from rl_reward.gate import Gate
from rl_reward.protocol import over_limit
from rl_reward.silence import Silence

_FREE_TRIES = 20
_LET_PASS = 8
"""How many later requests go before one that the service has refused. They show whether it refuses all."""


class Failure(Exception):
    """Its message continues "Reward `service` ..."."""


class _Setback(Exception):
    """A try that may go better next time. A `free` one only shows that we asked too much at once."""

    def __init__(self, problem: str, status: int = 0, *, free: bool = False) -> None:
        super().__init__(problem)
        self.status, self.free = status, free


class Client:
    """Use it on one event loop only."""

    def __init__(self, config: RewardServiceConfig, key: str, limit_seconds: float) -> None:
        self._config, self._key, self._limit = config, key, limit_seconds
        self._secret, url = read_api_key(config.api_key_env, key), httpx.URL(config.url)
        for value in url.params.values():
            remember(value, key=looks_like_key(value))
        # Loading the certificates is slow, and plain HTTP uses none.
        self._tls = httpx.create_ssl_context() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._gate, self._silence, self._ages = Gate(config.concurrency), Silence(key), itertools.count()
        # One for each open request: the cost of a request in a shared client grows with its connections.
        self._idle: list[httpx.AsyncClient] = []
        self._outage: asyncio.Future[str] | None = None

    async def request(self, method: str, url: httpx.URL, body: Any = None) -> Any:
        """The answer's JSON. Raises `Failure`, also when another request finds that the service is out."""
        content = b"" if body is None else json.dumps(body, default=str, skipkeys=True).encode()
        if self._outage is None or self._outage.done():
            self._outage = asyncio.Future()
        outage, tries = self._outage, asyncio.create_task(self._tries(method, url, content))
        try:
            with self._silence.waiting():
                await asyncio.wait([tries, outage], return_when=asyncio.FIRST_COMPLETED)
            if not tries.done():
                raise Failure(f"gave up, because the service answers no request. Another one {outage.result()}")
            return tries.result()
        finally:
            tries.cancel()

    async def send(self, method: str, url: httpx.URL, content: bytes) -> httpx.Response:
        """One try. A request may be in the server's queue, so its time starts again whenever another is answered."""
        headers = {"Content-Type": "application/json"}
        if self._secret:
            headers["Authorization"] = f"Bearer {self._secret}"
        options: dict[str, Any] = {"verify": self._tls, "timeout": None, "trust_env": takes_proxy(url.host)}
        client = self._idle.pop() if self._idle else httpx.AsyncClient(follow_redirects=False, **options)
        loop, answers = asyncio.get_running_loop(), self._silence.answers
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            left = self._silence.answered_at + self._limit - time.monotonic()
            # One that this many others have overtaken is in no queue.
            if left > 0 and 0 < self._silence.answers - answers <= 2 * self._config.concurrency:
                timer = loop.call_later(left, look)
            else:
                limit.reschedule(loop.time())

        timer = loop.call_later(self._limit, look)
        try:
            async with asyncio.timeout(None) as limit:
                return await client.request(method, url, content=content, headers=headers)
        finally:
            timer.cancel()
            self._idle.append(client)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def _tries(self, method: str, url: httpx.URL, content: bytes) -> Any:
        age, counted, free = next(self._ages), 0, 0
        # How many answers the service had given when this request's first and latest tries went wrong.
        first = latest = None
        while True:
            try:
                async with self._gate.place(age):
                    return await self._try(method, url, content)
            except _Setback as error:
                setback = error
            answers = self._silence.answers
            serves_others = setback.status == 429 and latest is not None and answers > latest
            first, latest = answers if first is None else first, answers
            if (setback.free or serves_others) and free < _FREE_TRIES:
                free += 1
            else:
                counted += 1
                if counted == 1 and setback.status:
                    age += _LET_PASS
            if counted > self._config.retries:
                problem = f"{setback}, on the last of {counted + free} tries ({self._key}.retries)"
                # A single try says too little about the service.
                raise self._out(problem) if answers == first and counted + free > 1 else Failure(problem)
            if counted > 1 or not setback.status:
                self._silence.warn(str(setback.status), f"{setback}. Trying again.")
            await asyncio.sleep(retries.retry_delay(counted, setback.status))

    async def _try(self, method: str, url: httpx.URL, content: bytes) -> Any:
        sent, answers, crowded = time.monotonic(), self._silence.answers, self._gate.open > 1
        try:
            response = await self.send(method, url, content)
        except TimeoutError:
            overloaded = self._silence.answers == answers and (crowded or self._gate.open > 1)
            if overloaded:
                self._gate.narrow(4, sent)
            raise _Setback(over_limit(self._limit), free=overloaded) from None
        except (httpx.HTTPError, OSError) as error:
            raise _Setback(f"got no answer from {url}: {error!r}") from None
        if not response.is_success:
            raise self._refusal(response, response.status_code, sent)
        try:
            result = response.json()
        except (ValueError, RecursionError):
            raise Failure(f"returned {excerpt(response.text)!r}, which is not JSON") from None
        if status := _reported_status(result):
            raise self._refusal(response, status, sent)
        self._silence.answered()
        if time.monotonic() - sent < self._limit / 2:
            self._gate.widen()
        return result

    def _refusal(self, response: httpx.Response, status: int, sent: float) -> Failure | _Setback:
        key, said = self._key, excerpt(response.text)
        problem = f"got {'an error' if response.is_success else f'status {status}'} from {response.url} "
        if status in (401, 403):
            problem += f"(set {key}.api_key_env to a variable that holds a key which may use it)"
        elif 300 <= status < 400:
            problem += f"(redirects aren't followed: set {key}.url to the final address)"
        elif status == 404:
            hint = f", which usually ends in /v1, and {key}.model" if self._config.judge.prompt else ""
            problem += f"(check {key}.url{hint})"
        problem += f"{'' if problem.endswith(' ') else ' '}saying {said!r}"
        if not retries.is_temporary(status):
            means_all = status in (401, 402) or (status in (403, 404, *range(300, 400)) and not self._silence.answers)
            return self._out(problem) if means_all else Failure(problem)
        wait = retries.retry_after(response.headers.get("Retry-After"))
        if wait > retries.LONGEST_RETRY_AFTER_SECONDS:
            return self._out(f"{problem}, and was asked to wait {wait:.0f} s")
        if status in (429, 503):
            self._gate.narrow(2, sent)
        # The server means all of our requests.
        if wait > 0 or status == 429:
            self._gate.close_for(wait if wait > 0 else retries.FIRST_DELAY_SECONDS)
        if wait > retries.LONGEST_DELAY_SECONDS / 2:
            self._silence.warn(str(status), f"{problem}. Waiting {wait:.0f} s, as it asks.")
        return _Setback(problem, status)

    def _out(self, problem: str) -> Failure:
        """Ends every request that is waiting, each of which would otherwise go through the same."""
        if self._outage and not self._outage.done():
            self._outage.set_result(problem)
        return Failure(problem)


def excerpt(value: Any) -> str:
    return redacted(str(value)[:3000])[:300]


def _reported_status(result: Any) -> int | None:
    """The status of an error that came in a 200, as gateways send once they have started an answer."""
    error: Any
    match result:
        case {"score": _} | {"reward": _}:
            return None
        case {"error": error} | {"choices": [{"error": error}, *_]} if error:
            pass
        case {"object": "error"} | {"choices": [{"finish_reason": "error" | "abort"}, *_]}:
            error = result
        case _:
            return None
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if code.isdecimal() and 400 <= int(code) < 600 else 502
