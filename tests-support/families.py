"""Tiny text configurations of the families with windows, chunks, caps, sinks, recurrent layers and convolutions.

Each is a `model_type` and its settings. `tiny.model_path(name)` and `tiny.save_model(folder, name)` build them.
"""

WINDOW = 7

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_WINDOWED = {**_SIZES, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {
    **_SIZES,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}
_MAMBA = {**_SIZES, "mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}

# The most used families of each kind.
MAIN = {
    "qwen3.5": ("qwen3_5_text", {**_DELTA, "rope_parameters": _QWEN_ROPE}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {**_DELTA, **_QWEN_EXPERTS, "rope_parameters": _QWEN_ROPE}),
    "gemma3": ("gemma3_text", {**_WINDOWED, "query_pre_attn_scalar": 8}),
    # Its full layers have wider heads, and its last two layers use the keys and values of the first two.
    "gemma4": (
        "gemma4_text",
        {
            **_WINDOWED,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "global_head_dim": 16,
            "hidden_size_per_layer_input": 4,
            "vocab_size_per_layer_input": 64,
            "final_logit_softcapping": 30.0,
            "initializer_range": 0.1,
        },
    ),
    "gpt-oss": ("gpt_oss", {**_WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "olmo3": ("olmo3", _WINDOWED),
    "nemotron-h": (
        "nemotron_h",
        {
            **_SIZES,
            "num_hidden_layers": 4,
            "hybrid_override_pattern": "M*M-",
            "mamba_num_heads": 4,
            "mamba_head_dim": 6,
            "n_groups": 2,
            "ssm_state_size": 8,
            "chunk_size": 16,
        },
    ),
    "lfm2": ("lfm2", {**_SIZES, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
}
OTHERS = {
    "cohere2": ("cohere2", _WINDOWED),
    # Past `floor_scale` tokens, its layer without RoPE scales each query by its place.
    "llama4": (
        "llama4_text",
        {
            **_SIZES,
            "attention_chunk_size": WINDOW,
            "no_rope_layers": [1, 0],
            "floor_scale": 9,
            "attn_scale": 0.5,
            "num_local_experts": 4,
            "intermediate_size_mlp": 48,
        },
    ),
    "qwen3-next": ("qwen3_next", {**_DELTA, **_QWEN_EXPERTS}),
    "granite-hybrid": (
        "granitemoehybrid",
        {**_MAMBA, "layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 16},
    ),
    "bamba": ("bamba", {**_MAMBA, "attn_layer_indices": [1]}),
    "falcon-h1": ("falcon_h1", {**_MAMBA, "mamba_d_ssm": 32}),
    "mamba2": (
        "mamba2",
        {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    ),
}
KINDS = MAIN | OTHERS
