"""The layer of Llama and its near relatives in fewer operations, on packed tokens. Others keep their own forward."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rl_controller.models.families import FAMILIES
from rl_controller.models.fast_path.attention import KEYWORD
from rl_controller.models.fast_path.norms import rms_norm
from rl_controller.models.fast_path.products import Variant

log = logging.getLogger(__name__)
_FAMILIES = [family.llama_layer for family in FAMILIES.values() if family.llama_layer]


def is_stock(module: nn.Module, kind: str) -> bool:
    """Whether it runs transformers' own code for this kind of part, in one of the families that we know."""
    forward = module.forward
    known = getattr(forward, "__qualname__", "") in {f"{family}{kind}.forward" for family in _FAMILIES}
    return known and forward.__module__.startswith("transformers.")


class Projections:
    """A layer's matrix products. These go through its modules, and so through any adapter."""

    def __init__(self, layer: Any) -> None:
        self.attention, self.mlp = layer.self_attn, layer.mlp

    def normed(self, norm: Any, x: Tensor) -> Tensor:
        return rms_norm(norm, x)

    def rotated_and_values(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own = self.attention
        query, key, value = (p(x).unflatten(1, (-1, own.head_dim)) for p in (own.q_proj, own.k_proj, own.v_proj))
        if hasattr(own, "q_norm"):
            query, key = rms_norm(own.q_norm, query), rms_norm(own.k_norm, key)
        return rotate(query, cos, sin), rotate(key, cos, sin), value

    def add_attended(self, hidden: Tensor, attended: Tensor) -> Tensor:
        return hidden.add(self.attention.o_proj(attended))

    def add_fed(self, hidden: Tensor, x: Tensor) -> Tensor:
        """The layer's output, with the axis of the batch. It is no view, since FSDP warns of those."""
        return hidden[None].add(self.mlp(x[None]))


class LeanLayer:
    """A decoder layer's forward pass in fewer operations. It is mixed in before the layer's class."""

    projections: Projections

    def forward(self: Any, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **arguments: Any) -> Tensor:
        attention, parts = self.projections.attention, before_attention(self, hidden, position_embeddings)
        attended = arguments[KEYWORD](attention, *parts, attention.scaling, Variant(attention.rl_span))
        return after_attention(self, hidden, attended)


def before_attention(layer: Any, hidden: Tensor, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    own: Projections = layer.projections
    return own.rotated_and_values(own.normed(layer.input_layernorm, hidden.squeeze(0)), *angles)


def after_attention(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    own: Projections = layer.projections
    hidden = own.add_attended(hidden.squeeze(0), attended.flatten(1))
    return own.add_fed(hidden, own.normed(layer.post_attention_layernorm, hidden))


def make_lean(text: nn.Module, unchanged: Callable[[], bool]) -> bool:
    """Changes a language model on the fast path, if we know all its layers and its results are then `unchanged`.

    Returns whether it did.
    """
    bodies: list[Any] = [module for module in text.modules() if is_stock(module, "Model")]
    for body in bodies:
        if not all(map(_is_known, body.layers)):
            continue
        hook = body.rotary_emb.register_forward_hook(_for_rotate)
        stock: dict[Any, type] = {one: type(one) for one in body.layers}
        for layer, own in stock.items():
            layer.__class__, layer.projections = _lean_class(own), Projections(layer)
        if not unchanged():
            log.info("%s keeps its own layers, since ours give other results.", type(text).__name__)
            hook.remove()
            for layer, own in stock.items():
                layer.__class__ = own
    return any(isinstance(module, LeanLayer) for module in text.modules())


def _is_known(layer: Any) -> bool:
    norms = [module for name, module in layer.named_modules() if name.endswith("norm")]
    stock = is_stock(layer, "DecoderLayer") and is_stock(layer.self_attn, "Attention")
    return stock and all(is_stock(norm, "RMSNorm") for norm in norms)


@functools.cache
def _lean_class(own: type) -> type:
    return type(own.__name__, (LeanLayer, own), {})


def _for_rotate(module: nn.Module, inputs: object, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Once for all layers: an axis for the heads, and the sign that the first half of the sines takes."""
    cos, sin = (x[0, :, None] for x in angles)
    first, second = sin.chunk(2, -1)
    return cos, torch.cat([-first, second], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
