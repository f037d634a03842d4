"""Rules that go beyond one value's type and bounds."""

from typing import Any

from rl_config.backends import BACKENDS
from rl_config.critic import critic_settings
from rl_config.errors import ConfigError
from rl_config.keys import lookup, walk
from rl_config.layout import check_layout
from rl_config.schema import Config, EngineConfig, LocalSamplerOptions, RolloutConfig
from rl_config.values import parse_options, show

_ENTRY_POINTS = "rl_engines.backends"

_PPO_KEYS = ("algorithm.gamma", "algorithm.gae_lambda", "algorithm.whiten_advantages", "algorithm.value_clip")

# Settings that this version can't honour, each with the values that ask for nothing.
UNAVAILABLE: dict[str, tuple[Any, ...]] = {
    "model.lora.rank": (0,),
    "reward.models": ([],),
    "rollout.tools": ([],),
    "rollout.max_turns": (8,),
    "algorithm.max_staleness": (0,),
    "algorithm.teacher": (None,),
}


def require(config: Config, *keys: str) -> None:
    """Raises a `ConfigError` for the first of these dotted keys that is null or empty."""
    for key in keys:
        if lookup(config, key) in (None, "", [], {}):
            raise ConfigError(f"{key} is required. {dict(walk())[key].help}")


def check(config: Config) -> None:
    for key, allowed in UNAVAILABLE.items():
        if (value := lookup(config, key)) not in allowed:
            only = " or ".join(map(show, allowed))
            raise ConfigError(f"{key}={show(value)} is not available in this version; only {only} is.")
    trainer = config.trainer
    if trainer.replay and trainer.mode != "train_only":
        raise ConfigError(f"trainer.replay is only for trainer.mode=train_only, not {trainer.mode}.")
    if config.algorithm.name == "grpo" and config.rollout.samples_per_prompt == 1 and trainer.mode != "rollout_only":
        raise ConfigError(
            "algorithm.name=grpo compares the samples of one prompt, so it learns nothing with "
            "rollout.samples_per_prompt=1. Use at least 2."
        )
    updates, prompts = config.algorithm.updates_per_step, config.trainer.prompts_per_step
    if prompts % updates:
        raise ConfigError(
            f"algorithm.updates_per_step={updates} must divide trainer.prompts_per_step={prompts}, "
            "so that each update has the same number of prompts."
        )
    _check_rollout(config.rollout, config.actor.devices)
    _check_engine(config.actor, "actor")
    _check_algorithm(config)


def _check_algorithm(config: Config) -> None:
    algorithm = config.algorithm
    if algorithm.kl_target and not (algorithm.kl_in == "reward" and algorithm.kl_coef):
        raise ConfigError(
            "algorithm.kl_target needs algorithm.kl_in=reward, and an algorithm.kl_coef above 0 to start from."
        )
    if algorithm.name != "ppo":
        for key, setting in walk():
            if (key.startswith("critic.") or key in _PPO_KEYS) and lookup(config, key) != setting.default():
                remedy = " Remove it, or pass critic=null." if key.startswith("critic.") else ""
                raise ConfigError(f"{key} is only for algorithm.name=ppo, not {algorithm.name}.{remedy}")
        return
    model, critic = critic_settings(config)
    if not model.path and config.model.path:
        raise ConfigError("critic.model.path is empty. Leave it out to start the critic from model.path.")
    if model.lora.rank:
        raise ConfigError(f"critic.model.lora.rank={model.lora.rank} is not available in this version; only 0 is.")
    if critic.devices != config.actor.devices:
        raise ConfigError(
            f"critic.devices={critic.devices} must equal actor.devices={config.actor.devices}, which it shares."
        )
    _check_engine(critic, "critic")


def _check_rollout(rollout: RolloutConfig, actor_devices: int) -> None:
    parallel, external = rollout.parallel, rollout.backend == "external"
    if rollout.urls and not external:
        raise ConfigError(f"rollout.urls is only for rollout.backend=external, not {rollout.backend}.")
    devices, each = rollout.devices or actor_devices, parallel.tensor * parallel.pipeline * parallel.data
    if devices % each and not external:
        raise ConfigError(
            f"{'rollout' if rollout.devices else 'actor'}.devices={devices} doesn't divide into replicas of {each}: "
            f"rollout.parallel.tensor={parallel.tensor} x rollout.parallel.pipeline={parallel.pipeline} "
            f"x rollout.parallel.data={parallel.data}."
        )
    if not external:
        for name, size in vars(parallel).items():
            if size > 1:
                raise ConfigError(
                    f"rollout.parallel.{name}={size}: the local sampler runs each replica on one device. "
                    "For more replicas, raise rollout.devices."
                )
        parse_options(LocalSamplerOptions, rollout.options, "rollout.options")


def _check_engine(engine: EngineConfig, key: str) -> None:
    check_layout(engine, key)
    if engine.backend in BACKENDS:
        parse_options(BACKENDS[engine.backend].options, engine.options, f"{key}.options")
    else:
        _check_installed(engine.backend, key)


def _check_installed(backend: str, key: str) -> None:
    from importlib.metadata import entry_points  # Slow to import, and only other packages' backends need it.

    installed = sorted({*BACKENDS, *entry_points(group=_ENTRY_POINTS).names})
    if backend not in installed:
        raise ConfigError(
            f"{key}.backend={backend} is not available. Installed backends: {', '.join(installed)}. "
            f"A package adds one through the entry point group {_ENTRY_POINTS}."
        )
