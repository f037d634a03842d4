"""A chat's turns: prompts as training writes them, and replies from the local sampler."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rl_config import Config, ConfigError
from rl_controller.models import Device, load_model
from rl_rollout import Generation, LocalSampler, Request, SamplingParams, Task, derive_seed, load_agent
from rl_trainer.data import Example, Prompt, tokenize
from rl_trainer.data.task import require_model
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.export import loadable

_ANY_LENGTH = 2**31


@dataclass(frozen=True)
class Reply:
    completion: str
    """The whole text, with the thinking and its markers."""
    thinking: str
    reply: str
    truncated: bool
    forgotten_turns: int
    """How many of the oldest exchanges were dropped to make room for this one."""


class Conversation:
    """One model and what has been said to it. Without a chat template, each message is a text to continue."""

    def __init__(self, config: Config) -> None:
        with loadable(config):
            require_model(config)
            vocabulary = Vocabulary.load(config)
            model = load_model(vocabulary.config.model, Device.select(config.cluster))
        self._config, self._tokenizer, self._vocab_size = config, vocabulary.tokenizer, vocabulary.vocab_size
        self.context_length = vocabulary.context_length or _ANY_LENGTH
        self.has_template = bool(self._tokenizer.chat_template) and config.data.chat_template is not False
        self._agent = load_agent(
            config.rollout,
            self._tokenizer,
            vocabulary.stop_ids,
            vocabulary.context_length,
            data=config.data,
            vocab_size=vocabulary.vocab_size,
        )
        self._sampler = LocalSampler(model, config.rollout, self._tokenizer)
        self._params = replace(SamplingParams.of(config.rollout), temperature=config.trainer.eval_temperature)
        self._messages: list[dict[str, Any]] = []
        self._replies = 0
        self._prompt([], "Hi", "A first message")  # Settings that need a template fail now, not after the user types.

    def clear(self) -> None:
        self._messages = []

    def say(self, text: str, origin: str, on_text: Callable[[str], None] | None = None) -> Reply:
        """The model's answer. A call that raises, or is interrupted, leaves the conversation as it was.

        Args:
            text: The user's message.
            origin: What an error calls this message.
            on_text: Called while the model writes, with the part of the completion that will no longer change.
        """
        history, prompt = self._fitting_prompt(text, origin)
        seed = derive_seed(self._config.trainer.seed, self._replies)
        task = Task(prompt.prompt, prompt.ids, {}, self._params, seed, group_id=0, episode_id=self._replies)

        def on_ids(ids: Sequence[int]) -> None:
            if on_text:
                on_text(self._settled_text(prompt.ids, ids))

        sampler = _WatchedSampler(self._sampler, on_ids) if on_text else self._sampler
        rollout = asyncio.run(self._agent.run(sampler, task))

        reply, forgotten = rollout.reply or "", (len(self._messages) - len(history)) // 2
        self._replies += 1
        if self.has_template:
            # Earlier thinking is left out, as chat clients do. Some templates refuse its markers.
            said = reply if rollout.thinking else rollout.completion
            self._messages = [*history, {"role": "user", "content": text}, {"role": "assistant", "content": said}]
        return Reply(rollout.completion, rollout.thinking, reply, rollout.trajectories[0].truncated, forgotten)

    def _fitting_prompt(self, text: str, origin: str) -> tuple[list[dict[str, Any]], Prompt]:
        """Drops the oldest exchanges until the reply has room: for its limit, or for half of the context."""
        longest = self.context_length - min(self._params.max_new_tokens, self.context_length // 2)
        history = self._messages
        prompt = self._prompt(history, text, origin)
        while history and len(prompt.ids) > longest:
            history = history[2:]
            prompt = self._prompt(history, text, origin)
        if len(prompt.ids) >= self.context_length:
            raise ConfigError(
                f"{origin}: its prompt of {len(prompt.ids)} tokens leaves no room in the model's context of "
                f"{self.context_length}. Shorten it."
            )
        return history, prompt

    def _prompt(self, history: list[dict[str, Any]], text: str, origin: str) -> Prompt:
        given = [*history, {"role": "user", "content": text}] if self.has_template else text
        example = Example(given, answer=None, row={}, origin=origin)
        data = replace(self._config.data, max_prompt_tokens=_ANY_LENGTH)
        prompts, _ = tokenize([example], data, self._tokenizer, self._agent, key=origin, vocab_size=self._vocab_size)
        return prompts[0]

    def _settled_text(self, prompt_ids: Sequence[int], ids: Sequence[int]) -> str:
        """Holds back what may be the start of the turn's end, half of a character, or half of a line end."""
        text = self._agent.reader.written(prompt_ids, np.asarray(ids, dtype=np.int64), (), None)
        settled = max(len(text) - len(self._agent.template.stop_text), 0)
        return text[:settled].rstrip("\ufffd\r")


class _WatchedSampler:
    """A sampler that reports a sample's ids so far, while it is drawn."""

    def __init__(self, sampler: LocalSampler, report: Callable[[Sequence[int]], None]) -> None:
        self._sampler, self._report = sampler, report

    def episode(self, prompt_ids: Sequence[int]) -> contextlib.AbstractContextManager[None]:
        return self._sampler.episode(prompt_ids)

    async def generate(self, request: Request) -> Generation:
        so_far: list[int] = []

        def on_ids(start: int, ids: list[int]) -> None:
            so_far[start:] = ids
            self._report(so_far)

        return await self._sampler.generate(replace(request, on_ids=on_ids))
