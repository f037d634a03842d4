"""Megatron's configuration for a model and a layout, and the specification of each of its layers."""

import functools
from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from rl_config import ParallelConfig
from rl_controller.models import ModelInfo
from rl_engines.megatron.attention import CoreAttention, LatentAttention
from rl_engines.megatron.experts import GroupedExperts
from rl_engines.megatron.families import architecture, rotary, routed_layers
from rl_engines.megatron.replicated import ReplicatedNorm
from rl_engines.megatron.routers import SigmoidRouter


def configure(info: ModelInfo, parallel: ParallelConfig, counts: list[int], dtype: torch.dtype, fused: bool) -> Any:
    """`counts` has each stage's number of layers. With `fused`, the layers are Transformer Engine's."""
    stages = [["decoder"] * count for count in counts]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    sizes, rope, interleaved = architecture(info), rotary(info), len(counts) > parallel.pipeline
    routed = bool(routed_layers(info))
    return TransformerConfig(
        **sizes,
        # Where RoPE turns whole heads, its factor is folded in here, which leaves the fused kernel usable.
        softmax_scale=(1 if rope.partial else rope.factor**2) * sizes["kv_channels"] ** -0.5,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        tensor_model_parallel_size=parallel.tensor,
        sequence_parallel=parallel.tensor > 1,
        pipeline_model_parallel_size=parallel.pipeline,
        virtual_pipeline_model_parallel_size=len(counts) // parallel.pipeline if interleaved else None,
        pipeline_model_parallel_layout=stages if parallel.pipeline > 1 else None,
        # Only the interleaved schedule can compute while it sends.
        overlap_p2p_comm=interleaved,
        batch_p2p_comm=not interleaved,
        context_parallel_size=parallel.sequence,
        expert_model_parallel_size=parallel.expert,
        expert_tensor_parallel_size=1,
        variable_seq_lengths=True,
        # Otherwise Megatron divides by the numbers of micro-batches and of ranks.
        calculate_per_token_loss=True,
        perform_initialization=False,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        recompute_granularity="full",
        recompute_method="uniform",
        recompute_num_layers=1,
        transformer_impl="transformer_engine" if fused else "local",
        apply_rope_fusion=fused and not (rope.partial and rope.factor != 1) and "multi_latent_attention" not in sizes,
        bias_activation_fusion=fused,
        moe_grouped_gemm=fused and routed,
        moe_permute_fusion=fused and routed,
    )


def stage_specification(info: ModelInfo, config: Any, layers: range, ring: bool) -> Any:
    """`layers` are counted from the model's first. With `ring`, the core attention is Transformer Engine's."""
    routed = routed_layers(info)
    return TransformerBlockSubmodules([_layer(info, config, at in routed, ring) for at in layers], ReplicatedNorm)


def _layer(info: ModelInfo, config: Any, routed: bool, ring: bool) -> Any:
    fused = config.transformer_impl == "transformer_engine"
    features = {
        "num_experts": config.num_moe_experts if routed else None,
        "moe_grouped_gemm": config.moe_grouped_gemm,
        "qk_layernorm": config.qk_layernorm,
        "multi_latent_attention": config.multi_latent_attention,
    }
    if fused:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**features)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**features, normalization="RMSNorm")
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = ReplicatedNorm
    layer = spec.submodules

    if config.multi_latent_attention:
        arguments = {"source": info.config, "rope_factor": rotary(info).factor}
        layer.self_attention = ModuleSpec(LatentAttention, params=arguments)
    else:
        attention = layer.self_attention.submodules
        if not ring:
            attention.core_attention = CoreAttention
        if config.qk_layernorm and not fused:
            attention.q_layernorm = attention.k_layernorm = ReplicatedNorm

    if routed:
        mixture = layer.mlp.keywords["submodules"]
        if not fused:
            mixture.experts = GroupedExperts
        if config.moe_router_score_function == "sigmoid":
            mixture.router = functools.partial(SigmoidRouter, normalised=bool(info.config.norm_topk_prob))
    return spec
