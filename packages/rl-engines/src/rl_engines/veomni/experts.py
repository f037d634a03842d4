"""The forward pass of a layer's experts, as two grouped matrix products.

VeOmni's own are Triton kernels that take no float32, and a loop that ignores expert parallel and makes a gradient the
size of all experts for each one.
"""

from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rl_controller.models import call_with_derived, compat


def experts_of(module: nn.Module) -> dict[str, Any]:
    return {name: part for name, part in module.named_modules() if name.endswith(".mlp.experts")}


def compute_here(experts: Any) -> None:
    """For experts that are all on this rank when their layer runs."""
    experts.forward = MethodType(_local, experts)


def dispatch_tokens(experts: Any, state: Any) -> None:
    """VeOmni sends each token to the ranks of `state` that hold its experts, and adds up what comes back."""
    from veomni.distributed.moe import dispatch_to_ep_class
    from veomni.distributed.parallel_state import use_parallel_state

    def forward(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Any:
        kernel = SimpleNamespace(apply=_products)
        with use_parallel_state(state):
            return dispatch_to_ep_class(kernel, experts.num_experts, weights, chosen, hidden, experts)

    experts.forward = forward


def _local(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    ordered, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(ordered, torch.arange(experts.num_experts, device=hidden.device), right=True)
    outputs = _products(hidden[order // chosen.shape[1]], ends, experts)
    return (outputs[order.argsort()].view(*chosen.shape, -1) * weights[..., None]).sum(1)


def _products(tokens: Tensor, ends: Tensor, experts: Any) -> Tensor:
    """`tokens` are ordered by expert, and `ends` says where each expert's end."""
    return call_with_derived(experts, _grouped_products, tokens, ends.int(), experts)


def _grouped_products(tokens: Tensor, ends: Tensor, experts: Any) -> Tensor:
    gate, up = compat.grouped_linear(tokens, experts.gate_up_proj, ends).chunk(2, dim=-1)
    return compat.grouped_linear(experts.act_fn(gate) * up, experts.down_proj, ends)
