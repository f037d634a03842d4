"""Gradient checkpointing. transformers' own needs train mode, and so dropout."""

import contextlib
import functools
from collections.abc import Iterator

from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rl_controller.models.info import repeated_blocks


@contextlib.contextmanager
def recomputing(module: PreTrainedModel) -> Iterator[None]:
    """The forward passes inside keep only each layer's input, and the backward pass computes the layer again."""
    layers = dict.fromkeys(repeated_blocks(module))
    for layer in layers:
        vars(layer)["forward"] = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
