"""Gradient checkpointing. transformers' own needs train mode, and so dropout."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rl_controller.models import repeated_blocks


@contextlib.contextmanager
def wrapping(layers: Iterable[nn.Module], wrapped: Callable[[nn.Module], Callable[..., Any]]) -> Iterator[None]:
    """Inside, each layer's `forward` is `wrapped(layer)`. Its hooks, and so FSDP's, still run around that."""
    before = {layer: vars(layer).get("forward") for layer in layers}
    for layer in before:
        vars(layer)["forward"] = wrapped(layer)
    try:
        yield
    finally:
        for layer, forward in before.items():
            del layer.forward
            if forward is not None:
                vars(layer)["forward"] = forward


def recomputing(module: PreTrainedModel) -> contextlib.AbstractContextManager[None]:
    """The forward passes inside keep only each layer's input, and the backward pass computes the layer again."""
    layers = repeated_blocks(module)
    return wrapping(layers, lambda layer: functools.partial(_checkpointed, layer.forward))


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    # Recurrent layers find the row's layout in the context, which has ended by the backward pass.
    in_context = functools.partial(contextvars.copy_context().run, forward)
    return checkpoint(in_context, *arguments, use_reentrant=False, **keywords)
