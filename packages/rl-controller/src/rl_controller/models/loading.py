"""From `model.path` to a model and its tokenizer. Whatever can't be loaded is a `ConfigError`."""

import contextlib
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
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
from rl_controller.models.vision import FAMILIES, sees


def model_class(config: Any) -> Any:
    return AutoModelForImageTextToText if sees(config) else AutoModelForCausalLM


def load_info(model: ModelConfig) -> ModelInfo:
    """Reads the model's configuration, and no weights."""
    module = load_skeleton(model)
    return replace(ModelInfo.of(module), adapter=Adapter.of(module, model.lora) if model.lora.rank else None)


def load_skeleton(model: ModelConfig) -> PreTrainedModel:
    """The float32 model on the meta device. The Hub is asked only if its configuration isn't in the cache."""
    with loading(model, "configuration") as (path, options):
        config = AutoConfig.from_pretrained(source := _source(path, model), **options)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not (model.trust_remote_code or sees(config)):
            raise ConfigError(
                f"model.path: {path} is a {config.model_type} model, not a causal language model "
                f"or one of the vision-language families {', '.join(FAMILIES)}."
            )
        with torch.device("meta"):
            module: PreTrainedModel = model_class(config).from_config(config, dtype=torch.float32, **options)
    with contextlib.suppress(OSError):
        module.generation_config = GenerationConfig.from_pretrained(source)
    return module


def _source(path: str, model: ModelConfig) -> str:
    # A model's own code may be missing from the cache that has its configuration.
    return path if model.trust_remote_code else _cached_folder(path) or path


def _cached_folder(path: str) -> str | None:
    """`local_files_only` wouldn't do: the Hub's client still makes a request of its own about once a day."""
    with contextlib.suppress(ValueError):  # It isn't a model id.
        if not Path(path).exists() and isinstance(file := try_to_load_from_cache(path, "config.json"), str):
            return str(Path(file).parent)
    return None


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
        loaded: Any = model_class(AutoConfig.from_pretrained(_source(path, model), **options)).from_pretrained(
            path, dtype=dtype or device.compute_dtype(model.dtype), output_loading_info=True, **options
        )
    module, report = loaded
    refuse_missing(model, report["missing_keys"])
    return CausalLM(module.to(device.place), device)


def refuse_missing(model: ModelConfig, names: Collection[str]) -> None:
    if names:
        raise ConfigError(f"model.path: {model.path} lacks {len(names)} of the model's weights, such as {min(names)}.")


@contextlib.contextmanager
def loading(model: ModelConfig, part: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Gives the path and transformers' options, and turns a failure to read `part` into a `ConfigError`."""
    if not model.path:
        raise ConfigError("model.path is required: a Hugging Face model id, or a folder in that format.")
    try:
        yield model.path, {"trust_remote_code": model.trust_remote_code}
    except ConfigError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"model.path: {model.path} comes with its own code. If you trust it, set model.trust_remote_code=true."
            ) from error
        if "torchvision" in str(error).lower() and not find_spec("torchvision"):
            raise ConfigError(
                f"model.path: the {part} of {model.path} needs torchvision, which is not installed. "
                "Install rl-trainer[vision]; in a clone, use `uv run --extra vision rl ...`."
            ) from error
        where = "" if Path(model.path).exists() else ", which is no folder. If it is a model id, check its spelling"
        cause = textwrap.shorten(str(error), 400, placeholder=" ...")
        raise ConfigError(f"model.path: can't load the {part} of {model.path}{where}. {cause}") from error
