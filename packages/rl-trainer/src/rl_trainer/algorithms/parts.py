"""Calls a part of an algorithm, ours or the user's, with the arguments that it names."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_config import AlgorithmConfig, ConfigError
from rl_config.support.code import load_object
from rl_controller import Batch

_OFFERED = {
    "advantage": ("rewards", "groups", "lengths", "batch", "config"),
    "loss": ("logprobs", "old_logprobs", "advantages", "sequences", "config"),
}


def check_parts(config: AlgorithmConfig) -> None:
    for part in _OFFERED:
        if ":" in (name := getattr(config, part)):
            _users(name, part)


def call_part(name: str, part: str, built_in: Mapping[str, Callable[..., Any]], offered: Mapping[str, Any]) -> Any:
    function = built_in.get(name) or _users(name, part)
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    result = function(**{key: value for key, value in offered.items() if takes_all or key in parameters})
    return torch.as_tensor(result) if part == "advantage" else result


def episodes_of(batch: Batch) -> tuple[Tensor, Tensor]:
    """Each row's episode, counted from 0 in order of appearance, and each episode's first row."""
    ids = batch["episode_id"].tolist() if "episode_id" in batch else range(len(batch))
    seen: dict[int, tuple[int, int]] = {}
    numbers = [seen.setdefault(id, (len(seen), row))[0] for row, id in enumerate(ids)]
    return torch.tensor(numbers, dtype=torch.long), torch.tensor([row for _, row in seen.values()], dtype=torch.long)


def policy_tokens(batch: Batch) -> Tensor:
    """How many of each row's tokens are trained on."""
    return row_counts(batch, batch.flat("loss_mask"))


def row_counts(batch: Batch, flags: Tensor) -> Tensor:
    """For each row, how many of its response tokens have their flag set."""
    offsets = batch["loss_mask"].offsets().numpy()
    # Most flags are set, and a running sum of them would take eight times their memory.
    unset_before = np.searchsorted(np.flatnonzero(~flags.bool().numpy()), offsets)
    return torch.from_numpy(np.diff(offsets - unset_before))


def over_policy_tokens(batch: Batch, by_row: Tensor) -> Tensor:
    """Each row's value for each of its tokens that is trained on, and 0 for the others."""
    # numpy repeats without first making an index for each token.
    spread = np.repeat(by_row.detach().double().numpy(), batch.lengths("loss_mask"))
    spread[~batch.flat("loss_mask").bool().numpy()] = 0
    return torch.from_numpy(spread)


@functools.cache
def _users(name: str, part: str) -> Callable[..., Any]:
    function: Callable[..., Any] = load_object(name, f"algorithm.{part}")
    for key, parameter in inspect.signature(function).parameters.items():
        optional = parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD
        if not optional and key not in _OFFERED[part]:
            raise ConfigError(f"algorithm.{part} `{name}` takes `{key}`. It may take: {', '.join(_OFFERED[part])}.")
    return function
