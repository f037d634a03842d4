"""Samples responses and scores each as soon as it ends."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from rl_config import Config
from rl_controller import Trajectory
from rl_reward import RewardLoop, Sample, Score
from rl_rollout import Request, Sampler, SamplingParams, derive_seed, single_turn
from rl_trainer.data import Prompt
from rl_trainer.errors import TrainingError
from rl_trainer.order import prompt_indices
from rl_trainer.task import Vocabulary, as_sample

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    trajectory: Trajectory
    completion: str
    score: Score

    def record(self) -> dict[str, Any]:
        """Its line in a samples file."""
        return {
            "group": self.trajectory.group_id,
            "prompt": self.prompt.prompt,
            "completion": self.completion,
            "answer": self.prompt.example.answer,
            "reward": self.score.reward,
            "metrics": self.score.metrics,
            "tokens": len(self.trajectory.response_ids),
            "finish_reason": self.trajectory.finish_reason,
            "error": self.score.error,
        }


class Collector:
    """`check` is called before and during sampling, which it can end by raising."""

    def __init__(
        self, config: Config, vocabulary: Vocabulary, sampler: Sampler, rewards: RewardLoop, check: Callable[[], None]
    ) -> None:
        self._config, self._vocabulary, self._sampler, self._rewards = config, vocabulary, sampler, rewards
        self._params = SamplingParams.of(config.rollout, vocabulary.tokenizer.eos_token_id)
        self._check, self._warned = check, False

    def for_training(self, prompts: Sequence[Prompt], step: int) -> list[Episode]:
        """The step's share of `prompts`, sampled."""
        chosen = [prompts[index] for index in prompt_indices(self._config, len(prompts), step)]
        samples = self._config.rollout.samples_per_prompt
        # Rewards are told how many steps are finished, as TRL tells them.
        return self._collect(chosen, samples, self._params, f"step {step}", finished_steps=step - 1)

    def for_validation(self, prompts: Sequence[Prompt], step: int) -> list[Episode]:
        params = dataclasses.replace(self._params, temperature=self._config.trainer.eval_temperature)
        return self._collect(prompts, 1, params, "validation", finished_steps=step)

    def _collect(
        self, prompts: Sequence[Prompt], samples: int, params: SamplingParams, occasion: str, finished_steps: int
    ) -> list[Episode]:
        sampled: dict[int, tuple[Prompt, Trajectory, str]] = {}

        async def sample(episode: int) -> Sample:
            group = episode // samples
            prompt = prompts[group]
            request = Request(prompt.ids, params, derive_seed(self._config.trainer.seed, occasion, episode))
            row = prompt.example.row
            trajectory = await single_turn(self._sampler, request, group_id=group, episode_id=episode, row=row)
            completion = self._vocabulary.decode(trajectory.response_ids)
            sampled[episode] = prompt, trajectory, completion
            return as_sample(prompt.example, completion, trajectory.response_ids, group)

        self._check()
        pending = [sample(episode) for episode in range(len(prompts) * samples)]
        scoring = self._rewards.score(pending, step=finished_steps, total_steps=self._config.trainer.steps)
        scores = _run(scoring, self._check)
        errors = [score.error for score in scores if score.reward is None]
        if len(errors) == len(scores):
            raise TrainingError(f"None of the {len(scores)} samples of {occasion} got a reward. {errors[0]}")
        if errors and not self._warned:
            self._warned = True
            summary = f"{len(errors)} of {len(scores)} samples of {occasion} got no reward, and are left out."
            log.warning("%s From here on such samples are only counted. %s", summary, errors[0])
        return [Episode(*sampled[episode], score) for episode, score in enumerate(scores)]


def _run[T](work: Coroutine[Any, Any, T], check: Callable[[], None]) -> T:
    """Runs `work` on this thread, or on another where this one already has an event loop, as in a notebook."""

    async def watch() -> T:
        task = asyncio.create_task(work)
        while (await asyncio.wait([task], timeout=0.2))[1]:
            check()
        return task.result()

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, watch()).result()
    return asyncio.run(watch())
