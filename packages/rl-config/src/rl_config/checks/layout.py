"""The rules for a training layout that hold on every engine."""

import math

from rl_config.errors import ConfigError
from rl_config.sections.engine import EngineConfig


def data_size(config: EngineConfig) -> int:
    """The number of shares into which a batch is divided."""
    return config.devices // (config.parallel.tensor * config.parallel.pipeline * config.parallel.sequence)


def check_layout(config: EngineConfig, key: str) -> None:
    sizes = {name: getattr(config.parallel, name) for name in ("tensor", "pipeline", "sequence")}
    if config.devices % math.prod(sizes.values()):
        product = " times ".join(f"{key}.parallel.{name}={size}" for name, size in sizes.items() if size > 1)
        raise ConfigError(f"{product} must divide {key}.devices={config.devices}.")
    if config.parallel.data != 1:
        raise ConfigError(
            f"{key}.parallel.data={config.parallel.data} can't be set: in training it follows from {key}.devices."
        )
    if config.micro_batch_size is not None and config.micro_batch_size < data_size(config):
        raise ConfigError(
            f"{key}.micro_batch_size={config.micro_batch_size} counts the sequences on all devices, so it must be at "
            f"least the data-parallel size, which is {data_size(config)} with {key}.devices={config.devices}."
        )
    if config.micro_batch_size is not None and config.max_tokens_per_micro_batch is not None:
        raise ConfigError(
            f"Set only one of {key}.micro_batch_size={config.micro_batch_size} and "
            f"{key}.max_tokens_per_micro_batch={config.max_tokens_per_micro_batch}, and the other to null."
        )
