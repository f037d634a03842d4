"""From `model.path` to a model and its tokenizer. Whatever can't be loaded is a `ConfigError`."""

import re
from collections import deque
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from rl_config import ConfigError, ModelConfig
from rl_controller.models import compat
from rl_controller.models.adapter import Adapter
from rl_controller.models.adapter_files import read_updates
from rl_controller.models.causal_lm import CausalLM
from rl_controller.models.device import Device
from rl_controller.models.info import ModelInfo
from rl_controller.models.nf4 import Nf4Weight, put_quantized, quantizable
from rl_controller.models.skeleton import compute_buffers, is_dequantized, load_skeleton, published_config
from rl_controller.models.source import ADAPTER_FOLDER, adapter_settings, base_of, exact_dtype, holder_of, is_merged
from rl_controller.models.source import loading as loading
from rl_controller.models.weights import read_weights, refuse_missing
from rl_controller.models.wrappers import drop_towers, dropped_towers, model_class


def load_info(model: ModelConfig) -> ModelInfo:
    """Reads the model's configuration, and none of its weights but an adapter folder's."""
    module = load_skeleton(model)
    updates = read_updates(model, module)
    return replace(
        ModelInfo.of(module),
        adapter=Adapter.of(module, model.lora, updates) if model.lora.rank else None,
        quantized_parameters=sum(module.get_parameter(name).numel() for name in quantized_names(model, module)),
    )


def quantized_names(model: ModelConfig, skeleton: PreTrainedModel) -> set[str]:
    """The weights that `model.quantization` holds in 4 bits."""
    if not model.quantization:
        return set()
    if is_merged(base := base_of(model)):
        raise ConfigError(
            f"model.quantization={model.quantization} would round away the adapter that is merged into {base.path}. "
            f"To go on from that adapter on its own base, name its folder: model.path={base.path}/{ADAPTER_FOLDER}."
        )
    if not (names := set(quantizable(skeleton))):
        raise ConfigError(f"model.quantization={model.quantization}: the layers of {model.path} have no linear ones.")
    return names


def load_tokenizer(model: ModelConfig) -> PreTrainedTokenizerBase:
    with loading(holder_of(model, "tokenizer_config.json"), "tokenizer") as (path, options):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(path, **options)
    # Where the files are missing, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ConfigError(f"model.path: {path} has no tokenizer files.")
    return tokenizer


def load_model(model: ModelConfig, device: Device | None = None, dtype: torch.dtype | None = None) -> CausalLM:
    """Loads the weights onto `device`, in `dtype` or else in the type that `model.dtype` means there."""
    device = device or Device.select()
    return CausalLM(load_module(model, device.place, dtype or device.compute_dtype(exact_dtype(model))), device)


def load_module(model: ModelConfig, place: torch.device, dtype: torch.dtype, towers: bool = False) -> PreTrainedModel:
    """The model without the checks and the fast path of `load_model`. See `load_skeleton` for `towers`."""
    if model.quantization or adapter_settings(model) or is_dequantized(model):
        return _assembled(model, place, dtype, towers)
    with loading(model, "weights") as (path, options):
        kind = model_class(published_config(model), towers)
        try:
            # Its kernels would come from the hub.
            loaded: Any = kind.from_pretrained(
                path, dtype=dtype, use_kernels=False, output_loading_info=True, **options
            )
        except RuntimeError:
            # transformers doesn't say in its error which weight is misshapen, or lacks some of its parts.
            deque(read_weights(model, stored_names=True), maxlen=0)
            raise
    module, report = loaded
    if not towers:
        drop_towers(module)
    refuse_missing(model, [name for name in report["missing_keys"] if not name.startswith(dropped_towers(module))])
    placed: PreTrainedModel = module.to(place)
    return placed


def _assembled(model: ModelConfig, place: torch.device, dtype: torch.dtype, towers: bool) -> PreTrainedModel:
    """Fills a skeleton one weight at a time, so that no device holds more than one of them before it is quantized."""
    module = load_skeleton(model, towers)
    module.config.dtype, quantized = dtype, quantized_names(model, module)
    compute_buffers(module)
    # 4 bits would round an adapter away, so it stays beside them.
    updates = read_updates(model, module) if quantized else {}
    empty, float32 = module.state_dict(keep_vars=True), compat.float32_patterns(module)
    for name, tensor in read_weights(base_of(model) if quantized else model, towers=towers):
        if name in quantized:
            put_quantized(module, name, Nf4Weight(tensor.to(place), dtype, updates.get(name)))
            continue
        if name in updates:
            tensor = updates[name].added_to(tensor.float())
        if isinstance(weight := empty[name], nn.Parameter):
            wide = any(re.search(pattern, name) for pattern in float32)
            kind = dtype if weight.is_floating_point() and not wide else weight.dtype
            tensor = nn.Parameter(tensor.to(place, kind, copy=True), weight.requires_grad)
        else:
            tensor = tensor.to(place, weight.dtype, copy=True)
        # Unlike an assignment, this reaches every module that shares the weight.
        torch.utils.swap_tensors(weight, tensor)
    placed: PreTrainedModel = nn.Module.to(module, place).eval()
    return placed
