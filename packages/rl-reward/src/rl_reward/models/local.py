"""Serves a reward model in this process, for a loop that is given no replicas."""

from contextlib import AbstractAsyncContextManager, nullcontext

from rl_config import ConfigError, ModelConfig, ParallelConfig, RewardModelConfig
from rl_config.support.event_loop import LoopThread
from rl_controller.models import Device
from rl_reward.models.classifier import Classifier
from rl_reward.models.writer import Writer

_JUDGED_AT_ONCE = 16


class LocalModel:
    """A `Served` on one device. It computes on a thread of its own, so any event loop may call it."""

    shared = False

    def __init__(self, config: RewardModelConfig, key: str) -> None:
        _refuse_layout(config, key)
        model = ModelConfig(path=config.path, dtype=config.dtype, trust_remote_code=config.trust_remote_code)
        if config.judge.prompt:
            self._writer = Writer(model, Device.select(), key, config.options.get("max_sequences") or _JUDGED_AT_ONCE)
        else:
            self._classifier = Classifier(model, Device.select(), key)
        self._thread = LoopThread("rl-reward-model")

    async def classify(self, ids: list[int]) -> list[float]:
        return await self._thread.run(self._classifier.classify(ids))

    async def generate(self, ids: list[int], max_new_tokens: int) -> list[int]:
        return await self._thread.run(self._writer.generate(ids, max_new_tokens))

    def turn(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        self._thread.close()


def _refuse_layout(config: RewardModelConfig, key: str) -> None:
    refused = [f"options.{name}" for name in config.options if name not in ("max_model_len", "max_sequences")]
    if config.backend not in ("auto", "local"):
        refused.append("backend")
    if config.devices:
        refused.append("devices")
    if config.parallel != ParallelConfig():
        refused.append("parallel")
    if refused:
        raise ConfigError(
            f"{key}.{refused[0]} can't apply: by itself a RewardLoop serves a model in this process, on one device. "
            "Remove the setting, or pass `replicas` to `score`."
        )
