"""Scores samples with `reward.models`."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext

from rl_config import RewardConfig
from rl_reward.models.local import LocalModel
from rl_reward.models.readers import ClassifierReader, JudgeReader
from rl_reward.records import Sample, Score
from rl_reward.served import Served
from rl_reward.tasks import together


class RewardModels:
    """A reward loop's models. Construction reads their configurations and tokenizers, and no weights."""

    def __init__(self, config: RewardConfig) -> None:
        self._configs = config.models
        self._readers = [
            (JudgeReader if model.judge.prompt else ClassifierReader)(model, f"reward.models.{index}")
            for index, model in enumerate(config.models)
        ]
        self._local: dict[int, LocalModel] = {}
        self._lock = threading.Lock()

    def local(self, index: int) -> Served:
        """The model in this process. The first call loads it."""
        with self._lock:
            if index not in self._local:
                self._local[index] = LocalModel(self._configs[index], f"reward.models.{index}")
            return self._local[index]

    async def score(self, index: int, served: Served, samples: Sequence[Sample]) -> list[Score]:
        reader = self._readers[index]

        async def one(sample: Sample) -> Score:
            if isinstance(reader, JudgeReader):
                return await reader.score(sample, served.generate)
            return await reader.score(sample, served.classify)

        async with served.turn() if served.shared else nullcontext():
            return await together(*map(one, samples))

    def close(self) -> None:
        while self._local:
            self._local.popitem()[1].close()


def check_models(config: RewardConfig) -> None:
    """Raises `ConfigError` for whatever the models' configurations and tokenizers show. It loads no weights."""
    RewardModels(config)
