"""The models that a run puts into training engines."""

from dataclasses import dataclass

from rl_config import Config, EngineConfig, ModelConfig, critic_settings, has_critic, has_reference


@dataclass(frozen=True)
class TrainedModel:
    role: str
    model_type: str
    model: ModelConfig
    engine: EngineConfig
    trainable: bool = True

    @property
    def key(self) -> str:
        """The setting that names it."""
        return {"critic": "critic.model.path", "teacher": "algorithm.teacher"}.get(self.role, "model.path")


def trained_models(config: Config) -> list[TrainedModel]:
    """The actor first. The reference is the initial model. With LoRA the actor serves as that too."""
    if config.trainer.mode == "rollout_only":
        return []
    models = [TrainedModel("actor", "language_model", config.model, config.actor)]
    if has_reference(config) and not config.model.lora.rank:
        models.append(TrainedModel("reference", "language_model", config.model, config.actor, trainable=False))
    if config.algorithm.teacher:
        teacher = ModelConfig(
            path=config.algorithm.teacher,
            dtype=config.model.dtype,
            trust_remote_code=config.algorithm.teacher_trust_remote_code,
            processor=config.model.processor,
        )
        models.append(TrainedModel("teacher", "language_model", teacher, config.actor, trainable=False))
    if has_critic(config):
        models.append(TrainedModel("critic", "value_model", *critic_settings(config)))
    return models


def by_process(models: list[TrainedModel]) -> list[list[str]]:
    """The roles in each process on a device. Only equal layouts share one: Megatron's and VeOmni's state is global."""
    roles: dict[str, list[str]] = {}
    for model in models:
        layout = model.engine.backend, model.engine.parallel, sorted(model.engine.options.items())
        roles.setdefault(repr(layout), []).append(model.role)
    return list(roles.values())
