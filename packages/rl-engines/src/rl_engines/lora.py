"""LoRA. peft puts the adapter into a model; merging works on tensors, so that sharded weights can be streamed."""

import contextlib
import json
import shutil
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from rl_config import ConfigError, ModelConfig
from rl_controller.models import ADAPTER_FOLDER, Adapter, load_skeleton, loading, read_weights
from rl_engines.export import write_model


def initial_adapter(adapter: Adapter) -> dict[str, Tensor]:
    """Distributed as peft's own, but the same on every rank and engine."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, layer in adapter.layers.items():
        (down, up), bound = _factors(name), layer.inputs**-0.5
        weights[down] = torch.empty(adapter.rank, layer.inputs).uniform_(-bound, bound, generator=generator)
        weights[up] = torch.zeros(layer.outputs, adapter.rank)
    return weights


def install_adapter(module: PreTrainedModel, adapter: Adapter | None) -> dict[str, Tensor]:
    """Freezes the model and adds the adapter in float32, if there is one. Returns the weights that it adds."""
    if adapter is None:
        return {}
    import peft

    place, initial = module.device, initial_adapter(adapter)
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(**_settings(adapter)), module, low_cpu_mem_usage=True)
    except ValueError as error:
        raise ConfigError(f"model.lora.targets: peft can't adapt these layers. {error}") from error
    module.load_state_dict({name: x.to(place) for name, x in initial.items()}, strict=False, assign=True)
    return initial


@contextlib.contextmanager
def without_adapter(module: nn.Module) -> Iterator[None]:
    from peft.tuners.lora import LoraLayer

    layers = [part for part in module.modules() if isinstance(part, LoraLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def base_name(name: str) -> str:
    """A weight's name before peft wrapped its layer."""
    return name.replace(".base_layer.", ".")


def is_factor(name: str) -> bool:
    return name in _factors(name.rpartition(".lora_")[0])


def factors_of(adapter: Adapter | None, name: str) -> tuple[str, ...]:
    """The names of the two matrices that change the base model's weight `name`, or none."""
    layer, _, kind = name.rpartition(".")
    return _factors(layer) if adapter and kind == "weight" and layer in adapter.layers else ()


def merged(adapter: Adapter, name: str, base: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """In float32."""
    left, right = (down.T, up.T) if adapter.layers[name.removesuffix(".weight")].transposed else (up, down)
    return torch.addmm(base.float(), left, right, alpha=adapter.alpha / adapter.rank)


def write_adapted(
    model: ModelConfig, skeleton: PreTrainedModel, adapter: Adapter, trained: Mapping[str, Tensor], folder: Path
) -> None:
    """Writes the merged model, and `trained` in peft's format. Both are on the CPU.

    The base comes from the model's files, since an engine's may have been rounded to the type that it computes in.
    What the adapter doesn't change keeps the type that it has there.
    """
    head, wanted = {name: x for name, x in trained.items() if not is_factor(name)}, skeleton.state_dict().keys()

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, base in read_weights(model, stored_names=not head):
            if factors := factors_of(adapter, name):
                yield name, merged(adapter, name, base, *(trained[factor] for factor in factors))
            elif name in wanted:
                yield name, base
        yield from head.items()

    write_model(model, skeleton, weights(), folder)
    (folder := folder / ADAPTER_FOLDER).mkdir(exist_ok=True)
    stored = {f"base_model.model.{name.replace('.default.', '.')}": x.contiguous() for name, x in trained.items()}
    save_file(stored, folder / "adapter_model.safetensors", {"format": "pt"})
    settings = {"peft_type": "LORA", "task_type": "TOKEN_CLS" if head else "CAUSAL_LM", **_settings(adapter)}
    (folder / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": model.path, "revision": model.revision, **settings}, indent=2)
    )


def write_peft_merged(base: ModelConfig, adapter: Path, folder: Path) -> None:
    """Writes a LoRA result from any peft adapter's folder. It holds the whole model in host memory, in float32."""
    import peft

    with loading(base, "weights") as (path, options):
        skeleton = load_skeleton(base)
        module = type(skeleton).from_pretrained(path, dtype=torch.float32, revision=options["revision"])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            module = peft.PeftModel.from_pretrained(module, adapter, torch_device="cpu").merge_and_unload()
    except (OSError, ValueError, RuntimeError, UserWarning) as error:
        cause = textwrap.shorten(str(error), 300, placeholder=" ...")
        raise ConfigError(f"model.path: the adapter {adapter} can't be merged into {base.path}. {cause}") from error
    write_model(base, skeleton, module.state_dict().items(), folder)
    (folder / ADAPTER_FOLDER).mkdir(exist_ok=True)
    for file in adapter.glob("adapter_*"):
        shutil.copyfile(file, folder / ADAPTER_FOLDER / file.name)


def _factors(layer: str) -> tuple[str, str]:
    return f"{layer}.lora_A.default.weight", f"{layer}.lora_B.default.weight"


def _settings(adapter: Adapter) -> dict[str, Any]:
    return {
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        # In full, or peft would take a name such as `gate_proj` to mean a mixture's experts too.
        "target_modules": list(adapter.layers),
        "fan_in_fan_out": any(layer.transposed for layer in adapter.layers.values()),
    }
