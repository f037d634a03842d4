"""The private names of torch and transformers that we use. Check this file first when either is upgraded.

The other places are `rl_controller.compat` and `rl_controller.columns`, which must load without transformers.
Imports that are slow, or that only one backend needs, are inside the functions.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

# Aliases rather than functions, since they run in hot loops or are torch's own under a private path.
copy_each = torch._foreach_copy_
softmax_backward = torch._softmax_backward_data
leaves = tree_leaves
map_leaves_of_type = tree_map_only

EAGER_EXPERTS = {"_experts_implementation": "eager"}
"""For a model's config: run the experts in a plain loop."""

NONE_IF_MISSING: dict[str, Any] = {
    "_raise_exceptions_for_missing_entries": False,
    "_raise_exceptions_for_connection_errors": False,
}
"""For `cached_file`: return None, rather than raise, for a file that can't be had."""


def attention_implementation(config: Any) -> str:
    name: str = config._attn_implementation
    return name


def takes_custom_attention(module: PreTrainedModel) -> bool:
    return module._supports_attention_backend


def can_switch_attention(module: PreTrainedModel) -> bool:
    """Whether its attention goes through `AttentionInterface`, whatever its class declares."""
    return module._can_set_attn_implementation()


def in_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """What one of transformers' functions does in torch's operations, whichever packages of kernels are installed."""
    if isinstance(function, torch.nn.Module):  # The package `kernels` has wrapped it once more.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    unwrapped: Callable[..., Any] = inspect.unwrap(function)
    return unwrapped


def layer_class_names(module: PreTrainedModel) -> Collection[str]:
    """The classes that transformers never splits between devices, which are the model's layers."""
    return module._no_split_modules or ()


def float32_patterns(module: PreTrainedModel) -> Collection[str]:
    """Patterns for the weights that stay in float32 whatever type the model computes in."""
    return module._keep_in_fp32_modules_strict or ()


def mark_initialized(tensor: Tensor) -> None:
    """Makes `initialize_weights` leave this tensor as it is."""
    vars(tensor)["_is_hf_initialized"] = True


def grouped_linear(tokens: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each run of `tokens` by its expert's matrix. `ends` says where each run ends."""
    from transformers.integrations.moe import _grouped_linear

    return _grouped_linear(tokens, weights, ends)


def cpu_has_bfloat16() -> bool:
    # oneDNN also claims bfloat16 on processors where it only emulates it, more slowly than float32.
    return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_pack(weight: Tensor, rows: int) -> Tensor:
    """A linear layer's weight, in the layout that oneDNN prefers for inputs of this many rows."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return packed


def onednn_linear() -> Any:
    """The operator for packed weights: `.default` also applies an activation, and `.binary` a sum or a product."""
    return torch.ops.mkldnn._linear_pointwise


def mark_dynamic(tensor: Tensor, axes: list[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axes)


def compile_errors() -> tuple[type[Exception], ...]:
    """What a compiled function raises when it can't be compiled."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def recompile_limit(graphs: int) -> AbstractContextManager[Any]:
    """Inside, one function may have this many graphs."""
    patch: AbstractContextManager[Any] = torch._dynamo.config.patch(recompile_limit=graphs)
    return patch


def compiler_backend(name: str) -> Any:
    return torch._dynamo.lookup_backend(name)


def default_compile_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


@contextmanager
def keeping_storage_loader() -> Iterator[None]:
    """Afterwards, a tensor's pickle names the function for loading it that it named before."""
    loader = torch.storage._load_from_bytes
    try:
        yield
    finally:
        torch.storage._load_from_bytes = loader


def start_lone_process_group() -> None:
    """Starts `torch.distributed` for a single rank, on a backend that sends nothing and opens no socket."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
