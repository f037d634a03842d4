"""Checks before the start: of the libraries that a run needs, and of the models that read the policy's ids."""

import os
import sys
from dataclasses import replace

from rl_config import (
    Config,
    ConfigError,
    ModelConfig,
    has_sampler,
    is_offline,
    renaming,
    sampler_of,
    sampler_on,
    with_sampler,
)
from rl_trainer.data.task import require_model
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.planning.placement import place
from rl_trainer.planning.requirements import check_requirements
from rl_trainer.planning.trained import trained_models


def runnable(config: Config) -> Config:
    """Refuses a config that can't run here. In the result, `rollout.backend=auto` is settled."""
    require_model(config)
    check_requirements(config)
    if not has_sampler(config):
        return config
    return with_sampler(config, _sampler_where_it_runs(config))


def _sampler_where_it_runs(config: Config) -> str:
    """A cluster is asked if its kind of device decides, since its head often has no GPU."""
    cluster = config.cluster
    depends = cluster.device == "auto" and sampler_on(config, cuda=True) != sampler_on(config, cuda=False)
    connected = (imported := sys.modules.get("ray")) and imported.is_initialized()
    address = cluster.address or os.environ.get("RAY_ADDRESS") or "local"
    uses_ray = not place(config).inline
    if not (depends and uses_ray and (connected or address != "local")):
        return sampler_of(config).backend
    from rl_controller.ray import start_ray

    try:
        with start_ray(cluster.address) as ray:
            return sampler_on(config, cuda=any(node.gpus for node in ray.nodes))
    except ConfigError as error:
        raise ConfigError(f"With cluster.address={cluster.address}: {error}") from error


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
