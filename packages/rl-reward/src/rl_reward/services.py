"""Rewards and judges behind a URL."""

import asyncio
import email.utils
import json
import random
import ssl
import time
from contextlib import suppress
from typing import Any

import httpx

from rl_config import ConfigError, RewardServiceConfig
from rl_config.endpoints import read_api_key, redact, takes_proxy
from rl_reward.background import Background
from rl_reward.judges import Judge
from rl_reward.protocol import over_limit
from rl_reward.records import Sample, Score
from rl_reward.results import read_one

FIRST_DELAY_SECONDS = 0.5
_LONGEST_DELAY_SECONDS = 30.0
_LONGEST_RETRY_AFTER_SECONDS = 300.0
# Not the global generator, whose state belongs to the run.
_JITTER = random.Random()


class _Failure(Exception):
    """Its message continues "Reward `service` ..."."""


class Service:
    """Construction raises `ConfigError` if the key is missing or the server can't be reached."""

    def __init__(self, config: RewardServiceConfig, key: str, limit_seconds: float) -> None:
        self._config, self._key, self._limit = config, key, limit_seconds
        self._url, self._model = httpx.URL(config.url), config.model
        self._judge = Judge(config.judge) if config.judge.prompt else None
        self._secret = read_api_key(config.api_key_env, key)
        # Loading the certificates is slow, and plain HTTP uses none.
        self._tls = (
            httpx.create_ssl_context() if self._url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        self._slots = asyncio.Semaphore(config.concurrency)
        # One for each slot: the cost of a request in a shared client grows with its connections.
        self._idle: list[httpx.AsyncClient] = []
        self._not_before, self._silences, self._outages = 0.0, 0, 0
        self._background = Background("rl-reward-service", self._keep_clients)
        try:
            self._background.submit(self._meet()).result()
        except BaseException as error:
            self.close()
            if isinstance(error, _Failure):
                raise ConfigError(redact(f"{key} {error}.", self._secret)) from None
            raise

    async def score(self, sample: Sample) -> Score:
        try:
            score = await self._background.run(self._score(sample))
        except _Failure as failure:
            score = Score(None, error=str(failure))
        return Score(score.reward, score.metrics, score.error and redact(score.error, self._secret))

    def close(self) -> None:
        self._background.close()

    async def _keep_clients(self) -> None:
        try:
            await asyncio.Future()
        finally:
            while self._idle:
                await self._idle.pop().aclose()

    async def _meet(self) -> None:
        try:
            await self._try("HEAD", self._url, b"")
        except (httpx.ConnectError, httpx.ProxyError) as error:
            raise _Failure(f"can't reach {self._url}: {error}. Start the server, or mend {self._key}.url") from None
        except (httpx.HTTPError, OSError):
            pass  # It needn't know the method.
        if self._judge and not self._model:
            match listed := await self._request("GET", self._route("models")):
                case {"data": [{"id": str(only)}]}:
                    self._model = only
                    return
            raise _Failure(f"needs {self._key}.model, because the server doesn't list exactly one: {listed!s:.300}")

    async def _score(self, sample: Sample) -> Score:
        if not self._judge:
            own = {"prompt": sample.prompt, "completion": sample.completion, "answer": sample.answer}
            slime = {"response": sample.completion, "label": sample.answer}
            result = await self._request("POST", self._url, own | slime | {"row": dict(sample.row)})
            if isinstance(result, dict) and "score" not in result and "reward" in result:
                result["score"] = result.pop("reward")
            return read_one(result)
        if isinstance(question := self._judge.question(sample), Score):
            return question
        settings = {"model": self._model, "temperature": 0, "max_tokens": self._config.judge.max_new_tokens}
        body = settings | {"messages": [{"role": "user", "content": question}]}
        match result := await self._request("POST", self._route("chat/completions"), body):
            case {"choices": [{"message": {"content": str() | None as reply}} as choice, *_]}:
                return self._judge.verdict(reply or "", cut=choice.get("finish_reason") == "length")
        raise _Failure(f"returned no chat completion: {result!s:.300}")

    def _route(self, name: str) -> httpx.URL:
        return self._url.copy_with(path=f"{self._url.path.rstrip('/').removesuffix('/chat/completions')}/{name}")

    async def _request(self, method: str, url: httpx.URL, body: Any = None) -> Any:
        content = b"" if body is None else json.dumps(body, default=str, skipkeys=True).encode()
        outages, tries = self._outages, self._config.retries + 1
        for attempt in range(tries):
            delay = min(FIRST_DELAY_SECONDS * 2 ** min(attempt, 16), _LONGEST_DELAY_SECONDS) * _JITTER.uniform(1, 1.5)
            async with self._slots:
                while (wait := self._not_before - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                if self._outages != outages:
                    raise _Failure(f"gave up, because {url} {over_limit(self._limit)} on every request")
                try:
                    response = await self._try(method, url, content)
                except TimeoutError:
                    problem = over_limit(self._limit)
                    # Each queued sample would otherwise wait out all of its own tries on a silent server.
                    self._silences = (self._silences + 1) % (tries * self._config.concurrency)
                    self._outages += not self._silences
                except (httpx.HTTPError, OSError) as error:
                    problem = f"got no answer from {url}: {error!r}"
                else:
                    self._silences = 0
                    if response.is_success:
                        with suppress(ValueError, RecursionError):
                            return response.json()
                        raise _Failure(f"returned {response.text[:300]!r}, which is not JSON")
                    problem = self._refusal(response, delay)
            if attempt + 1 < tries:
                await asyncio.sleep(delay)
        raise _Failure(f"{problem}, on the last of {tries} tries ({self._key}.retries)")

    async def _try(self, method: str, url: httpx.URL, content: bytes) -> httpx.Response:
        headers = {"Content-Type": "application/json"}
        if self._secret:
            headers["Authorization"] = f"Bearer {self._secret}"
        options: dict[str, Any] = {"verify": self._tls, "timeout": None, "trust_env": takes_proxy(url.host)}
        client = self._idle.pop() if self._idle else httpx.AsyncClient(follow_redirects=False, **options)
        try:
            async with asyncio.timeout(self._limit):
                return await client.request(method, url, content=content, headers=headers)
        finally:
            self._idle.append(client)

    def _refusal(self, response: httpx.Response, delay: float) -> str:
        """What went wrong. Raises it if another try won't help."""
        status, key = response.status_code, self._key
        problem = f"got status {status} from {response.url}"
        if status in (401, 403):
            raise _Failure(f"{problem}. Set {key}.api_key_env to a variable that holds a key which may use it")
        if 300 <= status < 400:
            raise _Failure(f"{problem}. Redirects aren't followed: set {key}.url to the final address")
        problem += f": {response.text[:300]!r}"
        if status == 404:
            hint = f", which usually ends in /v1, and {key}.model" if self._judge else ""
            raise _Failure(f"{problem}. Check {key}.url{hint}")
        if status < 500 and status not in (408, 429):
            raise _Failure(problem)
        if (wait := _retry_after(response)) > _LONGEST_RETRY_AFTER_SECONDS:
            raise _Failure(f"{problem}, and was asked to wait {wait:.0f} s")
        # The server means all of our requests.
        if wait > 0 or status == 429:
            self._not_before = max(self._not_before, time.monotonic() + (wait if wait > 0 else delay))
        return problem


def _retry_after(response: httpx.Response) -> float:
    value = response.headers.get("Retry-After", "0")
    with suppress(ValueError):
        return float(value)
    date = email.utils.parsedate_tz(value)
    return email.utils.mktime_tz(date) - time.time() if date else 0.0
