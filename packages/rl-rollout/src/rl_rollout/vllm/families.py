"""Where vLLM and transformers would compute different models from one configuration."""

from collections.abc import Mapping
from typing import Any

from rl_config import ConfigError, Serving
from rl_controller.models import family_of, published_config


def implied_settings(serving: Serving) -> Mapping[str, Any]:
    """What vLLM must be told besides the configuration. It refuses a model for which no setting would do."""
    config = published_config(serving.model)
    family = family_of(config)
    for name, value in family.vllm_assumes.items():
        if (actual := getattr(config, name, value)) != value:
            raise ConfigError(
                f"{serving.key}.backend=vllm: {serving.model.path} has {name}={actual}, which vLLM would take for "
                f"{value}. Use {serving.key}.backend=local."
            )
    return family.vllm_reads
