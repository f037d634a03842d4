"""A small model with random weights and a large one's architecture."""

import copy
import math
from pathlib import Path
from typing import Any

import torch

from rl_config import ConfigError, EngineConfig, ModelConfig
from rl_controller.models import ModelInfo, model_class

VOCABULARY = 1024
_HEAD_SIZE = 32


def write_shrunken(model: ModelConfig, info: ModelInfo, layers: int, folder: Path) -> None:
    """Heads and experts keep their numbers, since layouts divide those. Widths, depth and the vocabulary shrink."""
    if info.sees:
        raise ConfigError(f"Can't shrink {model.path}, a vision-language model. Check it whole, with --no-shrink.")
    config = copy.deepcopy(info.config)
    text: Any = config.get_text_config()
    hidden = min(info.hidden_size, info.heads * _HEAD_SIZE)
    sizes = {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "head_dim": _HEAD_SIZE,
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), _HEAD_SIZE),
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 2 * _HEAD_SIZE),
        "first_k_dense_replace": 1,
        "intermediate_size": 2 * hidden,
        "moe_intermediate_size": 2 * _HEAD_SIZE,
    }
    for name, size in sizes.items():
        if isinstance(original := getattr(text, name, None), int):
            setattr(text, name, min(original, size))
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:layers]
    text.bos_token_id = text.eos_token_id = text.pad_token_id = None
    # Weights this large make the output depend on the context, so that attending wrongly shows.
    text.initializer_range = hidden**-0.5
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            small = model_class(config).from_config(
                config, dtype=torch.float32, trust_remote_code=model.trust_remote_code
            )
            for name, weight in small.named_parameters():
                if name.endswith("bias"):
                    torch.nn.init.normal_(weight, std=0.1)
        small.save_pretrained(folder)
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"Can't shrink {model.path}: {error} Check it whole, with --no-shrink.") from error


def fewest_layers(info: ModelInfo, engine: EngineConfig) -> int:
    """One for each pipeline stage, and one of each kind."""
    stages = engine.parallel.pipeline * (engine.options.get("virtual_pipeline") or 1)
    kinds = list(getattr(info.config.get_text_config(), "layer_types", None) or [])
    needed = max([2, *(kinds.index(kind) + 1 for kind in kinds)])
    return min(math.ceil(needed / stages) * stages, info.layers)
