"""Samples episodes and scores each as soon as it ends."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rl_config import Config
from rl_config.algorithm import algorithm_parts
from rl_controller import Trajectory
from rl_reward import RewardLoop, Sample, Score
from rl_rollout import Rollout, Sampler, SamplingParams, Task, derive_seed
from rl_trainer.data import Prompt
from rl_trainer.errors import TrainingError
from rl_trainer.order import prompt_indices, spare_indices
from rl_trainer.task import as_sample
from rl_trainer.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_PICTURES_AT_ONCE = 256
_FOR_REWARDS = ("messages", "reward", "metrics", "error", "environment", "tool_rewards")


@dataclass
class Episode:
    prompt: Prompt
    group: int
    rollout: Rollout
    score: Score
    kept: bool = True
    """False if its group was replaced, or has no baseline."""
    greedy_reward: float | None = None

    @property
    def trajectories(self) -> list[Trajectory]:
        return self.rollout.trajectories

    @property
    def tokens(self) -> int:
        return sum(len(trajectory.response_ids) for trajectory in self.trajectories)

    @property
    def truncated(self) -> bool:
        return any(trajectory.truncated for trajectory in self.trajectories)

    def record(self) -> dict[str, Any]:
        """Its line in a samples file."""
        record = {
            "group": self.group,
            "prompt": self.prompt.prompt,
            "completion": self.rollout.completion,
            "answer": self.prompt.example.answer,
            "reward": self.score.reward,
            "metrics": self.score.metrics,
            "tokens": self.tokens,
            "finish_reason": "error" if self.rollout.error else "length" if self.truncated else "stop",
            "error": self.score.error,
        }
        turns = {"messages": self.rollout.messages} if len(self.rollout.messages) > 1 else {}
        return record | turns | ({} if self.kept else {"kept": False})


class Collector:
    def __init__(self, config: Config, vocabulary: Vocabulary, sampler: Sampler, rewards: RewardLoop) -> None:
        self._config, self._agent, self._sampler, self._rewards = config, vocabulary.agent, sampler, rewards
        self._algorithm = algorithm_parts(config.algorithm)
        self._params = SamplingParams.of(config.rollout, vocabulary.tokenizer.eos_token_id)
        self._ahead: dict[int, asyncio.Task[list[Episode]]] = {}
        self._warned, self._sees = False, vocabulary.processor is not None

    async def for_training(self, prompts: Sequence[Prompt], step: int) -> list[Episode]:
        """The step's episodes. Call it when the sampler has the weights of the step before.

        Later steps start now if these weights are recent enough for them. A step's prompts depend only on its number,
        so a resume loses none of those that were in flight: it samples them again.
        """
        for later in range(step, min(step + self._algorithm.max_staleness, self._config.trainer.steps) + 1):
            if later not in self._ahead:
                self._ahead[later] = asyncio.create_task(self._step(prompts, later))
        return await self._ahead.pop(step)

    async def for_validation(self, prompts: Sequence[Prompt], step: int) -> list[Episode]:
        params = replace(self._params, temperature=self._config.trainer.eval_temperature)
        episodes, size = list[Episode](), _PICTURES_AT_ONCE if self._sees else max(len(prompts), 1)
        for first in range(0, len(prompts), size):
            episodes += await self._collect(prompts[first : first + size], 1, params, "validation", step, first)
            # The pixels of a whole data set may not fit in memory, and only a teacher looks at them again.
            for episode in episodes[first:] if self._sees and not self._algorithm.teacher else ():
                episode.prompt = replace(episode.prompt, media=None)
                episode.rollout.trajectories = [replace(own, media=None) for own in episode.trajectories]
        return self._checked(episodes, "validation")

    async def close(self) -> None:
        for task in self._ahead.values():
            task.cancel()
        await asyncio.gather(*self._ahead.values(), return_exceptions=True)
        await self._agent.aclose()

    async def _step(self, prompts: Sequence[Prompt], step: int) -> list[Episode]:
        config, size = self._config, self._config.trainer.prompts_per_step
        episodes = await self._groups([prompts[at] for at in prompt_indices(config, len(prompts), step)], step, 0)
        if not (rounds := int(self._algorithm.resample_rounds)):
            return episodes
        drawn = size
        while len(useful := _with_signal(episodes)) < size:
            if not rounds:
                raise TrainingError(
                    f"Step {step} needs {size} groups whose rewards differ, but in {drawn - len(useful)} of {drawn} "
                    "all samples got the same reward: the prompts are too easy or too hard for this model. Raise "
                    "algorithm.resample_rounds or rollout.samples_per_prompt, give partial credit, or train on what "
                    "there is with algorithm.resample_rounds=0."
                )
            # Half as many again as the share so far suggests, so that one more round is mostly enough.
            count = min(math.ceil(1.5 * (size - len(useful)) * drawn / max(len(useful), 0.1)), size)
            spares = [prompts[at] for at in spare_indices(config, len(prompts), step, drawn, count)]
            episodes += await self._groups(spares, step, drawn)
            drawn, rounds = drawn + count, rounds - 1
        chosen = set(useful[:size])
        return [replace(episode, kept=episode.kept and episode.group in chosen) for episode in episodes]

    async def _groups(self, prompts: list[Prompt], step: int, first: int) -> list[Episode]:
        occasion, samples = f"step {step}", self._config.rollout.samples_per_prompt
        # Rewards are told how many steps are finished, as TRL tells them.
        sampled = self._collect(prompts, samples, self._params, occasion, step - 1, first)
        if self._algorithm.advantage != "remax":
            return self._checked(await sampled, occasion)
        greedy = self._collect(prompts, 1, replace(self._params, temperature=0), occasion, step - 1, first)
        episodes, baselines = await asyncio.gather(sampled, greedy)
        rewards = {baseline.group: baseline.score.reward for baseline in self._checked(baselines, occasion)}
        own = (replace(e, greedy_reward=rewards[e.group], kept=rewards[e.group] is not None) for e in episodes)
        return self._checked(list(own), occasion)

    async def _collect(
        self, prompts: Sequence[Prompt], samples: int, params: SamplingParams, occasion: str, step: int, first: int = 0
    ) -> list[Episode]:
        """`first` is the number of the first group."""
        sampled: dict[int, tuple[Prompt, int, Rollout]] = {}

        async def sample(episode: int) -> Sample:
            prompt = prompts[(group := episode // samples) - first]
            seed = derive_seed(self._config.trainer.seed, occasion, episode)
            task = Task(prompt.prompt, prompt.ids, prompt.example.row, params, seed, group, episode, prompt.media)
            rollout = await self._agent.run(self._sampler, task)
            sampled[episode] = prompt, group, rollout
            own = {name: getattr(rollout, name) for name in _FOR_REWARDS}
            ids = [
                id for t in rollout.trajectories for id, mine in zip(t.response_ids, t.loss_mask, strict=True) if mine
            ]
            truncated = any(trajectory.truncated for trajectory in rollout.trajectories)
            return as_sample(
                prompt.example, rollout.completion, ids, group, text=prompt.text, truncated=truncated, **own
            )

        numbers = range(first * samples, (first + len(prompts)) * samples)
        scores = await self._rewards.score(
            list(map(sample, numbers)), step=step, total_steps=self._config.trainer.steps
        )
        return [Episode(*sampled[number], score) for number, score in zip(numbers, scores, strict=True)]

    def _checked(self, episodes: list[Episode], occasion: str) -> list[Episode]:
        errors = [episode.score.error for episode in episodes if episode.score.reward is None]
        if len(errors) == len(episodes):
            raise TrainingError(f"None of the {len(episodes)} samples of {occasion} got a reward. {errors[0]}")
        if errors and not self._warned:
            self._warned = True
            summary = f"{len(errors)} of {len(episodes)} samples of {occasion} got no reward, and are left out."
            log.warning("%s From here on such samples are only counted. %s", summary, errors[0])
        return episodes


def _with_signal(episodes: list[Episode]) -> list[int]:
    """The groups whose rewards are not all equal."""
    rewards = defaultdict(set)
    for episode in episodes:
        if episode.kept and episode.score.reward is not None:
            rewards[episode.group].add(episode.score.reward)
    return [group for group, own in rewards.items() if len(own) > 1]
