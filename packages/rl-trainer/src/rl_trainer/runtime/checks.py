"""Checks before the start: of the libraries that a run needs, and of the models that read the policy's ids."""

from dataclasses import replace

from rl_config import (
    Config,
    ConfigError,
    ModelConfig,
    has_sampler,
    is_offline,
    renaming,
    sampler_of,
    with_values,
)
from rl_trainer.data.task import require_model
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.planning.requirements import check_requirements
from rl_trainer.planning.trained import trained_models


def runnable(config: Config) -> Config:
    """Refuses a config that can't run here. In the result, `rollout.backend=auto` is settled."""
    require_model(config)
    check_requirements(config)
    if not has_sampler(config):
        return config
    return with_values(config, {"rollout.backend": sampler_of(config).backend})


def refuse_offline(config: Config, command: str) -> None:
    """For a command that runs the rewards."""
    if is_offline(config):
        raise ConfigError(
            f"`{command}` runs rewards, and a config with algorithm.name={config.algorithm.name} has none. Use a "
            "config for RL, with the trained model as model.path. The run's own val/loss is in its metrics.jsonl."
        )


def check_readers(policy: Vocabulary) -> None:
    """A critic and a teacher read the policy's token ids, which must mean the same to them, and fit."""
    for reader in trained_models(policy.config):
        _check_reader(policy, reader.model, reader.key)


def _check_reader(policy: Vocabulary, model: ModelConfig, key: str) -> None:
    if model.processor != policy.config.model.processor:
        raise ConfigError("critic.model.processor can't be set: the critic gets the pictures as the policy does.")
    if model.path == policy.config.model.path:
        return
    with renaming(key):
        reader = Vocabulary.load(replace(policy.config, model=model))
    if reader.checksum != policy.checksum:
        raise ConfigError(f"{key}: {model.path} has another vocabulary than {policy.config.model.path}.")
    if policy.processor and policy.processor.form != (reader.processor and reader.processor.form):
        raise ConfigError(
            f"{key}: {model.path} doesn't take pictures in the form that {policy.config.model.path} does."
        )
    longest = policy.config.data.max_prompt_tokens + policy.config.rollout.max_new_tokens
    if (reader.context_length or longest) < min(longest, policy.context_length or longest):
        raise ConfigError(
            f"{key}: {model.path} reads at most {reader.context_length} tokens, but "
            f"data.max_prompt_tokens and rollout.max_new_tokens add up to {longest}."
        )
