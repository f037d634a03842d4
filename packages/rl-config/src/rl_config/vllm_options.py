"""`options` of the `vllm` backend, as far as they can be checked without importing it."""

from collections.abc import Mapping
from typing import Any

from rl_config.errors import ConfigError
from rl_config.schema import ParallelConfig


def check_vllm_options(options: Mapping[str, Any], parallel: ParallelConfig, key: str) -> None:
    if parallel.sequence > 1:
        raise ConfigError(f"{key}.parallel.sequence={parallel.sequence} is not available with {key}.backend=vllm.")
