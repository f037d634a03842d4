"""Agent loops, which turn a prompt into trajectories through a sampler."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from rl_controller import Trajectory
from rl_controller.media import Media
from rl_rollout.base import Request, Sampler, SamplingParams

Messages = list[dict[str, Any]]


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
    """Why the episode failed. It then has no trajectories."""
    environment: Any = None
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


class AgentLoop:
    """A single turn, and the base of the loops that have several."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self._known_ids = tokenizer, len(tokenizer)
        self.fingerprint = digest(tokenizer.chat_template)
        """Changes when `render` would."""

    def render(self, messages: str | Messages, row: Mapping[str, Any]) -> str:
        """The prompt's text, with tool schemas and the generation prompt."""
        if isinstance(messages, str):
            return messages
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    async def run(self, sampler: Sampler, task: Task) -> Rollout:
        """Call it many times at once. An error of the sampler is raised; one of the user's code is in the result."""
        request = Request(task.prompt_ids, task.params, task.seed, media=task.media)
        made = await single_turn(sampler, request, group_id=task.group_id, episode_id=task.episode_id, row=task.row)
        text = self.decode(made.response_ids if made.truncated else made.response_ids[:-1])
        return Rollout([made], text, [{"role": "assistant", "content": text}])

    async def aclose(self) -> None:
        """Ends what `run` started."""

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        # A padded vocabulary has ids that the tokenizer lacks.
        return str(self.tokenizer.decode([i for i in ids if i < self._known_ids], skip_special_tokens=not special))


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
    )
