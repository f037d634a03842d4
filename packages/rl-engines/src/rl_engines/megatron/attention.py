"""Attention in Megatron's layers: the core that attends over a pass's tokens, and DeepSeek's latent attention."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, gather_from_sequence_parallel_region
from torch import Tensor, nn
from transformers.modeling_rope_utils import yarn_apply_mscale

from rl_controller.models.fast_path import Attention
from rl_engines.megatron.replicated import ReplicatedLinear, ReplicatedNorm

# transformers gives the norms of the latents this, whatever `rms_norm_eps` is.
_LATENT_EPSILON = 1e-6


@dataclass
class Attending(PackedSeqParams):  # type: ignore[misc]
    """Megatron hands this to each layer, also when it computes one again."""

    attention: Attention | None = None


class CoreAttention(nn.Module):
    """In place of Megatron's own, which stores every score and takes neither packed nor split sequences."""

    def __init__(self, softmax_scale: float, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Any, **_: Any) -> Any:
        # The rows of a padded batch are as independent as heads are, so they pass for more heads.
        output = packed_seq_params.attention(self, *(x.flatten(1, 2) for x in (query, key, value)), self.scale)
        return output.reshape(*query.shape[:2], -1)


class LatentAttention(nn.Module):
    """Multi-head latent attention, from Megatron's parallel linear layers.

    Megatron's own takes a token's position from its place in the row, which rules out a shared prompt. Here each
    tensor rank compresses its own tokens, and expands all tokens for its own heads.

    Args:
        config: Megatron's configuration.
        source: The configuration from transformers.
        rope_factor: The factor on the rotated part of queries and keys.
    """

    def __init__(self, config: Any, source: Any, rope_factor: float, **_: Any) -> None:
        super().__init__()
        self._config, self._source, self._rope_factor = config, source, rope_factor
        hidden, heads, latent = config.hidden_size, config.num_attention_heads, source.kv_lora_rank
        plain, rotated, value = source.qk_nope_head_dim, source.qk_rope_head_dim, source.v_head_dim
        common = {"config": config, "init_method": config.init_method, "bias": False}
        if source.q_lora_rank is None:
            self.linear_q_proj = ColumnParallelLinear(hidden, heads * (plain + rotated), **common)
        else:
            self.linear_q_down_proj = ReplicatedLinear(config, hidden, source.q_lora_rank)
            self.q_latent_norm = ReplicatedNorm(config, source.q_lora_rank, _LATENT_EPSILON)
            self.linear_q_up_proj = ColumnParallelLinear(source.q_lora_rank, heads * (plain + rotated), **common)
        self.linear_kv_down_proj = ReplicatedLinear(config, hidden, latent + rotated)
        self.kv_latent_norm = ReplicatedNorm(config, latent, _LATENT_EPSILON)
        self.linear_kv_up_proj = ColumnParallelLinear(latent, heads * (plain + value), **common)
        self.core_attention = CoreAttention(yarn_apply_mscale(source.rope_parameters, (plain + rotated) ** -0.5))
        self.linear_proj = RowParallelLinear(
            heads * value, hidden, input_is_parallel=True, skip_bias_add=True, **common
        )

    def forward(self, hidden: Tensor, rotary_pos_emb: Tensor, packed_seq_params: Attending, **_: Any) -> Any:
        """`hidden` is [this tensor rank's length, rows, size]. The result has that shape too, and no bias."""
        source = self._source
        plain, rotated, size = source.qk_nope_head_dim, source.qk_rope_head_dim, source.v_head_dim
        if source.q_lora_rank is None:
            query = self.linear_q_proj(hidden)[0]
        else:
            query = self.linear_q_up_proj(self.q_latent_norm(self.linear_q_down_proj(hidden)))[0]
        query, query_rope = query.unflatten(-1, (-1, plain + rotated)).split([plain, rotated], dim=-1)

        latent, key_rope = self.linear_kv_down_proj(hidden).split([source.kv_lora_rank, rotated], dim=-1)
        expanded = self.linear_kv_up_proj(self.kv_latent_norm(latent))[0]
        key, value = expanded.unflatten(-1, (-1, plain + size)).split([plain, size], dim=-1)
        # All heads share the rotated part of a key.
        key_rope = gather_from_sequence_parallel_region(key_rope.contiguous())[:, :, None]

        query = torch.cat([query, self._rotate(query_rope, rotary_pos_emb)], dim=-1)
        key = torch.cat([key, self._rotate(key_rope, rotary_pos_emb).expand_as(query_rope)], dim=-1)
        return self.linear_proj(self.core_attention(query, key, value, None, packed_seq_params))

    def _rotate(self, part: Tensor, angles: Tensor) -> Tensor:
        interleaved = bool(self._source.rope_interleave)
        rotated: Tensor = apply_rotary_pos_emb(
            part, angles, self._config, mscale=self._rope_factor, mla_rotary_interleaved=interleaved
        )
        return rotated
