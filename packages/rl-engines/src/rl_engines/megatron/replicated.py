"""Layers that every tensor rank holds whole, and applies to its own part of the tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def sum_over_tensor_ranks(parameter: Tensor, config: Any) -> None:
    """Has Megatron add up the parameter's gradient over the ranks that divide the tokens."""
    vars(parameter)["sequence_parallel"] = config.sequence_parallel


class ReplicatedNorm(nn.RMSNorm):
    """Megatron's wrapper of this norm refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        sum_over_tensor_ranks(self.weight, config)


class ReplicatedLinear(nn.Module):
    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        sum_over_tensor_ranks(self.weight, config)

    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight)
