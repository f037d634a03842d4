"""All that must be known about a model family, in one table.

A family that isn't in it still trains, and takes the fast path if its layers are of kinds that `fast_path` implements.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Family:
    llama_layer: str | None = None
    """The start of its classes' names, if its layer is Llama's, for which we have one in fewer operations."""
    pictures: bool = False
    """Whether we run its vision tower."""
    veomni: bool = False
    """Whether the `veomni` backend trains it."""
    megatron: Callable[[Any], dict[str, Any]] | None = None
    """If the `megatron` backend trains it: the fields of `TransformerConfig` in which it differs from Llama."""
    vllm_reads: Mapping[str, Any] = field(default_factory=dict)
    """Settings that transformers' code takes for granted, and that vLLM looks for in the configuration."""
    vllm_assumes: Mapping[str, Any] = field(default_factory=dict)
    """Settings that transformers reads, and of which vLLM implements only this value."""
    scales_queries_by_index: bool = False
    """Whether its layers without RoPE scale a query by its index in the row, which packing must replace."""
    read_by_text: tuple[str, ...] = ()
    """A wrapper's parts beside the language model that a pass over text reads too."""
    unadaptable: tuple[str, ...] = ()
    """Linear layers that peft refuses to adapt, since a fused kernel may read their weights and never call them."""


def _megatron_experts(config: Any) -> dict[str, Any]:
    return {
        "num_moe_experts": config.num_experts,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": not config.norm_topk_prob,
        "moe_router_dtype": "fp32",
        "moe_ffn_hidden_size": config.moe_intermediate_size,
    }


def _megatron_shared_experts(config: Any) -> dict[str, Any]:
    return {
        "num_moe_experts": config.n_routed_experts,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_score_function": "sigmoid",
        "moe_router_num_groups": config.n_group,
        "moe_router_group_topk": config.topk_group,
        "moe_router_topk_scaling_factor": config.routed_scaling_factor,
        "moe_router_dtype": "fp32",
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_shared_expert_intermediate_size": config.n_shared_experts * config.moe_intermediate_size,
    }


def _megatron_glm(config: Any) -> dict[str, Any]:
    attention = {"add_qkv_bias": config.attention_bias, "qk_layernorm": config.use_qk_norm}
    return attention | _megatron_shared_experts(config)


FAMILIES = {
    **dict.fromkeys(("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), Family(unadaptable=("out_proj",))),
    "deepseek_v3": Family(
        megatron=lambda config: {"multi_latent_attention": True, **_megatron_shared_experts(config)},
        vllm_reads={"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_router_dtype": "float32"},
        vllm_assumes={"rope_interleave": True},
    ),
    "gemma3n": Family(read_by_text=("embed_vision", "embed_audio")),
    "glm4_moe": Family(megatron=_megatron_glm),
    "llama": Family(llama_layer="Llama", veomni=True, megatron=lambda config: {}),
    "llama4_text": Family(scales_queries_by_index=True),
    "mistral": Family(llama_layer="Mistral"),
    "qwen2": Family(llama_layer="Qwen2", veomni=True, megatron=lambda config: {"add_qkv_bias": True}),
    "qwen2_moe": Family(llama_layer="Qwen2Moe"),
    "qwen3": Family(llama_layer="Qwen3", veomni=True, megatron=lambda config: {"qk_layernorm": True}),
    "qwen3_moe": Family(
        llama_layer="Qwen3Moe", veomni=True, megatron=lambda config: {"qk_layernorm": True, **_megatron_experts(config)}
    ),
    "idefics3": Family(pictures=True, veomni=True),
    "qwen2_vl": Family(pictures=True, veomni=True),
    "qwen2_5_vl": Family(pictures=True, veomni=True),
    "qwen3_vl": Family(pictures=True, veomni=True),
}
"""By `model_type`."""


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.model_type, Family())
