"""From `model.path` to a model and its tokenizer. Whatever can't be loaded is a `ConfigError`."""

import contextlib
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from rl_config import ConfigError, ModelConfig
from rl_controller.models.causal_lm import CausalLM
from rl_controller.models.device import Device
from rl_controller.models.info import ModelInfo


def load_info(model: ModelConfig) -> ModelInfo:
    """Reads the model's configuration, and no weights."""
    with _loading(model, "configuration") as (path, options):
        config = AutoConfig.from_pretrained(path, **options)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not model.trust_remote_code:
        raise ConfigError(f"model.path: {path} is a {config.model_type} model, not a causal language model.")
    try:
        generation = GenerationConfig.from_pretrained(path)
    except OSError:
        generation = None
    return ModelInfo.of(config, generation)


def load_tokenizer(model: ModelConfig) -> PreTrainedTokenizerBase:
    with _loading(model, "tokenizer") as (path, options):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(path, **options)
    # Where the files are missing, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ConfigError(f"model.path: {path} has no tokenizer files.")
    return tokenizer


def load_model(model: ModelConfig, device: Device | None = None, dtype: torch.dtype | None = None) -> CausalLM:
    """Loads the weights onto `device`, in `dtype` or else in the type that `model.dtype` means there."""
    device = device or Device.select()
    with _loading(model, "weights") as (path, options):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            path, dtype=dtype or device.compute_dtype(model.dtype), output_loading_info=True, **options
        )
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(f"model.path: {path} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return CausalLM(module.to(device.place), device)


@contextlib.contextmanager
def _loading(model: ModelConfig, part: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not model.path:
        raise ConfigError("model.path is required: a Hugging Face model id, or a folder in that format.")
    try:
        yield model.path, {"trust_remote_code": model.trust_remote_code}
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"model.path: {model.path} comes with its own code. If you trust it, set model.trust_remote_code=true."
            ) from error
        where = "" if Path(model.path).exists() else ", which is no folder. If it is a model id, check its spelling"
        cause = textwrap.shorten(str(error), 400, placeholder=" ...")
        raise ConfigError(f"model.path: can't load the {part} of {model.path}{where}. {cause}") from error
