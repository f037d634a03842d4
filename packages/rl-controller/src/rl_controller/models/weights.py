"""Reads a model's weights one at a time, for a process that can't hold them all."""

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

from rl_config import ConfigError, ModelConfig
from rl_controller.models.loading import load_skeleton, refuse_missing
from rl_controller.models.source import loading, weight_files


def read_weights(model: ModelConfig, stored_names: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Parameters and stored buffers under their in-memory names, in the type that they are stored in.

    A tensor is mapped from its file, so taking a slice of it reads no more. Only those that transformers builds
    from several, such as a layer's experts, are read whole. A tied weight comes under its first name, once for each
    time that it is stored; with `stored_names`, under the names that it is stored as.
    """
    module = load_skeleton(model)
    if getattr(module.config, "quantization_config", None):
        raise ConfigError(f"model.path: {model.path} is quantized, so it can't be read for sharding.")
    wanted = module.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(wanted.items())}
    missing = set(first_names.values())
    with loading(model, "weights"):
        for name, tensor in _converted(module, _files_by_key(model)):
            if name not in wanted:
                continue
            if tensor.shape != wanted[name].shape:
                raise ValueError(f"{name} has the shape {[*tensor.shape]}, not {[*wanted[name].shape]}.")
            missing.discard(first := first_names[id(wanted[name])])
            yield name if stored_names else first, tensor
    refuse_missing(model, missing)


def stored_layers(skeleton: PreTrainedModel, weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Back from in-memory names and layouts, a layer at a time: some families store several of its weights as one."""
    for _, layer in itertools.groupby(weights, key=lambda item: re.sub(r"(?<=\.)(\d+)\..*", r"\1", item[0])):
        yield core.revert_weight_conversion(skeleton, dict(layer))


def _converted(module: PreTrainedModel, files: dict[str, str]) -> Iterator[tuple[str, Tensor]]:
    """Applies transformers' own rules for the names and layouts of stored weights."""
    rules, wanted, prefix = get_model_conversion_mapping(module), module.state_dict(), module.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, core.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core.WeightConverter)]
    sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
    for key in sorted(files, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name in wanted:
            sources[name].append((key, pattern))

    for name, keys in sources.items():
        opened = {file: _open(file) for file in {files[key] for key, _ in keys}}
        if keys[0][1] is None:
            yield name, opened[files[keys[0][0]]].get_tensor(keys[0][0])
            continue
        converter: Any = copy.deepcopy(next(rule for rule in converters if keys[0][1] in rule.source_patterns))
        for key, pattern in keys:
            converter.add_tensor(name, key, pattern, opened[files[key]].get_tensor(key))
        for target, value in converter.convert(name, model=module, config=module.config).items():
            yield target, value[0] if isinstance(value, list) else value


def _files_by_key(model: ModelConfig) -> dict[str, str]:
    return {key: str(file) for file in weight_files(model) for key in _open(str(file)).keys()}  # noqa: SIM118


class _TorchFile(dict[str, Tensor]):
    get_tensor = dict.__getitem__


def _open(file: str) -> Any:
    if file.endswith(".safetensors"):
        return safe_open(file, "pt")
    return _TorchFile(torch.load(file, "cpu", weights_only=True, mmap=True))
