"""How far back each attention layer sees. That is read off the mask that the model builds for it."""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from rl_controller.models import compat

_OBSERVING = "rl_observing"
_LONGEST = 2**24
SHRUNKEN = 5
"""The size of a window or chunk in the trials at load, whose few tokens must cross one."""


class Declined(RuntimeError):
    """The model asked for something that the fast path doesn't implement."""


class Span(NamedTuple):
    """The keys that a query sees: all up to its own, a sliding window of `size`, or those of its chunk of `size`."""

    size: int = 0
    chunked: bool = False

    def first[T: Any](self, index: T) -> T:
        """The index of the first key for the query with this index in its sequence. Takes numbers and arrays."""
        first: T = index * 0
        if self.chunked:
            first = index // self.size * self.size
        elif self.size:
            first = (index + 1 - self.size) * (index >= self.size)
        return first

    def shrunken(self) -> "Span":
        return Span(min(self.size, SHRUNKEN), self.chunked)


FULL = Span()


def observe_spans(text: PreTrainedModel, forward: Callable[[], object]) -> dict[nn.Module, Span]:
    """Gives each attention layer the attribute `rl_span`, from its mask in one `forward` pass, and returns them."""
    implementation = compat.attention_implementation(text.config)
    text.set_attn_implementation(_OBSERVING)
    try:
        forward()
    finally:
        text.set_attn_implementation(implementation)
    return {layer: vars(layer)["rl_span"] for layer in text.modules() if "rl_span" in vars(layer)}


def _span_of(mask_function: Callable[..., Tensor], device: torch.device) -> Span:
    """Finds the span that equals one of transformers' mask functions, around its edges and far out."""

    def sees(queries: list[int], keys: list[int]) -> Tensor:
        zero, query, key = (torch.tensor(x, device=device) for x in ([0], queries, keys))
        return mask_function(zero, zero, query[:, None], key[None]).cpu()

    size = 0
    if not sees([_LONGEST], [0]):
        size = bisect.bisect_left(range(_LONGEST), True, key=lambda query: not sees([query], [0]))
    edges = [size, 2 * size, 3 * size, *(2**power for power in range(25))]
    points = sorted({max(edge + offset, 0) for edge in edges for offset in range(-2, 3)})
    actual, index = sees(points, points), torch.tensor(points, device="cpu")
    for span in [Span(size), Span(size, chunked=True)] if size else [FULL]:
        if torch.equal(actual, (span.first(index)[:, None] <= index) & (index <= index[:, None])):
            return span
    raise Declined("its attention mask is neither causal, a sliding window nor chunks")


def _marked_mask(mask_function: Callable[..., Tensor], device: torch.device, **arguments: Any) -> Tensor:
    mask: Tensor = eager_mask(mask_function=mask_function, device=device, **arguments)
    # On the storage, since some models hand their layers a view of the mask.
    vars(mask.untyped_storage())["rl_span"] = _span_of(mask_function, device)
    return mask


def _note_span(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    span = None if attention_mask is None else getattr(attention_mask.untyped_storage(), "rl_span", None)
    if span is None:
        raise Declined("its attention uses a mask of its own")
    vars(layer)["rl_span"] = span
    return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[-1]), None


AttentionMaskInterface.register(_OBSERVING, _marked_mask)
AttentionInterface.register(_OBSERVING, _note_span)
