"""Lets Megatron-Core run on a CPU. Only places are redirected: layers, schedules and collectives stay Megatron's.

Megatron's modules get a `torch` of their own, in which "cuda" means the CPU, so no other code sees a difference.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor


class _Overlay(ModuleType):
    def __init__(self, module: ModuleType, **changes: Any) -> None:
        vars(self).update(vars(module), **changes)


class _Stream(torch.cpu.Stream):
    record_event = staticmethod(torch.cpu.Event)  # type: ignore[assignment]


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *arguments, device=None, **keywords: factory(*arguments, **keywords)


def _split_sizes(sizes: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return sizes.numpy() if as_numpy and isinstance(sizes, Tensor) else sizes


def adapt_megatron() -> None:
    """For the Megatron modules imported so far."""
    from megatron.core.tensor_parallel import layers, random
    from megatron.core.transformer.moe import router, token_dispatcher

    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        current_stream=_Stream,
        Stream=_Stream,
        stream=contextlib.nullcontext,
        synchronize=torch.cpu.synchronize,
        is_current_stream_capturing=lambda: False,
    )
    overlay = _Overlay(torch, cuda=cuda, **{name: _on_cpu(getattr(torch, name)) for name in ("zeros", "tensor")})
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = overlay

    # Recomputation keeps the GPU's random state, and nothing in our models is random.
    random._get_cuda_rng_state = random._set_cuda_rng_state = lambda *_, **__: None
    # The dispatcher converts its split sizes only on their way from a GPU, and the exchange refuses tensors.
    token_dispatcher.maybe_move_tensor_to_cpu = _split_sizes
    # This is the one function on our path that goes through torch.compile.
    compiled = router.TopKRouter._apply_expert_bias
    router.TopKRouter._apply_expert_bias = getattr(compiled, "__wrapped__", compiled)
    # Its advice is about CUDA's queues.
    layers.linear_with_grad_accumulation_and_async_allreduce.warned = True


@contextlib.contextmanager
def building() -> Iterator[None]:
    """A tied embedding is moved with `.cuda()`, and the optimizer accepts only CUDA's names for types."""
    plain = Tensor.type

    def as_if_cuda(tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
        result = plain(tensor, *arguments, **keywords)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    with patch.object(Tensor, "cuda", lambda tensor: tensor), patch.object(Tensor, "type", as_if_cuda):
        yield
