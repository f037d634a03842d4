"""A rank's experts as one grouped product, for where Transformer Engine's are not used."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_controller.models import compat
from rl_engines.transfer import send


class GroupedLinear(nn.Module):
    """A matrix for each expert, stacked as transformers has them."""

    def __init__(self, experts: int, inputs: int, outputs: int, config: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs, dtype=config.params_dtype))
        # Without this flag, Megatron sums the gradient among the ranks that hold the same experts.
        vars(self.weight)["allreduce"] = config.expert_model_parallel_size == config.tensor_model_parallel_size == 1

    def forward(self, tokens: Tensor, ends: Tensor) -> Tensor:
        """`tokens` are ordered by expert, and `ends` says where each expert's end."""
        return compat.grouped_linear(tokens, self.weight, ends)


class GroupedExperts(nn.Module):
    """Takes the place of Megatron's `SequentialMLP`, which calls each expert by itself."""

    def __init__(self, experts: int, config: Any, **_: Any) -> None:
        super().__init__()
        self.linear_fc1 = GroupedLinear(experts, config.hidden_size, 2 * config.moe_ffn_hidden_size, config)
        self.linear_fc2 = GroupedLinear(experts, config.moe_ffn_hidden_size, config.hidden_size, config)

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`counts` has each expert's number of tokens, and `weights` the router's weight for each token."""
        ends = send(counts.cumsum(0, dtype=torch.int32), tokens.device)
        gate, up = self.linear_fc1(tokens, ends).chunk(2, dim=-1)
        return self.linear_fc2((F.silu(gate) * up * weights[:, None]).to(tokens.dtype), ends), None
