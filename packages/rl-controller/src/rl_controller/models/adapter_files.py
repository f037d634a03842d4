"""LoRA adapters in peft's format: reading a folder's as updates of its base, and writing updates as one."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from rl_config import ConfigError, ModelConfig
from rl_controller.models.adapter import Adapter
from rl_controller.models.matrices import Matrix, Update, matrices_of
from rl_controller.models.naming import Naming
from rl_controller.models.skeleton import published_config
from rl_controller.models.source import ADAPTER_CONFIG, adapter_file, adapter_settings, base_of, loading
from rl_controller.models.wrappers import published_prefix

_ROOT = "base_model.model."
# peft wraps a module of experts once for each of its weights, the first innermost.
_INNER = ".base_layer"
_FACTOR = re.compile(rf"{re.escape(_ROOT)}(.+)\.lora_[AB]\.weight")
# Other ways to initialise also change the base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read_updates(model: ModelConfig, skeleton: PreTrainedModel) -> dict[str, Update]:
    """What an adapter folder adds to its base, by the weight's name. Empty for any other model."""
    if not (settings := adapter_settings(model)):
        return {}
    if variant := _variant(settings):
        raise _needs_merging(model, f"it has {variant}")
    with loading(model, "adapter"):
        file = adapter_file(model)
        tensors = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    if others := [key for key in tensors if not _FACTOR.fullmatch(key)]:
        raise _needs_merging(model, f"it holds {min(others)}")

    matrices, naming, updates = matrices_of(skeleton), Naming(skeleton), {}
    for layer in sorted({_FACTOR.sub(r"\1", key) for key in tensors}):
        keys = [f"{_ROOT}{layer}.lora_{factor}.weight" for factor in "AB"]
        if absent := [key for key in keys if key not in tensors]:
            raise ConfigError(f"model.path: the adapter {model.path} lacks {absent[0]}.")
        down, up = (tensors[key] for key in keys)
        if not (name := _weight_of(layer, settings, naming, matrices)):
            if up.any():
                raise _needs_merging(model, f"it changes {layer}, which can't be adapted in {base_of(model).path}")
            continue
        matrix, count = matrices[name], matrices[name].experts or 1
        rank = len(down) // count
        if (down.shape, up.shape) != ((count * rank, matrix.inputs), (matrix.outputs, count * rank)):
            raise ConfigError(f"model.path: the adapter {model.path} doesn't fit {name} of {base_of(model).path}.")
        if matrix.experts:
            down, up = down.unflatten(0, (count, rank)), up.unflatten(1, (rank, count)).permute(2, 0, 1)
        updates[name] = Update(down, up, _scale(settings, name.removesuffix(".weight"), rank), matrix.transposed)
    if missing := _targeted(settings, matrices) - updates.keys():
        raise ConfigError(f"model.path: the adapter {model.path} lacks its factors for {min(missing)}.")
    return updates


def write_updates(
    model: ModelConfig,
    skeleton: PreTrainedModel,
    adapter: Adapter,
    updates: Mapping[str, Update],
    head: Mapping[str, Tensor],
    folder: Path,
) -> None:
    """Writes an adapter that peft loads onto the model's base, in the class that it was published in."""
    base = base_of(model)
    ours, published = ("", "") if head else published_prefix(published_config(base), skeleton)
    # Such a model is often loaded without its tower too. With both sets of keys, the adapter fits either class.
    both = published == "model.language_model."
    tensors, modules, parameters = {f"{_ROOT}{name}": tensor for name, tensor in head.items()}, [], []
    for name, matrix in adapter.matrices.items():
        down, up = updates[name].down, updates[name].up
        layer = name.removeprefix(ours).rpartition(".")[0]
        # In full, or peft would take `gate_proj` to mean a mixture's experts too.
        target = ("" if both else published) + name.removeprefix(ours)
        if matrix.experts:
            beside = [other for other in adapter.experts if other.rpartition(".")[0] == name.rpartition(".")[0]]
            layer += _INNER * beside[::-1].index(name)
            down, up = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
            parameters.append(target)
        else:
            modules.append(target.removesuffix(".weight"))
        for prefix in (published, ours) if both else (published,):
            tensors |= {f"{_ROOT}{prefix}{layer}.lora_A.weight": down, f"{_ROOT}{prefix}{layer}.lora_B.weight": up}
    settings = {
        "base_model_name_or_path": base.path,
        "revision": base.revision,
        "peft_type": "LORA",
        "task_type": "TOKEN_CLS" if head else "CAUSAL_LM",
        **peft_settings(adapter),
        "target_modules": modules,
    }
    if parameters:
        settings["target_parameters"] = parameters
    folder.mkdir(exist_ok=True)
    tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2))


def peft_settings(adapter: Adapter) -> dict[str, Any]:
    """The arguments of peft's `LoraConfig` for the adapter's linear layers."""
    linear = adapter.without_experts().matrices
    return {
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": [name.removesuffix(".weight") for name in linear],
        "fan_in_fan_out": any(matrix.transposed for matrix in linear.values()),
    }


def _variant(settings: Mapping[str, Any]) -> str | None:
    """A setting with which the adapter is more than a low-rank sum on the base as it was published."""
    if settings.get("peft_type") != "LORA":
        return f"peft_type={settings.get('peft_type')}"
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        return f"init_lora_weights={settings['init_lora_weights']}"
    for name, value in settings.items():
        is_variant = re.fullmatch(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication", name)
        if value and is_variant and name not in ("use_rslora", "eva_config"):
            return name
    return None


def _needs_merging(model: ModelConfig, reason: str) -> ConfigError:
    return ConfigError(
        f"model.path: {model.path} is an adapter that a run can't go on from as it is, since {reason}. "
        f"Merge it with `rl export {model.path} --output merged`, and set model.path=merged."
    )


def _weight_of(layer: str, settings: Mapping[str, Any], naming: Naming, matrices: Mapping[str, Matrix]) -> str | None:
    """The weight that peft's `layer` changes. The adapter may be from another class or version of the same model."""
    module, depth = layer.replace(_INNER, ""), layer.count(_INNER)
    for name, [(_, converter)] in naming.sources([f"{module}.weight"]).items():
        if name in matrices and converter is None and not depth:
            return name
    targets = {target.rpartition(".")[2] for target in settings.get("target_parameters") or ()}
    found = naming.sources([f"{module}.{target}" for target in targets])
    outermost_first = [name for name, matrix in reversed(list(matrices.items())) if matrix.experts and name in found]
    return outermost_first[depth] if depth < len(outermost_first) else None


def _scale(settings: Mapping[str, Any], layer: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    alpha = next(alphas, settings.get("lora_alpha", 8))
    return float(alpha / (rank**0.5 if settings.get("use_rslora") else rank))


def _targeted(settings: Mapping[str, Any], matrices: Mapping[str, Matrix]) -> set[str]:
    """The weights that the settings name outright."""
    modules = settings.get("target_modules")
    if not isinstance(modules, list) or settings.get("layers_to_transform") is not None:
        modules = []
    if settings.get("exclude_modules"):
        modules = []
    targets = [*(f"{module}.weight" for module in modules), *(settings.get("target_parameters") or ())]
    endings = tuple(f".{target}" for target in targets)
    return {name for name in matrices if f".{name}".endswith(endings)}
