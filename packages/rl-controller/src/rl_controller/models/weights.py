"""Reads a model's weights one at a time, for a process that can't hold them all."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from rl_config import ConfigError, ModelConfig
from rl_controller.models.adapter_files import read_updates
from rl_controller.models.dequantizing import can_dequantize, dequantized, plain_keys, quantization_of
from rl_controller.models.naming import Keys, Naming, by_layer
from rl_controller.models.skeleton import load_skeleton, published_config
from rl_controller.models.source import base_of, loading, weight_files


def read_weights(
    model: ModelConfig, stored_names: bool = False, towers: bool = False, rows: Mapping[str, range] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Parameters and stored buffers under their in-memory names, in the type that they are stored in.

    A tensor is mapped from its file, so taking a slice of it reads no more. Only those that are computed are read
    whole: a layer's experts, FP8 or MXFP4 weights, and those that an adapter folder changes. A tied weight comes once,
    under its first name; with `stored_names`, under each name that it is stored as. See `load_skeleton` for `towers`.

    Of a weight that `rows` names, only that range of its first axis comes, or nothing if the range is empty. So a rank
    neither reads nor dequantizes the layers and the experts that others hold.
    """
    module = load_skeleton(model, towers)
    updates, model = read_updates(model, module), base_of(model)
    wanted, naming, stored = module.state_dict(keep_vars=True), Naming(module), StoredTensors(model)
    first_names = {id(tensor): name for name, tensor in reversed(wanted.items())}
    uses, tied = Counter(map(id, wanted.values())), dict[str, Tensor]()
    missing, rows = set(first_names.values()), rows or {}
    with loading(model, "weights"):
        for source, keys in naming.sources(stored.files).items():
            if source in rows and not rows[source]:
                missing.discard(source)
                continue
            narrowed = source in rows and source not in updates and _is_by_expert(keys, len(wanted[source]))
            if narrowed:
                keys = [(key, pattern) for key, pattern in keys if _expert_of(key) in rows[source]]
            for name, tensor in naming.loaded(source, keys, dict(stored.read([key for key, _ in keys]))):
                if name not in wanted:
                    continue
                shape = [len(rows[name]), *wanted[name].shape[1:]] if narrowed else [*wanted[name].shape]
                if [*tensor.shape] != shape:
                    raise ValueError(f"{name} has the shape {[*tensor.shape]}, not {shape}.")
                missing.discard(first := first_names[id(wanted[name])])
                if not stored_names and uses[id(wanted[name])] > 1:
                    if first in tied:
                        _require_equal(model, first, tied[first], tensor)
                        continue
                    tied[first] = tensor
                if name in updates:
                    tensor = updates[name].added_to(tensor.float())
                if name in rows and not narrowed:
                    tensor = tensor[rows[name].start : rows[name].stop]
                yield name if stored_names else first, tensor
    refuse_missing(model, missing)


def refuse_missing(model: ModelConfig, names: Collection[str]) -> None:
    if names:
        raise ConfigError(f"model.path: {model.path} lacks {len(names)} of the model's weights, such as {min(names)}.")


class StoredTensors:
    """The tensors in a model's files, by the keys that they have there. FP8 and MXFP4 appear as plain weights."""

    def __init__(self, model: ModelConfig) -> None:
        self._quantization = quantization_of(published_config(model))
        if self._quantization and not can_dequantize(self._quantization):
            raise ConfigError(f"model.path: can't read {model.path}, {unreadable(self._quantization)}")
        with loading(model, "weights"):
            self._files = {key: file for file in weight_files(model) for key in _open(file).keys()}  # noqa: SIM118
        self._parts = plain_keys(self._files) if self._quantization else {key: (key,) for key in self._files}
        self.files = {key: self._files[parts[0]] for key, parts in self._parts.items()}

    def read(self, keys: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Each is mapped from its file, which stays mapped for no longer than these tensors live."""
        opened = {file: _open(file) for file in {self._files[part] for key in keys for part in self._parts[key]}}
        for key in keys:
            parts = [opened[self._files[part]].get_tensor(part) for part in self._parts[key]]
            yield key, dequantized(self._parts[key][0], self._quantization, *parts) if self._quantization else parts[0]


def unreadable(quantization: dict[str, Any]) -> str:
    """The end of a sentence about a model whose quantization we can't undo."""
    return (
        f"which is quantized with {quantization.get('quant_method', 'an unknown method')}. Of quantized models, only "
        "FP8 and MXFP4 train. Name the unquantized one; model.quantization=nf4 holds it in 4 bits under LoRA."
    )


class StoredForm:
    """The way back from in-memory names and layouts to those of a model's files, which any reader of it takes."""

    def __init__(self, model: ModelConfig) -> None:
        self.skeleton = load_skeleton(model)
        self._model, self._naming = model, Naming(self.skeleton)

    def layers(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """A layer at a time. A tied weight comes under the name that it is given, whether or not that is stored."""
        for layer in by_layer(weights):
            yield dict(self._naming.stored(layer, self._sources))

    @functools.cached_property
    def _sources(self) -> dict[str, Keys]:
        return self._naming.sources(StoredTensors(self._model).files)


def _expert_of(key: str) -> int | None:
    found = re.search(r"\.experts\.(\d+)\.", key)
    return int(found[1]) if found else None


def _is_by_expert(keys: Keys, experts: int) -> bool:
    """Whether a stack is stored as a tensor for each of exactly so many experts."""
    return {_expert_of(key) for key, _ in keys} == set(range(experts))


def _require_equal(model: ModelConfig, name: str, first: Tensor, second: Tensor) -> None:
    if not torch.equal(first, second.to(first.dtype)):
        raise ConfigError(
            f"model.path: {model.path} stores different weights for {name} and for what is tied to it. "
            "Set tie_word_embeddings to false in its config.json."
        )


class _TorchFile(dict[str, Tensor]):
    get_tensor = dict.__getitem__


def _open(file: Path) -> Any:
    if file.suffix == ".safetensors":
        return safe_open(file, "pt")
    return _TorchFile(torch.load(file, "cpu", weights_only=True, mmap=True))
