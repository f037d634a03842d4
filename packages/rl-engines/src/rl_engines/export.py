"""Writes a Hugging Face model folder from a stream of weights, holding one file's worth at a time."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from rl_controller.models.weights import stored_layers
from rl_engines.checkpoint import WEIGHTS, SavedPieces
from rl_engines.world import World

Weights = Iterable[tuple[str, Tensor]]


def write_model(skeleton: PreTrainedModel, weights: Weights, folder: Path, file_bytes: int = 2**31) -> None:
    """`weights` has the parameters and stored buffers under their in-memory names, those of a layer side by side.

    They are written under the names and in the layouts of the family's published models, which vLLM reads too.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for stale in [*folder.glob("model-*.safetensors"), *folder.glob("model.safetensors*")]:
        stale.unlink()
    parts: list[list[str]] = []
    total = 0
    for tensors in _files(skeleton, weights, file_bytes):
        save_file(tensors, folder / f"model-{len(parts)}.safetensors", {"format": "pt"})
        parts.append(list(tensors))
        total += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
    places: dict[str, str] = {}
    for index, keys in enumerate(parts):
        name = f"model-{index + 1:05}-of-{len(parts):05}.safetensors" if len(parts) > 1 else "model.safetensors"
        (folder / f"model-{index}.safetensors").rename(folder / name)
        places |= dict.fromkeys(keys, name)
    if len(parts) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))

    if skeleton._auto_class is not None:
        custom_object_save(skeleton, folder, config=skeleton.config)  # type: ignore[arg-type]
    skeleton.config.save_pretrained(folder)
    if generation := getattr(skeleton, "generation_config", None):
        # `save_pretrained` would refuse settings that many published models have.
        generation.to_json_file(folder / "generation_config.json")


def write_model_together(skeleton: PreTrainedModel, weights: Weights, folder: Path, world: World) -> None:
    """For a stream that the ranks gather together. Rank 0 writes."""
    stream = iter(weights)
    with world.together():
        try:
            if world.rank == 0:
                write_model(skeleton, stream, folder)
        finally:
            deque(stream, maxlen=0)


def write_checkpoint_as_model(skeleton: PreTrainedModel, checkpoint: Path, folder: Path) -> None:
    saved, state = SavedPieces(checkpoint / WEIGHTS), skeleton.state_dict()
    repeats = dict(skeleton.named_parameters(remove_duplicate=False)).keys() - dict(skeleton.named_parameters()).keys()
    # A tied weight is stored once, unless the model's files held two different ones and transformers untied them.
    shapes = {name: tuple(x.shape) for name, x in state.items() if name not in repeats or name in saved.shapes}
    saved.require(shapes)
    write_model(skeleton, ((name, saved.read(name)) for name in shapes), folder)


def _files(skeleton: PreTrainedModel, weights: Weights, file_bytes: int) -> Iterator[dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    for layer in stored_layers(skeleton, ((name, tensor.cpu()) for name, tensor in weights)):
        if sum(tensor.nbytes for tensor in tensors.values()) >= file_bytes:
            yield tensors
            tensors = {}
        tensors |= {name: tensor.contiguous() for name, tensor in layer.items()}
    yield tensors
