"""Samples episodes and scores each as soon as it ends."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rl_config import algorithm_parts
from rl_reward import Replicas, RewardLoop, Sample, Score
from rl_rollout import Rollout, Sampler, SamplingParams, Task, derive_seed
from rl_trainer.data import Prompt
from rl_trainer.data.order import Cursor
from rl_trainer.data.rendering import PromptMaker
from rl_trainer.data.task import episode_sample
from rl_trainer.rounding import differ
from rl_trainer.run.folder import samples_file
from rl_trainer.sampling.agents import SourceAgents
from rl_trainer.sampling.episodes import Episode
from rl_trainer.sampling.failures import FirstErrors, UnusableSamples, settle, stop_cause

_PICTURES_AT_ONCE = 256


@dataclass(frozen=True)
class _Occasion:
    """A step or a validation. Rewards are told how many steps and epochs are finished, as TRL tells them."""

    name: str
    finished_steps: int
    epoch: float


class Collector:
    def __init__(self, maker: PromptMaker, sampler: Sampler, rewards: RewardLoop, reward_models: Replicas) -> None:
        config, vocabulary = maker.config, maker.vocabulary
        self._config, self._agents, self._sampler, self._rewards = config, SourceAgents(maker), sampler, rewards
        self._reward_models = reward_models
        self._algorithm, self._tokenizer = algorithm_parts(config.algorithm), vocabulary.tokenizer
        params = SamplingParams.of(config.rollout, vocabulary.tokenizer.eos_token_id)
        self._params = replace(params, routes=self._algorithm.routing_replay == "sampler")
        self._ahead: dict[int, asyncio.Task[tuple[list[int], list[Episode]]]] = {}
        self._first_errors, self._is_multimodal = FirstErrors(), vocabulary.processor is not None

    async def for_training(self, prompts: Sequence[Prompt], cursor: Cursor, step: int) -> list[Episode]:
        """The step's episodes. Call it when the sampler has the weights of the step before.

        Later steps start now if these weights are recent enough for them. A resume samples their prompts again.
        """
        for skipped in [earlier for earlier in self._ahead if earlier < step]:
            self._ahead.pop(skipped).cancel()
        for later in range(step, step + self._algorithm.max_staleness + 1):
            # Also beyond the last step, so that a run that is made longer draws what a longer run would have.
            indices = cursor.take(later)
            if later not in self._ahead and later <= self._config.trainer.steps:
                self._ahead[later] = asyncio.create_task(self._step(prompts, cursor, indices, later))
        indices, episodes = await self._ahead.pop(step)
        rewards = defaultdict(list)
        for episode in episodes:
            if episode.score.reward is not None:
                rewards[episode.group].append(episode.score.reward)
        cursor.record(step, [(indices[group], members) for group, members in rewards.items()])
        return episodes

    async def for_prompts(
        self, prompts: Sequence[Prompt], samples: int, step: int, name: str, score: bool
    ) -> list[Episode]:
        """A group for each prompt that a loop has made. Without `score`, all are unscored."""
        occasion = _Occasion(name, max(step - 1, 0), 0.0)
        episodes = await self._collect(prompts, samples, self._params, occasion, 0, score)
        return self._settled(episodes, step) if score else episodes

    async def for_validation(self, prompts: Sequence[Prompt], step: int, epoch: float) -> list[Episode]:
        """One episode for each prompt. A failed one is ranked against those of all prompts."""
        episodes = settle(await self.for_evaluation(prompts, 1, step, epoch), by_group=False)
        if cause := stop_cause(episodes, "validation"):
            raise self._unusable(cause, "validation", step, episodes)
        self._first_errors.show(episodes, "validation")
        return episodes

    async def for_evaluation(
        self, prompts: Sequence[Prompt], samples: int, step: int = 0, epoch: float = 0.0
    ) -> list[Episode]:
        """A group of `samples` for each prompt, in order. Failed ones have no reward yet."""
        params = replace(self._params, temperature=self._config.trainer.eval_temperature, routes=False)
        occasion = _Occasion("validation", step, epoch)
        size = max(_PICTURES_AT_ONCE // samples if self._is_multimodal else len(prompts), 1)
        episodes: list[Episode] = []
        for first in range(0, len(prompts), size):
            part = await self._collect(prompts[first : first + size], samples, params, occasion, first)
            # The pixels of a whole data set may not fit in memory, and only a teacher looks at them again.
            if self._is_multimodal and not self._algorithm.teacher:
                for episode in part:
                    episode.prompt = replace(episode.prompt, media=None)
                    for trajectory in episode.trajectories:
                        trajectory.media = None
            episodes += part
        return episodes

    async def close(self) -> None:
        for task in self._ahead.values():
            task.cancel()
        await asyncio.gather(*self._ahead.values(), return_exceptions=True)
        await self._agents.aclose()

    async def _step(
        self, prompts: Sequence[Prompt], cursor: Cursor, indices: list[int], step: int
    ) -> tuple[list[int], list[Episode]]:
        """The index of each group's prompt, replacements included, and the episodes."""
        chosen, size = [prompts[index] for index in indices], len(indices)
        occasion = _Occasion(f"step {step}", step - 1, cursor.epoch(step))
        episodes = self._settled(await self._groups(chosen, occasion, 0), step)
        if not (rounds := int(self._algorithm.resample_rounds)):
            return indices, episodes
        drawn = size
        while len(useful := _with_signal(episodes)) < size:
            if not rounds:
                cause = (
                    f"Step {step} needs {size} groups whose rewards differ, but in {drawn - len(useful)} of {drawn} "
                    "all samples got the same reward: the prompts are too easy or too hard for this model. Raise "
                    "algorithm.resample_rounds or rollout.samples_per_prompt, give partial credit, or train on what "
                    "there is with algorithm.resample_rounds=0."
                )
                raise self._unusable(cause, "samples", step, episodes)
            # Half as many again as the share so far suggests, so that one more round is mostly enough.
            count = min(math.ceil(1.5 * (size - len(useful)) * drawn / max(len(useful), 0.1)), size)
            indices = indices + cursor.spares(step, drawn, count)
            spares = [prompts[index] for index in indices[drawn:]]
            episodes = self._settled(episodes + await self._groups(spares, occasion, drawn), step)
            drawn, rounds = drawn + count, rounds - 1
        kept = set(useful[:size])
        return indices, [replace(episode, kept=episode.kept and episode.group in kept) for episode in episodes]

    async def _groups(self, prompts: list[Prompt], occasion: _Occasion, first: int) -> list[Episode]:
        sampled = self._collect(prompts, self._config.rollout.samples_per_prompt, self._params, occasion, first)
        if self._algorithm.advantage != "remax":
            return await sampled
        greedy = self._collect(prompts, 1, replace(self._params, temperature=0, routes=False), occasion, first)
        episodes, baselines = await asyncio.gather(sampled, greedy)
        if all(baseline.unscored for baseline in baselines) and any(episode.scored for episode in episodes):
            step = occasion.finished_steps + 1
            cause = f"No greedy sample of step {step} got a reward, so there is no baseline. {baselines[0].score.error}"
            raise self._unusable(cause, "samples", step, baselines)
        of_group = {baseline.group: baseline for baseline in baselines}
        return [replace(e, greedy=of_group[e.group].score, kept=not of_group[e.group].unscored) for e in episodes]

    async def _collect(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        params: SamplingParams,
        occasion: _Occasion,
        first: int,
        score: bool = True,
    ) -> list[Episode]:
        """`first` is the number of the first group."""
        sampled: dict[int, tuple[Prompt, int, Rollout]] = {}
        copied = self._rewards.reads_environments

        async def sample(episode: int) -> Sample:
            group = episode // samples
            prompt, seed = prompts[group - first], derive_seed(self._config.trainer.seed, occasion.name, episode)
            row = prompt.example.columns
            task = Task(prompt.prompt, prompt.ids, row, params, seed, group, episode, prompt.media, copied)
            rollout = await self._agents.run(prompt.example.source_name, self._sampler, task)
            sampled[episode] = prompt, group, rollout
            return episode_sample(prompt, rollout, group, self._tokenizer, params.stop)

        numbers = range(first * samples, (first + len(prompts)) * samples)
        if not score:
            await asyncio.gather(*map(sample, numbers))
            return [Episode(*sampled[number], Score(None, error=sampled[number][2].error)) for number in numbers]
        scores = await self._rewards.score(
            list(map(sample, numbers)),
            step=occasion.finished_steps,
            total_steps=self._config.trainer.steps,
            epoch=occasion.epoch,
            replicas=self._reward_models,
        )
        return [Episode(*sampled[number], result) for number, result in zip(numbers, scores, strict=True)]

    def _settled(self, episodes: list[Episode], step: int) -> list[Episode]:
        """A step's episodes so far, with a reward for each failed one. It raises if they can't be trained on."""
        episodes = settle(episodes, by_group=True)
        if cause := stop_cause(episodes, f"step {step}"):
            raise self._unusable(cause, "samples", step, episodes)
        self._first_errors.show(episodes, f"step {step}")
        return episodes

    def _unusable(self, cause: str, kind: str, step: int, episodes: list[Episode]) -> UnusableSamples:
        file = samples_file(Path(str(self._config.trainer.output_dir)), kind, step)
        return UnusableSamples(f"{cause.rstrip()}\nThe samples are in {file}.", kind, step, episodes)


def _with_signal(episodes: list[Episode]) -> list[int]:
    """The groups in which the episodes that can be trained on have different rewards."""
    rewards = defaultdict(list)
    for episode in episodes:
        if episode.kept and episode.trajectories and episode.score.reward is not None:
            rewards[episode.group].append(episode.score.reward)
    return [group for group, members in rewards.items() if differ(members)]
