"""Agent loops, which turn a prompt into trajectories through a sampler."""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from rl_controller import Trajectory
from rl_controller.media import Media
from rl_rollout.base import Request, Sampler, SamplingParams
from rl_rollout.reading import Reader
from rl_rollout.template import ChatTemplate, Messages


@dataclass(frozen=True)
class Task:
    """One episode to run."""

    prompt: str | Messages
    """The messages, system prompt included; or plain text."""
    prompt_ids: Sequence[int]
    """The ids of `render(prompt, row)`, with the tokens of `media`."""
    row: Mapping[str, Any]
    params: SamplingParams
    seed: int
    group_id: int
    episode_id: int
    media: Media | None = None
    copy_environment: bool = True
    """Whether the rollout gets a copy of the environment. That takes time if it is large, and few rewards ask."""


@dataclass
class Rollout:
    """What came of an episode."""

    trajectories: list[Trajectory]
    completion: str = ""
    """The policy's own text, never a tool's: its turns without their tool calls, in order, joined by line ends."""
    messages: Messages = field(default_factory=list)
    """The turns after the prompt."""
    reward: float | None = None
    """What an agent or an environment gave."""
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    """Why the episode failed. It keeps the turns that it had, so that training can go against them."""
    environment: Any = None
    """A copy of the environment as it was at the end, before it was closed. It is unpickled when first read."""
    tool_rewards: list[float] = field(default_factory=list)
    """What verl's tools gave for each call. As in verl, only a reward function turns them into reward."""
    outage: bool = False
    """Whether `error` is no fault of the policy's, so that the sample is unscored instead of failed."""
    thinking: str = ""
    """The policy's reasoning, without its markers."""
    reply: str | None = None
    """What follows the reasoning; empty if that never ended. None: the rewards split `completion` themselves."""
    opening: str | Messages | None = None
    """What the model was given before its first turn, system prompt and environment's opening included."""
    unfinished: bool = False
    """Whether it was cut off while its steps had given only 0. The verdict that it escaped may have been a penalty."""
    tool_results: list[Any] = field(default_factory=list)
    """For each tool's message, what TRL gives a reward as its content: a list as it was returned, or else the text."""


class AgentLoop:
    """A single turn, and the base of the loops that have several."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate | None = None) -> None:
        self.tokenizer, self.template = tokenizer, template or ChatTemplate(tokenizer)
        self.reader, self.stop_ids = Reader(self.template), self.template.stop_ids
        self.fingerprint = digest(tokenizer.chat_template, self.template.defaults, self.template.continues)
        """Changes when `render` would."""

    def render(self, messages: str | Messages, row: Mapping[str, Any]) -> str:
        """The prompt's text, with tool schemas and the generation prompt."""
        if isinstance(messages, str):
            return messages
        continued = self.template.prefill(messages) is not None
        return self.template.render(messages, [], self.template.arguments(row), continued=continued)

    async def run(self, sampler: Sampler, task: Task) -> Rollout:
        """Call it many times at once. An error of the sampler is raised; one of the user's code is in the result."""
        request = Request(task.prompt_ids, self.with_stops(task.params), task.seed, media=task.media)
        made = await single_turn(sampler, request, group_id=task.group_id, episode_id=task.episode_id, row=task.row)
        prefill, ids = self.template.prefill(task.prompt), made.id_array
        turn = self.reader.turn(self.reader.written(task.prompt_ids, ids, request.params.stop_ids, prefill))
        opening = task.prompt if prefill is None else task.prompt[:-1]
        return Rollout([made], turn.text, [turn.message], thinking=turn.thinking, reply=turn.reply, opening=opening)

    def close(self) -> None:
        """Closes the environments that are open, and ends the loop's processes. Another `run` starts new ones."""

    async def aclose(self) -> None:
        """As `close`, without blocking the event loop."""

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of sampled ids. Without `special`, the only special tokens in it are the markers of thinking."""
        return self.reader.decode(list(ids), special)

    def with_stops(self, params: SamplingParams) -> SamplingParams:
        """`params`, with all that ends a turn of this model."""
        return _with_stops(params, self.stop_ids, self.template.stop_text)


@functools.lru_cache(maxsize=16)
def _with_stops(params: SamplingParams, ids: frozenset[int], text: str) -> SamplingParams:
    stop = (*params.stop, text) if text else params.stop
    return replace(params, stop_ids=tuple(sorted(ids.union(params.stop_ids))), stop=stop)


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def derive_seed(*parts: int | str) -> int:
    """A seed of its own for each combination, such as run seed, step and episode."""
    return int(digest(*parts), 16) >> 1


async def single_turn(
    sampler: Sampler, request: Request, *, group_id: int, episode_id: int, row: Mapping[str, Any] | None = None
) -> Trajectory:
    """One response, all of it the policy's."""
    generation = await sampler.generate(request)
    return Trajectory(
        prompt_ids=list(request.prompt_ids),
        response_ids=generation.id_array,
        loss_mask=np.ones(len(generation.id_array), dtype=bool),
        logprobs=generation.logprob_array,
        versions=generation.versions,
        finish_reason="stop" if generation.finish_reason == "stop" else "length",
        group_id=group_id,
        episode_id=episode_id,
        row=row or {},
        media=request.media,
        routes=generation.routes,
    )
