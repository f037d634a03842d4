"""The seam through which an unmodified transformers model runs an attention function of ours.

A model on the fast path sees one row of packed tokens. The caller passes a function that knows which tokens attend
to which, so no mask over the whole row is ever built.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from rl_controller.models.fast_path.products import CAUSAL, Variant, attend_by_products, seen_keys
from rl_controller.models.fast_path.spans import Declined, Span

IMPLEMENTATION = "rl_packed"
KEYWORD = "rl_attention"
POSITIONS = "rl_positions"
"""The keyword for each token's position, in a family that `scales_queries_by_index`."""

# Arguments that models hand to every attention function, and that don't affect the result. A window is in the mask too.
_INCIDENTAL = frozenset(
    {"position_ids", "cache_position", "use_cache", "return_dict", "output_router_logits", "sliding_window"}
)


class Attention(Protocol):
    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant = CAUSAL, /
    ) -> Tensor:
        """Inputs are [tokens, heads, size], keys and values perhaps with fewer heads. The result is laid out alike."""


def fused_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant = CAUSAL) -> Tensor:
    """Causal attention on [sequences, tokens, heads, size]. Where there are more keys, the queries are the last."""
    follows, limited = key.shape[1] > query.shape[1], variant.span.first(key.shape[1] - 1) > 0
    kernel_is_slow = query.is_cpu and (follows or limited or query.dtype != torch.float32)
    if variant.changes_softmax or (kernel_is_slow and not torch.is_grad_enabled()):
        return attend_by_products(query, key, value, scale, variant)
    if limited:
        return _attend_in_span(query, key, value, scale, variant.span)
    return attend_by_kernel(query, key, value, scale)


def attend_by_kernel(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    # Of the GPU kernels only flash attention shares key heads. The fallback that does would store every score.
    flash = query.dtype != torch.float32 and key.shape[-1] == value.shape[-1] <= 256
    if not query.is_cpu and not flash:
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
    grouped, mask = key.shape[2] != query.shape[2], None
    if key.shape[1] > query.shape[1]:
        mask = causal_lower_right(1, 1)  # At its true size it would allocate a host tensor that nothing reads.
        mask.seq_len_q, mask.seq_len_kv = query.shape[1], key.shape[1]
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
    )
    return output.transpose(1, 2)


def _attend_in_span(query: Tensor, key: Tensor, value: Tensor, scale: float, span: Span) -> Tensor:
    queries = range(key.shape[1] - query.shape[1], key.shape[1])
    keys = range(span.first(queries.start), key.shape[1])
    key, value = (x[:, keys.start :].repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    mask = seen_keys(span, queries, keys, query.device)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale).transpose(1, 2)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant = CAUSAL) -> Tensor:
    """Attention within one sequence, on [tokens, heads, size]."""
    return fused_attention(query[None], key[None], value[None], scale, variant)[0]


def _delegate(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    attention: Callable[..., Tensor] | None = arguments.pop(KEYWORD, None)
    if attention is None:
        raise Declined("its layers were called without the layout of the packed tokens")
    positions = arguments.pop(POSITIONS, None)
    if positions is not None and getattr(layer, "rl_scales_queries", False):
        factors = ((positions.float() + 1) / layer.floor_scale).floor().log1p() * layer.attn_scale + 1
        query = (query * factors[:, None, :, None]).to(query.dtype)
    unknown = [name for name, x in arguments.items() if x is not None and x is not False and name not in _INCIDENTAL]
    if unknown or attention_mask is not None or dropout or is_causal is False:
        raise Declined(f"its attention uses {', '.join(unknown) or 'a mask or dropout of its own'}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    variant = Variant(layer.rl_span, softcap, s_aux)
    output = attention(layer, *(x[0].transpose(0, 1) for x in (query, key, value)), scale, variant)
    return output.contiguous()[None], None


AttentionInterface.register(IMPLEMENTATION, _delegate)
