"""How many tokens fit in one pass, and recomputing layers when they don't."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from rl_controller.models import CausalLM


@dataclass(frozen=True)
class Capacity:
    tokens: int
    """Tokens whose activations fit, with every layer's kept."""
    recomputed_tokens: int
    """The same with gradient checkpointing."""
    head_chunk_tokens: int

    @classmethod
    def of(cls, model: CausalLM) -> "Capacity":
        info, size, on_cpu = model.info, model.dtype.itemsize, model.device.kind == "cpu"
        room = model.working_bytes
        # A layer's two norms each keep their input in float32.
        layer = size * (4 * info.hidden_size + 3 * info.query_size + 4 * info.key_size + 4 * info.mlp_size)
        layer += 8 * info.hidden_size
        logits = min(2**26 if on_cpu else 2**28, model.device.memory_bytes // 256)
        return cls(
            tokens=_round(room // (info.layers * layer)),
            recomputed_tokens=_round(room // (info.layers * size * info.hidden_size + 2 * layer)),
            head_chunk_tokens=max(logits // info.vocab_size, 16),
        )


def _round(tokens: int) -> int:
    return min(max(tokens // 256 * 256, 256), 65536)


@contextlib.contextmanager
def recomputing(model: CausalLM) -> Iterator[None]:
    """Gradient checkpointing for the forward passes inside. transformers' own needs train mode, and so dropout."""
    layers = list(_layers(model.module, model.module._no_split_modules or ()))
    for layer in layers:
        vars(layer)["forward"] = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _layers(module: nn.Module, names: Collection[str]) -> Iterator[nn.Module]:
    """The outermost repeated blocks."""
    for child in module.children():
        if isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in names:
            yield child
        else:
            yield from _layers(child, names)
