"""New weights on their way to a sampler: checked against the model, and for servers written to a folder."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from rl_controller.models import StoredForm, TensorFile, write_json


def checked_weights(skeleton: PreTrainedModel, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Passes the weights on. It raises at an unknown or misshapen one, and at the end if one was missing."""
    expected = skeleton.state_dict(keep_vars=True)
    # By identity, since a tied weight may come under either of its names.
    missing = {id(weight): name for name, weight in skeleton.named_parameters()}
    for name, weight in weights:
        if name not in expected or expected[name].shape != weight.shape:
            raise ValueError(f"The sampler's model has no weight {name} of shape {tuple(weight.shape)}.")
        missing.pop(id(expected[name]), None)
        yield name, weight
    if missing:
        raise ValueError(f"The sampler got no value for {len(missing)} weights, such as {min(missing.values())}.")


def write_weights(form: StoredForm, weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Writes a folder with the keys of the model's own files, with a file for each layer."""
    form.skeleton.config.save_pretrained(folder)
    files = {}
    for number, layer in enumerate(form.layers(weights), 1):
        file = TensorFile(folder / f"model-{number:05}.safetensors", layer)
        for name, weight in layer.items():
            file.add(name, weight)
            files[name] = file.path.name
        file.finish()
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
