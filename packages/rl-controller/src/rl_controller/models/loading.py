"""From `model.path` to a model and its tokenizer. Whatever can't be loaded is a `ConfigError`."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from rl_config import ConfigError, ModelConfig
from rl_controller.models.adapter import Adapter
from rl_controller.models.causal_lm import CausalLM
from rl_controller.models.device import Device
from rl_controller.models.info import ModelInfo
from rl_controller.models.source import cached_folder, exact_dtype, source_folder
from rl_controller.models.source import loading as loading
from rl_controller.models.vision.tower import FAMILIES, sees


def model_class(config: Any) -> Any:
    return AutoModelForImageTextToText if sees(config) else AutoModelForCausalLM


def load_info(model: ModelConfig) -> ModelInfo:
    """Reads the model's configuration, and no weights."""
    module = load_skeleton(model)
    return replace(ModelInfo.of(module), adapter=Adapter.of(module, model.lora) if model.lora.rank else None)


def load_skeleton(model: ModelConfig) -> PreTrainedModel:
    """The float32 model on the meta device. The Hub is asked only if its configuration isn't in the cache."""
    with loading(model, "configuration") as (path, options):
        config = AutoConfig.from_pretrained(source := _configuration_source(model), **options)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not (model.trust_remote_code or sees(config)):
            raise ConfigError(
                f"model.path: {path} is a {config.model_type} model, not a causal language model "
                f"or one of the vision-language families {', '.join(FAMILIES)}."
            )
        with torch.device("meta"):
            module: PreTrainedModel = model_class(config).from_config(
                config, dtype=torch.float32, trust_remote_code=model.trust_remote_code
            )
    with contextlib.suppress(OSError):
        module.generation_config = GenerationConfig.from_pretrained(source, revision=options["revision"])
    return module


def _configuration_source(model: ModelConfig) -> str:
    # A model's own code may be missing from the cache that has its configuration, and must be of the same revision.
    return str(source_folder(model) if model.trust_remote_code else cached_folder(model) or model.path)


def load_tokenizer(model: ModelConfig) -> PreTrainedTokenizerBase:
    with loading(model, "tokenizer") as (path, options):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(path, **options)
    # Where the files are missing, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ConfigError(f"model.path: {path} has no tokenizer files.")
    return tokenizer


def load_model(model: ModelConfig, device: Device | None = None, dtype: torch.dtype | None = None) -> CausalLM:
    """Loads the weights onto `device`, in `dtype` or else in the type that `model.dtype` means there."""
    device = device or Device.select()
    with loading(model, "weights") as (path, options):
        loaded: Any = model_class(AutoConfig.from_pretrained(_configuration_source(model), **options)).from_pretrained(
            path, dtype=dtype or device.compute_dtype(exact_dtype(model)), output_loading_info=True, **options
        )
    module, report = loaded
    refuse_missing(model, report["missing_keys"])
    return CausalLM(module.to(device.place), device)


def refuse_missing(model: ModelConfig, names: Collection[str]) -> None:
    if names:
        raise ConfigError(f"model.path: {model.path} lacks {len(names)} of the model's weights, such as {min(names)}.")
