"""LoRA. peft adapts linear layers; merging works on tensors, so that sharded weights can be streamed.

Fused experts get their factors as parameters of their own module. peft's wrapper would rename the weights that FSDP
and VeOmni go by, and keep a merged copy of every layer's experts for the backward pass.
"""

import contextlib
import re
import shutil
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rl_config import ConfigError, ModelConfig
from rl_controller.models import (
    ADAPTER_FOLDER,
    Adapter,
    Update,
    adapter_file,
    base_of,
    base_weight,
    derive,
    import_bitsandbytes,
    load_module,
    load_skeleton,
    peft_settings,
    quantized_names,
    read_weights,
    rounded_to_nf4,
    write_updates,
)
from rl_engines.checkpoint import SavedPieces
from rl_engines.export import write_model

_FACTOR = re.compile(r".*(\.lora_[AB]\.default\.weight|_lora_[AB])")
_HOST = torch.device("cpu")


def initial_adapter(adapter: Adapter) -> dict[str, Tensor]:
    """Distributed as peft's own, but the same on every rank and engine. What it starts from takes the first ranks."""
    generator, weights = torch.Generator().manual_seed(0), dict[str, Tensor]()
    for name, matrix in adapter.matrices.items():
        stack, bound = [matrix.experts] if matrix.experts else [], matrix.inputs**-0.5
        down = torch.empty(*stack, adapter.rank, matrix.inputs).uniform_(-bound, bound, generator=generator)
        up = torch.zeros(*stack, matrix.outputs, adapter.rank)
        if start := adapter.start.get(name):
            down[..., : start.rank, :] = start.down
            up[..., : start.rank] = start.up.float() * (start.scale / adapter.scale)
        # VeOmni shards experts along their second axis, which a rank would be too short for.
        factors = (down.mT.contiguous() if matrix.experts else down), up
        weights |= dict(zip(factors_of(adapter, name), factors, strict=True))
    return weights


def install_adapter(module: PreTrainedModel, adapter: Adapter | None) -> dict[str, Tensor]:
    """Freezes the model and adds the adapter in float32, if there is one. Returns the weights that it adds."""
    if adapter is None:
        return {}
    peft, place, initial = _import_peft(), module.device, initial_adapter(adapter)
    module.requires_grad_(False)
    if (settings := peft_settings(adapter))["target_modules"]:
        try:
            peft.inject_adapter_in_model(peft.LoraConfig(**settings), module, low_cpu_mem_usage=True)
        except ValueError as error:
            raise ConfigError(f"model.lora.targets: peft can't adapt these layers. {error}") from error
    for name, matrix in adapter.experts.items():
        prefix, _, attribute = name.rpartition(".")
        experts: Any = module.get_submodule(prefix)
        for factor in factors_of(adapter, name):
            experts.register_parameter(factor.rpartition(".")[2], nn.Parameter(initial[factor].to("meta")))
        experts.lora_scale, experts.lora_transposed = adapter.scale, matrix.transposed
        derive(experts, attribute, _adapted_experts)
    module.load_state_dict({name: x.to(place) for name, x in initial.items()}, strict=False, assign=True)
    return initial


@contextlib.contextmanager
def without_adapter(module: nn.Module) -> Iterator[None]:
    layers = [part for part in module.modules() if isinstance(part, _import_peft().tuners.lora.LoraLayer)]
    scales: dict[Any, float] = {x: vars(x)["lora_scale"] for x in module.modules() if "lora_scale" in vars(x)}
    for layer in layers:
        layer.enable_adapters(False)
    for experts in scales:
        experts.lora_scale = 0.0
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
        for experts, scale in scales.items():
            experts.lora_scale = scale


def base_name(name: str) -> str:
    """A weight's name before peft wrapped its layer."""
    return name.replace(".base_layer.", ".")


def is_factor(name: str) -> bool:
    return bool(_FACTOR.fullmatch(name))


def factors_of(adapter: Adapter, name: str) -> tuple[str, ...]:
    """The names of the two parameters that change the base model's weight `name`, or none."""
    if name not in adapter.matrices:
        return ()
    if adapter.matrices[name].experts:
        return f"{name}_lora_A", f"{name}_lora_B"
    layer = name.removesuffix(".weight")
    return f"{layer}.lora_A.default.weight", f"{layer}.lora_B.default.weight"


def factor_shapes(adapter: Adapter, name: str) -> dict[str, tuple[int, ...]]:
    """The shapes of `factors_of`, by their names."""
    matrix, rank, (down, up) = adapter.matrices[name], adapter.rank, factors_of(adapter, name)
    if matrix.experts:
        return {down: (matrix.experts, matrix.inputs, rank), up: (matrix.experts, matrix.outputs, rank)}
    return {down: (rank, matrix.inputs), up: (matrix.outputs, rank)}


def as_saved(adapter: Adapter, saved: SavedPieces) -> Adapter:
    """A run that left the experts alone goes on so, although the default targets include them."""
    if any(factor in saved.shapes for name in adapter.experts for factor in factors_of(adapter, name)):
        return adapter
    return adapter.without_experts()


def update_of(adapter: Adapter, name: str, read: Callable[[str], Tensor]) -> Update:
    """The change of the base model's weight `name`. `read` gives a factor by its name."""
    matrix, (down, up) = adapter.matrices[name], map(read, factors_of(adapter, name))
    return Update(down.mT if matrix.experts else down, up, adapter.scale, matrix.transposed)


def write_adapted(
    model: ModelConfig,
    skeleton: PreTrainedModel,
    adapter: Adapter,
    trained: Mapping[str, Tensor],
    folder: Path,
    place: torch.device = _HOST,
) -> None:
    """Writes the merged model, and `trained`, which is on the CPU, in peft's format.

    The base comes from the model's files, since an engine's may have been rounded to the type that it computes in.
    What the adapter doesn't change keeps the type that it has there. A 4-bit base is rounded again, on `place`, since
    the adapter was trained on the rounded one.
    """
    head, wanted = {name: x for name, x in trained.items() if not is_factor(name)}, skeleton.state_dict().keys()
    updates = {name: update_of(adapter, name, trained.__getitem__) for name in adapter.matrices}
    quantized = quantized_names(model, skeleton)

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, weight in read_weights(base_of(model), stored_names=not head):
            if name in quantized:
                weight = rounded_to_nf4(weight, place)
            if name in wanted:
                yield name, updates[name].added_to(weight.float()) if name in updates else weight
        yield from head.items()

    write_model(model, skeleton, weights(), folder)
    write_updates(model, skeleton, adapter, updates, head, folder / ADAPTER_FOLDER)


def write_peft_merged(model: ModelConfig, folder: Path) -> None:
    """Writes a LoRA result from any kind of peft adapter. It holds the whole model in host memory, in float32."""
    peft, base, adapter = _import_peft(), base_of(model), adapter_file(model).parent
    # An adapter's names tell whether it was trained on a wrapper, or on the language model alone.
    towers = any("language_model" in key for key in peft.load_peft_weights(str(adapter), device="cpu"))
    module = load_module(base, _HOST, torch.float32, towers=towers)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            module = peft.PeftModel.from_pretrained(module, adapter, torch_device="cpu").merge_and_unload()
    except (OSError, ValueError, RuntimeError, UserWarning) as error:
        cause = textwrap.shorten(str(error), 300, placeholder=" ...")
        raise ConfigError(f"model.path: the adapter {model.path} can't be merged into {base.path}. {cause}") from error
    write_model(model, load_skeleton(base, towers), module.state_dict().items(), folder, towers)
    (folder / ADAPTER_FOLDER).mkdir(exist_ok=True)
    for file in adapter.glob("adapter_*"):
        shutil.copyfile(file, folder / ADAPTER_FOLDER / file.name)


def _adapted_experts(experts: Any, name: str) -> Tensor:
    down, up = (getattr(experts, f"{name}_lora_{factor}") for factor in "AB")
    return Update(down.mT, up, experts.lora_scale, experts.lora_transposed).added_to(base_weight(experts, name))


def _import_peft() -> Any:
    if find_spec("bitsandbytes"):
        import_bitsandbytes()  # Before peft does, which would let it call the hub.
    import peft

    return peft
