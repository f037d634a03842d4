"""Rules that go beyond one value's type and bounds."""

from typing import Any

from rl_config.errors import ConfigError
from rl_config.keys import lookup, settings_of, walk
from rl_config.schema import Config, FsdpOptions, LocalSamplerOptions, ParallelConfig
from rl_config.values import parse_options, show

_BACKENDS = "rl_engines.backends"

# Settings that this version can't honour, each with the values that ask for nothing.
UNAVAILABLE: dict[str, tuple[Any, ...]] = {
    "model.lora.rank": (0,),
    "reward.models": ([],),
    "rollout.devices": (None, 0, 1),
    "rollout.urls": ([],),
    "rollout.tools": ([],),
    "rollout.max_turns": (8,),
    "algorithm.max_staleness": (0,),
    "algorithm.teacher": (None,),
    "actor.devices": (1,),
    **{f"{role}.parallel.{name}": (1,) for role in ("rollout", "actor") for name in settings_of(ParallelConfig)},
    "critic.warmup_steps": (0,),
    "cluster.address": (None,),
    "cluster.devices_per_node": (None, 1),
    "cluster.colocate": (True,),
    "trainer.replay": (None,),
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
    if config.algorithm.name == "grpo" and config.rollout.samples_per_prompt == 1:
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
    parse_options(LocalSamplerOptions, config.rollout.options, "rollout.options")
    if config.actor.backend == "fsdp":
        parse_options(FsdpOptions, config.actor.options, "actor.options")
    else:
        _check_installed(config.actor.backend)


def _check_installed(backend: str) -> None:
    from importlib.metadata import entry_points  # Slow to import, and only other packages' backends need it.

    installed = sorted({"fsdp", *entry_points(group=_BACKENDS).names})
    if backend not in installed:
        raise ConfigError(
            f"actor.backend={backend} is not available. Installed backends: {', '.join(installed)}. "
            f"A package adds one through the entry point group {_BACKENDS}."
        )
