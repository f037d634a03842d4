"""Which models a config calls for, besides the policy."""

from rl_config.algorithm import OFFLINE
from rl_config.schema import Config


def is_offline(config: Config) -> bool:
    """Whether the data holds the responses, as for SFT and DPO."""
    return config.algorithm.name in OFFLINE


def has_sampler(config: Config) -> bool:
    """Whether the run samples. One that doesn't has no rewards either."""
    return config.trainer.mode != "train_only" and not is_offline(config)


def has_reference(config: Config) -> bool:
    """Whether the run scores with the initial model."""
    algorithm = config.algorithm
    return bool(algorithm.kl_coef) or algorithm.name == "dpo" or algorithm.reference
