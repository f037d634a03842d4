"""Writes a source model's folder with new weights, each under the key and in the file that it had there."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from rl_config import ModelConfig
from rl_controller.models import (
    Naming,
    StoredTensors,
    TensorFile,
    by_layer,
    copy_files,
    dropped_towers,
    load_skeleton,
    write_config,
)
from rl_engines.checkpoint import WEIGHTS, SavedPieces
from rl_engines.world import World

Weights = Iterable[tuple[str, Tensor]]
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class WeightsNotFinite(ValueError):
    """A weight holds NaN or an infinity, so no model was written."""


def write_model(
    model: ModelConfig, skeleton: PreTrainedModel, weights: Weights, folder: Path, towers: bool = False
) -> None:
    """Writes `model` with other weights, holding one layer of them at a time.

    Args:
        model: The source.
        skeleton: The source with the engine's head. Its configuration has the type that the export is to load in.
        weights: The parameters and stored buffers under their in-memory names, those of a layer side by side.
        folder: Any model in it is replaced, once all the new weights are written.
        towers: Whether `skeleton` and `weights` include a wrapper's. Otherwise they are the source's.
    """
    original = load_skeleton(model, towers)
    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(_SourceLayout(model, original, skeleton), _finite(skeleton, weights), folder)
    copy_files(model, folder)
    dtype = str(skeleton.config.dtype).removeprefix("torch.")
    write_config(model, folder, dtype, _head_settings(original, skeleton))


def write_model_together(
    model: ModelConfig, skeleton: PreTrainedModel, weights: Weights, folder: Path, world: World
) -> None:
    """For a stream that the ranks gather together. Rank 0 writes."""
    stream = iter(weights)
    with world.together():
        try:
            if world.rank == 0:
                write_model(model, skeleton, stream, folder)
        finally:
            deque(stream, maxlen=0)


def write_checkpoint_as_model(model: ModelConfig, skeleton: PreTrainedModel, checkpoint: Path, folder: Path) -> None:
    saved, state = SavedPieces(checkpoint / WEIGHTS), skeleton.state_dict()
    repeats = dict(skeleton.named_parameters(remove_duplicate=False)).keys() - dict(skeleton.named_parameters()).keys()
    # A tied weight is stored once, unless the model's files held two different ones and transformers untied them.
    shapes = {name: tuple(x.shape) for name, x in state.items() if name not in repeats or name in saved.shapes}
    saved.require(shapes, ignored=dropped_towers(skeleton))
    write_model(model, skeleton, ((name, saved.read(name)) for name in shapes), folder)


class _SourceLayout:
    """Turns in-memory weights into the tensors of the source's files."""

    def __init__(self, model: ModelConfig, original: PreTrainedModel, skeleton: PreTrainedModel) -> None:
        self._path, self._skeleton = model.path, skeleton
        self._stored, self._naming = StoredTensors(model), Naming(original)
        self._state = skeleton.state_dict(keep_vars=True)
        sources = self._naming.sources(self._stored.files)
        # A value head takes the place of the output layer, which is then neither written nor carried over.
        self._sources = {name: keys for name, keys in sources.items() if name in self._state}
        loaded = {key for keys in sources.values() for key, _ in keys}
        self._untrained = [key for key in self._stored.files if key not in loaded]
        """The tensors that the model doesn't load, such as a draft layer's or a vision tower's."""
        self.files = {key: _as_safetensors(file.name) for key, file in self._stored.files.items()}
        self.unstored = [name for name in self._state if name not in sources]
        """The in-memory names that may need a key of their own."""

    def tensors(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        written: set[str] = set()
        for layer in by_layer(self._with_tied(weights)):
            for key, tensor in self._naming.stored(layer, self._sources):
                written.add(key)
                yield key, tensor
        parameters = dict(self._skeleton.named_parameters(remove_duplicate=False))
        left = {key: name for name, keys in self._sources.items() for key, _ in keys if key not in written}
        if lost := [name for name in left.values() if name in parameters]:
            raise ValueError(f"The export of {self._path} was given no {lost[0]}.")
        yield from self._stored.read([*left, *self._untrained])

    def _with_tied(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """A tied weight comes once, and goes under each name that the source stores."""
        names: dict[int, list[str]] = {}
        for name, tensor in self._state.items():
            if name in self._sources:
                names.setdefault(id(tensor), []).append(name)
        seen: set[str] = set()
        waiting: dict[str, Tensor] = {}
        for name, tensor in weights:
            stored = names.get(id(self._state[name]), [name])
            seen.add(name)
            waiting |= {other: tensor for other in stored if other != name}
            if name in stored:
                yield name, tensor
        yield from ((name, tensor) for name, tensor in waiting.items() if name not in seen)


def _write_weights(layout: _SourceLayout, weights: Weights, folder: Path) -> None:
    keys: dict[str, list[str]] = {}
    for key, name in layout.files.items():
        keys.setdefault(name, []).append(key)
    keys[last := max(keys)] += layout.unstored
    files, places = {}, {}
    try:
        for name, stored in keys.items():
            files[name] = TensorFile(folder / f".{name}.partial", stored)
        for key, tensor in layout.tensors(weights):
            places[key] = layout.files.get(key, last)
            files[places[key]].add(key, tensor)
        for file in files.values():
            file.finish()
        for stale in [*folder.glob("model-*.safetensors"), *folder.glob("model.safetensors*")]:
            stale.unlink()
        for name in set(places.values()):
            files[name].path.replace(folder / name)
    finally:
        for file in files.values():
            file.path.unlink(missing_ok=True)
    if list(files) != [_SINGLE]:
        index = {"metadata": {"total_size": sum(file.size for file in files.values())}, "weight_map": places}
        (folder / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _finite(skeleton: PreTrainedModel, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """A buffer may hold an infinity on purpose."""
    parameters = dict(skeleton.named_parameters(remove_duplicate=False))
    for name, tensor in weights:
        if name in parameters and not tensor.isfinite().all():
            raise WeightsNotFinite(f"{name} holds values that aren't finite, so the model was not exported.")
        yield name, tensor.cpu()


def _head_settings(original: PreTrainedModel, skeleton: PreTrainedModel) -> dict[str, Any]:
    """What another head than the source's changes in the configuration."""
    if skeleton.state_dict().keys() == original.state_dict().keys():
        return {}
    before, after = original.config.to_dict(), skeleton.config.to_dict()
    return {key: value for key, value in after.items() if value != before.get(key) and key != "dtype"}


def _as_safetensors(name: str) -> str:
    return name if name.endswith(".safetensors") else f"{Path(name).stem.removeprefix('pytorch_')}.safetensors"
