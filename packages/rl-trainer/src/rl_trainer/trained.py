"""The models that a run puts into training engines."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rl_config import Config, ConfigError, EngineConfig, ModelConfig, critic_settings


@dataclass(frozen=True)
class TrainedModel:
    role: str
    model_type: str
    model: ModelConfig
    engine: EngineConfig
    trainable: bool = True


def trained_models(config: Config) -> list[TrainedModel]:
    """The actor first. The reference is always the initial model, and there is none without a KL term."""
    if config.trainer.mode == "rollout_only":
        return []
    models = [TrainedModel("actor", "language_model", config.model, config.actor)]
    if config.algorithm.kl_coef:
        models.append(TrainedModel("reference", "language_model", config.model, config.actor, trainable=False))
    if config.algorithm.name == "ppo":
        models.append(TrainedModel("critic", "value_model", *critic_settings(config)))
    return models


def by_process(models: list[TrainedModel]) -> list[list[str]]:
    """The roles in each process on a device. Only equal layouts share one: Megatron's and VeOmni's state is global."""
    roles: dict[str, list[str]] = {}
    for model in models:
        layout = model.engine.backend, model.engine.parallel, sorted(model.engine.options.items())
        roles.setdefault(repr(layout), []).append(model.role)
    return list(roles.values())


@contextlib.contextmanager
def critic_keys() -> Iterator[None]:
    """What loads a model speaks of `model.path`. Inside, that means the critic's."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(
            re.sub(r"(?<![\w./])model\.(?=path|trust_remote_code)", "critic.model.", str(error))
        ) from error
