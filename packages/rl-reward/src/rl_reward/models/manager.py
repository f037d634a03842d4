"""Scores samples with the replicas of `reward.models`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Protocol

from rl_config import RewardConfig
from rl_reward.models.readers import ClassifierReader, JudgeReader
from rl_reward.records import Sample, Score
from rl_reward.tasks import together


class Served(Protocol):
    """One reward model's replicas. What they raise is a failure of the run."""

    @property
    def shared(self) -> bool:
        """Whether they take turns on devices that other roles use."""

    async def classify(self, ids: list[int]) -> list[float]:
        """The raw logits."""

    async def generate(self, ids: list[int], max_new_tokens: int) -> list[int]:
        """The greedy continuation, with its stop id."""

    def turn(self) -> AbstractAsyncContextManager[Any]:
        """Shared replicas are used only inside. Concurrent `score` calls may ask for a turn at the same time."""


class RewardModelManager:
    """For `RewardLoop.attach`. `replicas(index)` is called once for each of `config.models`."""

    def __init__(self, config: RewardConfig, replicas: Callable[[int], Served]) -> None:
        self._readers = _readers(config)
        self._served = [replicas(index) for index in range(len(config.models))]

    def is_shared(self, index: int) -> bool:
        return self._served[index].shared

    async def score(self, index: int, samples: Sequence[Sample]) -> list[Score]:
        reader, served = self._readers[index], self._served[index]

        async def one(sample: Sample) -> Score:
            if isinstance(reader, JudgeReader):
                return await reader.score(sample, served.generate)
            return await reader.score(sample, served.classify)

        async with served.turn() if served.shared else nullcontext():
            return await together(*map(one, samples))


def check_models(config: RewardConfig) -> None:
    """Raises `ConfigError` for whatever the models' configurations and tokenizers show. It loads no weights."""
    _readers(config)


def _readers(config: RewardConfig) -> list[ClassifierReader | JudgeReader]:
    return [
        (JudgeReader if model.judge.prompt else ClassifierReader)(model, f"reward.models.{index}")
        for index, model in enumerate(config.models)
    ]
