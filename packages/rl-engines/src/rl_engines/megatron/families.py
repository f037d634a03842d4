"""The transformers families that Megatron's `GPTModel` can express, and how their settings and weights translate."""

import re
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rl_controller.models import FAMILIES, ModelInfo

_SETTINGS = {name: family.megatron for name, family in FAMILIES.items() if family.megatron}

# The only values that are implemented, for settings that a family may have.
_FIXED: dict[str, Any] = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "is_causal": True,
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
    "quantization_config": None,
}
# The other types change their frequencies with a sequence's length.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# The families whose attention can rotate only a part of each head.
_PARTIAL_ROPE = ("glm4_moe",)


class Rule(NamedTuple):
    """Where one of Megatron's parameters or buffers is in a transformers model."""

    names: tuple[str, ...]
    """Several are stacked along the first axis, on each tensor rank; q, k and v so for each key head."""
    split: Literal["rows", "columns", "experts"] | None = None


_OUTER = {
    "embedding.word_embeddings.weight": Rule(("model.embed_tokens.weight",), "rows"),
    "decoder.final_layernorm.weight": Rule(("model.norm.weight",)),
    "output_layer.weight": Rule(("lm_head.weight",), "rows"),
    "score.weight": Rule(("score.weight",)),
    "score.bias": Rule(("score.bias",)),
}
# Where there are two patterns, the second is Transformer Engine's. It also numbers its experts' weights.
_LAYER = {
    r"input_layernorm.weight|self_attention.linear_qkv.layer_norm_weight": Rule(("input_layernorm.weight",)),
    r"pre_mlp_layernorm.weight|mlp.linear_fc1.layer_norm_weight": Rule(("post_attention_layernorm.weight",)),
    r"self_attention.linear_qkv.weight": Rule(tuple(f"self_attn.{x}_proj.weight" for x in "qkv"), "rows"),
    r"self_attention.linear_qkv.bias": Rule(tuple(f"self_attn.{x}_proj.bias" for x in "qkv"), "rows"),
    r"self_attention.q_layernorm.weight": Rule(("self_attn.q_norm.weight",)),
    r"self_attention.k_layernorm.weight": Rule(("self_attn.k_norm.weight",)),
    r"self_attention.linear_q_proj.weight": Rule(("self_attn.q_proj.weight",), "rows"),
    r"self_attention.linear_q_down_proj.weight": Rule(("self_attn.q_a_proj.weight",)),
    r"self_attention.q_latent_norm.weight": Rule(("self_attn.q_a_layernorm.weight",)),
    r"self_attention.linear_q_up_proj.weight": Rule(("self_attn.q_b_proj.weight",), "rows"),
    r"self_attention.linear_kv_down_proj.weight": Rule(("self_attn.kv_a_proj_with_mqa.weight",)),
    r"self_attention.kv_latent_norm.weight": Rule(("self_attn.kv_a_layernorm.weight",)),
    r"self_attention.linear_kv_up_proj.weight": Rule(("self_attn.kv_b_proj.weight",), "rows"),
    r"self_attention.linear_proj.weight": Rule(("self_attn.o_proj.weight",), "columns"),
    r"mlp.linear_fc1.weight": Rule(("mlp.gate_proj.weight", "mlp.up_proj.weight"), "rows"),
    r"mlp.linear_fc2.weight": Rule(("mlp.down_proj.weight",), "columns"),
    r"mlp.router.weight": Rule(("mlp.gate.weight",)),
    r"mlp.router.e_score_correction_bias": Rule(("mlp.gate.e_score_correction_bias",)),
    r"mlp.experts.linear_fc1.weight\d*": Rule(("mlp.experts.gate_up_proj",), "experts"),
    r"mlp.experts.linear_fc2.weight\d*": Rule(("mlp.experts.down_proj",), "experts"),
    r"mlp.shared_experts.linear_fc1.weight": Rule(
        ("mlp.shared_experts.gate_proj.weight", "mlp.shared_experts.up_proj.weight"), "rows"
    ),
    r"mlp.shared_experts.linear_fc2.weight": Rule(("mlp.shared_experts.down_proj.weight",), "columns"),
}


def rule_for(name: str, first_layer: int) -> Rule:
    """`name` is Megatron's, which counts layers from the stage's first."""
    if not (match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name)):
        return _OUTER[name]
    for pattern, rule in _LAYER.items():
        if re.fullmatch(pattern, match[2]):
            return Rule(tuple(f"model.layers.{first_layer + int(match[1])}.{x}" for x in rule.names), rule.split)
    raise KeyError(f"Megatron's {name} has no counterpart in transformers.")


def architecture(info: ModelInfo) -> dict[str, Any]:
    """The fields of `TransformerConfig` that say what the model computes."""
    return {
        "num_layers": info.layers,
        "hidden_size": info.hidden_size,
        "ffn_hidden_size": info.config.intermediate_size,
        "num_attention_heads": info.heads,
        "num_query_groups": info.key_heads,
        "kv_channels": info.query_size // info.heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": info.config.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        **_SETTINGS[info.config.model_type](info.config),
    }


def is_latent(info: ModelInfo) -> bool:
    """Whether its attention is multi-head latent attention."""
    return "multi_latent_attention" in architecture(info)


def routed_layers(info: ModelInfo) -> list[int]:
    """The layers that have experts."""
    return [int(name.split(".")[2]) for name in info.routers]


class Rotary(NamedTuple):
    """RoPE as transformers computes it. Megatron's own scaling fixes most of its settings."""

    frequencies: Tensor
    factor: float
    """On the part of queries and keys that is rotated."""
    partial: bool
    """Whether that is only the first part of each head."""


def rotary(info: ModelInfo) -> Rotary:
    rope = info.config.rope_parameters
    share = rope.get("partial_rotary_factor", 1)
    if rope["rope_type"] != "default":
        frequencies, factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](info.config)
        return Rotary(frequencies, factor, share != 1)
    size = info.config.qk_rope_head_dim if is_latent(info) else int(info.query_size // info.heads * share)
    return Rotary(1 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0, share != 1)


def unsupported(info: ModelInfo) -> str | None:
    """Why this engine would compute something other than transformers does."""
    config = info.config
    if config.model_type not in _SETTINGS:
        return f"its family is {config.model_type}, and there are {', '.join(_SETTINGS)}"
    for name, value in _FIXED.items():
        if (actual := getattr(config, name, value)) != value:
            return f"it has {name}={actual}"
    sizes = architecture(info)
    if getattr(config, "attention_bias", False) and not sizes.get("add_qkv_bias"):
        return "it has attention_bias=True"
    if (kind := config.rope_parameters["rope_type"]) not in _ROPE_TYPES:
        return f"it has rope_type={kind}, and there are {', '.join(_ROPE_TYPES)}"
    if (
        share := config.rope_parameters.get("partial_rotary_factor", 1)
    ) != 1 and config.model_type not in _PARTIAL_ROPE:
        return f"it has partial_rotary_factor={share}"
    if is_latent(info) and info.key_heads != info.heads:
        return f"it has latent attention with num_key_value_heads={info.key_heads} for {info.heads} heads"
    if sizes.get("moe_shared_expert_intermediate_size") == 0:
        return "it has n_shared_experts=0"
    if sizes.get("moe_router_pre_softmax") is False and config.num_experts_per_tok == 1:
        return "it has norm_topk_prob=True with num_experts_per_tok=1"
    return info.special_layers
