"""The `megatron` backend's rows in the engines' contract suite. A layout holds the arguments of its `Layout`.

`llama` and `five-layers` are tied, and no tensor size divides the vocabulary.
"""

LANGUAGE, VALUE = ["language_model"], ["value_model"]
PADDED, RECOMPUTED, INTERLEAVED = {"input_format": "bshd"}, {"gradient_checkpointing": True}, {"virtual_pipeline": 2}

LAYOUTS = [
    ("megatron", 1, "llama", {}, {}),
    ("megatron", 1, "yarn-moe", {}, PADDED, LANGUAGE),
    ("megatron", 1, "qwen2", {}, {"compile": True}, LANGUAGE),
    ("megatron", 2, "qwen3", {}, {}),
    ("megatron", 2, "qwen2", {"tensor": 2}, {"head_chunk_tokens": 7}),
    ("megatron", 2, "llama", {"pipeline": 2}, {}),
    ("megatron", 2, "llama", {"pipeline": 2}, PADDED),
    ("megatron", 2, "five-layers", {"pipeline": 2}, INTERLEAVED | RECOMPUTED, LANGUAGE),
    ("megatron", 2, "odd-heads", {"sequence": 2}, {}),
    ("megatron", 2, "qwen3-moe", {"expert": 2}, {}),
    ("megatron", 3, "five-layers", {"pipeline": 3}, {}, VALUE),
    ("megatron", 4, "llama", {"tensor": 2, "pipeline": 2}, {}),
    ("megatron", 4, "qwen3", {"tensor": 2, "sequence": 2}, PADDED, LANGUAGE),
    ("megatron", 4, "llama", {"pipeline": 2}, {}, LANGUAGE),
    ("megatron", 4, "five-layers", {"pipeline": 2}, INTERLEAVED, VALUE),
    ("megatron", 4, "yarn-moe", {"tensor": 2, "expert": 2}, RECOMPUTED, LANGUAGE),
    ("megatron", 4, "qwen3-moe", {"pipeline": 2, "sequence": 2, "expert": 2}, {}, VALUE),
    ("megatron", 4, "deepseek", {"tensor": 2, "pipeline": 2, "expert": 2}, {}),
    ("megatron", 2, "deepseek", {"sequence": 2}, PADDED | RECOMPUTED, LANGUAGE),
    ("megatron", 4, "glm", {"tensor": 2, "pipeline": 2, "expert": 2}, {}),
]
MAIN_LAYOUTS = [
    ("megatron", 1, "llama", {}, {}, LANGUAGE),
    ("megatron", 2, "qwen3-moe", {"expert": 2}, {}, VALUE),
    ("megatron", 2, "llama", {"pipeline": 2}, {}, LANGUAGE),
    ("megatron", 2, "qwen2", {"tensor": 2}, {}, LANGUAGE),
]
RESUMES = [
    [
        ("megatron", 2, "qwen3-moe", {"expert": 2}, {}, LANGUAGE),
        ("megatron", 1, "qwen3-moe", {}, {}),
        ("fsdp", 1, "qwen3-moe", {}, {}),
    ],
    [("megatron", 2, "deepseek", {"pipeline": 2}, {}, LANGUAGE), ("fsdp", 1, "deepseek", {}, {})],
    [("fsdp", 2, "qwen2", {}, {}, VALUE), ("megatron", 2, "qwen2", {"tensor": 2}, {})],
    [("megatron", 4, "llama", {"pipeline": 2}, {}, LANGUAGE), ("megatron", 2, "llama", {"tensor": 2}, {})],
]
