"""The model's layer, compiled once for all layers and row counts, with attention as an operation that it calls."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from rl_controller.models import CausalLM
from rl_controller.models.fast_path import KEYWORD, Attention, Compiled, LeanLayer, Variant, varying

_current: ContextVar[tuple[Attention, nn.Module]] = ContextVar("attention")


# It writes to the cache without saying so. Nothing else in a layer reads that, and a declared write may become a copy.
@torch.library.custom_op("rl_rollout::attend", mutates_args=())
def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    attention, layer = _current.get()
    # These layers have neither a cap nor sinks, and the runner knows each one's span.
    return attention(layer, query, key, value, scale).contiguous()


@_attend.register_fake
def _attend_shape(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


def _attention(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant) -> Tensor:
    attended: Tensor = _attend(query, key, value, scale)
    return attended


def _layer(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return LeanLayer.forward(layer, hidden, position_embeddings=(cos, sin), **{KEYWORD: _attention})


class CompiledLayers:
    """For the families whose layer we know. Others run their own, operation by operation."""

    def __init__(self, model: CausalLM, enabled: bool) -> None:
        self._layers: list[Any] = [module for module in model.module.modules() if isinstance(module, LeanLayer)]
        self.function = Compiled(_layer, "the decoding layer", enabled and bool(self._layers))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Only inside do the layers run it, since an engine may share the model."""
        layers = self._layers if self.function.active else []
        for layer in layers:
            vars(layer)["forward"] = functools.partial(self._forward, layer)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    def _forward(
        self, layer: Any, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **rest: Any
    ) -> Tensor:
        token = _current.set((rest[KEYWORD], layer))
        try:
            return self.function(layer, varying(hidden, 1), *map(varying, position_embeddings))
        finally:
            _current.reset(token)
