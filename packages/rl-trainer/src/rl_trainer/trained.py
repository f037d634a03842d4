"""The models that a run puts into training engines."""

from dataclasses import dataclass

from rl_config import Config, EngineConfig, ModelConfig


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
    return models
