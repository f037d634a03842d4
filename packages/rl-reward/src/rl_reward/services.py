"""Rewards and judges behind a URL."""

import asyncio
import re
from dataclasses import replace
from typing import Any

import httpx

from rl_config import ConfigError, RewardServiceConfig
from rl_config.support.event_loop import LoopThread
from rl_reward.client import Client, Failure, excerpt
from rl_reward.judges import Judge
from rl_reward.records import Sample, Score, parts_of, shown
from rl_reward.results import read_one

_CUT_OFF = ("length", "max_tokens", "model_length")
_UNSUPPORTED = re.compile(r"Unsupported (?:parameter|value): \W*(max_tokens|temperature)")


class Service:
    """Construction raises `ConfigError` if the key is missing or the server can't be reached."""

    def __init__(self, config: RewardServiceConfig, key: str, limit_seconds: float) -> None:
        self._key, self._url = key, httpx.URL(config.url)
        self._judge = Judge(config.judge) if config.judge.prompt else None
        self._settings = {"model": config.model, "temperature": 0, "max_tokens": config.judge.max_new_tokens}
        self._client = Client(config, key, limit_seconds)
        self._background = LoopThread("rl-reward-service", self._keep_client)
        try:
            self._background.submit(self._meet()).result()
        except BaseException as error:
            self.close()
            if isinstance(error, Failure):
                raise ConfigError(f"{key} {error}.") from None
            raise

    async def score(self, sample: Sample) -> Score:
        try:
            return await self._background.run(
                self._judged(self._judge, sample) if self._judge else self._posted(sample)
            )
        except Failure as failure:
            return Score(None, error=str(failure))

    def close(self) -> None:
        self._background.close()

    async def _keep_client(self) -> None:
        try:
            await asyncio.Future()
        finally:
            await self._client.close()

    async def _meet(self) -> None:
        try:
            async with asyncio.timeout(10):
                await self._client.send("HEAD", self._url, b"")
        except (httpx.ConnectError, httpx.ProxyError) as error:
            raise Failure(f"can't reach {self._url}: {error}. Start the server, or mend {self._key}.url") from None
        except (httpx.HTTPError, OSError):
            pass  # It needn't know the method.
        if self._judge and not self._settings["model"]:
            match listed := await self._client.request("GET", self._route("models")):
                case {"data": [{"id": str(only)}]}:
                    self._settings["model"] = only
                    return
            raise Failure(f"needs {self._key}.model, because the server doesn't list exactly one: {excerpt(listed)}")

    async def _posted(self, sample: Sample) -> Score:
        own = {"prompt": shown(sample), "completion": sample.completion, "answer": sample.answer}
        slime = {"response": sample.completion, "label": sample.answer}
        result = await self._client.request("POST", self._url, own | parts_of(sample) | slime | {"row": {**sample.row}})
        if isinstance(result, dict) and "score" not in result and "reward" in result:
            result["score"] = result.pop("reward")
        return replace(read_one(result), failed=False)

    async def _judged(self, judge: Judge, sample: Sample) -> Score:
        if isinstance(question := judge.question(sample), Score):
            return question
        match result := await self._completion(question):
            case {"choices": [{"finish_reason": "content_filter"}, *_]}:
                return Score(None, error="gave no verdict, because the server's content_filter stopped its reply")
            case {"choices": [{"message": {"refusal": str(refusal)}}, *_]} if refusal:
                return Score(None, error=f"refused to give a verdict: {excerpt(refusal)!r}")
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                return judge.verdict(_text(message.get("content")), cut=choice.get("finish_reason") in _CUT_OFF)
        raise Failure(f"returned no chat completion: {excerpt(result)}")

    async def _completion(self, question: str) -> Any:
        """OpenAI's reasoning models know the length limit by another name, and take no temperature."""
        while True:
            body = self._settings | {"messages": [{"role": "user", "content": question}]}
            try:
                return await self._client.request("POST", self._route("chat/completions"), body)
            except Failure as failure:
                if not (refused := _UNSUPPORTED.search(str(failure))) or refused[1] not in body:
                    raise
                value = self._settings.pop(refused[1], None)
                if refused[1] == "max_tokens" and value:
                    self._settings["max_completion_tokens"] = value

    def _route(self, name: str) -> httpx.URL:
        return self._url.copy_with(path=f"{self._url.path.rstrip('/').removesuffix('/chat/completions')}/{name}")


def _text(content: Any) -> str:
    """A message's text. Of a list, the parts that hold thinking are left out."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = []
    for part in content:
        match part:
            case str(text) | {"type": "text" | "output_text", "text": str(text)}:
                texts.append(text)
    return "".join(texts)
