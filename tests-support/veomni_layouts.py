"""The `veomni` backend's rows in the engines' contract suite. A layout holds the arguments of its `Layout`."""

LANGUAGE, VALUE = ["language_model"], ["value_model"]
RECOMPUTED = {"gradient_checkpointing": True}

LAYOUTS = [
    ("veomni", 1, "llama", {}, {}),
    ("veomni", 1, "qwen3-moe", {}, {}, LANGUAGE),
    ("veomni", 2, "qwen2", {}, {"head_chunk_tokens": 7}),
    ("veomni", 2, "llama", {"sequence": 2}, RECOMPUTED),
    ("veomni", 2, "qwen3-moe", {"expert": 2}, {}),
    ("veomni", 2, "qwen3-moe", {"expert": 2, "sequence": 2}, RECOMPUTED),
    ("veomni", 4, "qwen3", {"sequence": 4}, {}, LANGUAGE),
    ("veomni", 4, "qwen3-moe", {"expert": 2, "sequence": 2}, {}, VALUE),
    ("veomni", 4, "qwen3-moe", {"expert": 2}, {"shard_devices": 2}, LANGUAGE),
]
MAIN_LAYOUTS = [
    ("veomni", 1, "llama", {}, {}, LANGUAGE),
    ("veomni", 2, "llama", {"sequence": 2}, {}, VALUE),
    ("veomni", 2, "qwen3-moe", {"expert": 2}, {}, LANGUAGE),
]
RESUMES = [
    [
        ("veomni", 4, "qwen3-moe", {"expert": 2}, {}, LANGUAGE),
        ("veomni", 2, "qwen3-moe", {}, {}),
        ("fsdp", 1, "qwen3-moe", {}, {}),
    ],
    [("fsdp", 2, "qwen3-moe", {}, {}, VALUE), ("veomni", 2, "qwen3-moe", {"expert": 2}, {})],
    [("veomni", 2, "llama", {"sequence": 2}, {}, VALUE), ("veomni", 1, "llama", {}, {})],
]
