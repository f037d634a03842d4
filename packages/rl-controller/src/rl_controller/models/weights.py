"""Reads a model's weights one at a time, for a process that can't hold them all."""

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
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
        for name, tensor in _converted(module, StoredTensors(model)):
            if name not in wanted:
                continue
            if tensor.shape != wanted[name].shape:
                raise ValueError(f"{name} has the shape {[*tensor.shape]}, not {[*wanted[name].shape]}.")
            missing.discard(first := first_names[id(wanted[name])])
            yield name if stored_names else first, tensor
    refuse_missing(model, missing)


def stored_layers(skeleton: PreTrainedModel, weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Back from in-memory names and layouts, to those of the family's published models."""
    for layer in by_layer(weights):
        yield core.revert_weight_conversion(skeleton, layer)


def by_layer(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """A layer at a time: some families store several of its weights as one."""
    for _, layer in itertools.groupby(weights, key=lambda item: re.sub(r"(?<=\.)(\d+)\..*", r"\1", item[0])):
        yield dict(layer)


class StoredTensors:
    """The tensors in a model's files, by the keys that they have there."""

    def __init__(self, model: ModelConfig) -> None:
        with loading(model, "weights"):
            self.files = {key: file for file in weight_files(model) for key in _open(file).keys()}  # noqa: SIM118

    def read(self, keys: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Each is mapped from its file, which stays mapped for no longer than these tensors live."""
        opened = {file: _open(file) for file in {self.files[key] for key in keys}}
        for key in keys:
            yield key, opened[self.files[key]].get_tensor(key)


class Naming:
    """transformers' own rules for the names and layouts of one model's stored weights."""

    def __init__(self, module: PreTrainedModel) -> None:
        rules = get_model_conversion_mapping(module)
        self._module, self._wanted = module, module.state_dict()
        self._renamings = [rule for rule in rules if isinstance(rule, core.WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, core.WeightConverter)]

    def sources(self, keys: Iterable[str]) -> dict[str, list[tuple[str, str | None]]]:
        """For each in-memory name, the keys that it is loaded from, each with its converter's pattern or None.

        A key that the model doesn't load is left out, and one that is split comes under its first part's name.
        """
        sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        prefix, wanted = self._module.base_model_prefix, self._wanted
        for key in sorted(keys, key=core.dot_natural_key):
            name, pattern = core.rename_source_key(key, self._renamings, self.converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name in wanted:
                sources[name].append((key, pattern))
        return dict(sources)


def _converted(module: PreTrainedModel, stored: StoredTensors) -> Iterator[tuple[str, Tensor]]:
    naming = Naming(module)
    for name, keys in naming.sources(stored.files).items():
        tensors = dict(stored.read([key for key, _ in keys]))
        if keys[0][1] is None:
            yield name, tensors[keys[0][0]]
            continue
        converter: Any = copy.deepcopy(next(rule for rule in naming.converters if keys[0][1] in rule.source_patterns))
        for key, pattern in keys:
            converter.add_tensor(name, key, pattern, tensors.pop(key))
        for target, value in converter.convert(name, model=module, config=module.config).items():
            yield target, value[0] if isinstance(value, list) else value


class _TorchFile(dict[str, Tensor]):
    get_tensor = dict.__getitem__


def _open(file: Path) -> Any:
    if file.suffix == ".safetensors":
        return safe_open(file, "pt")
    return _TorchFile(torch.load(file, "cpu", weights_only=True, mmap=True))
