"""A model's configuration, and the model without its weights."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from rl_config import ConfigError, ModelConfig
from rl_controller.models import compat
from rl_controller.models.dequantizing import can_dequantize, quantization_of
from rl_controller.models.source import base_of, cached_folder, find_cached_first, loading, source_folder
from rl_controller.models.vision.tower import FAMILIES, sees
from rl_controller.models.wrappers import drop_towers, is_wrapper, model_class


def published_config(model: ModelConfig) -> Any:
    """What `config.json` says; of an adapter, its base's. The Hub is asked only if that isn't in the cache."""
    model = base_of(model)
    with loading(model, "configuration") as (path, options):
        # A model's own code may be missing from the cache that has its configuration, and must be of the same revision.
        source = source_folder(model) if model.trust_remote_code else cached_folder(model) or path
        return AutoConfig.from_pretrained(str(source), **options)


def is_dequantized(model: ModelConfig) -> bool:
    """Whether its files hold FP8 or MXFP4, which we read as plain weights."""
    return can_dequantize(quantization_of(published_config(model)))


def load_skeleton(model: ModelConfig, towers: bool = False) -> PreTrainedModel:
    """The float32 model on the meta device. A wrapper has its `towers` only if they are asked for."""
    model, config = base_of(model), published_config(model)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not (
        model.trust_remote_code or sees(config) or is_wrapper(config)
    ):
        raise ConfigError(
            f"model.path: {model.path} is a {config.model_type} model, not a causal language model, a wrapper around "
            f"one, or one of the vision-language families {', '.join(FAMILIES)}."
        )
    with loading(model, "configuration"), torch.device("meta"):
        module: PreTrainedModel = model_class(config, towers).from_config(
            _as_loaded(config), dtype=torch.float32, trust_remote_code=model.trust_remote_code
        )
    if not towers:
        drop_towers(module)
    with loading(model, "generation settings"):
        if file := find_cached_first(model, "generation_config.json"):
            module.generation_config = GenerationConfig.from_pretrained(file.parent)
    return module


def compute_buffers(module: PreTrainedModel) -> dict[str, Tensor]:
    """Gives a skeleton the buffers that a model's files don't hold, such as RoPE's frequencies, and returns them."""
    stored = module.state_dict(keep_vars=True)
    for tensor in stored.values():
        compat.mark_initialized(tensor)
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if name not in stored and buffer.is_meta:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, torch.empty_like(buffer, device="cpu"))
    module.initialize_weights()
    return {name: buffer for name, buffer in module.named_buffers() if name not in stored}


def _as_loaded(config: Any) -> Any:
    """Without a quantization that reading the weights undoes."""
    if not can_dequantize(quantization_of(config)):
        return config
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config
