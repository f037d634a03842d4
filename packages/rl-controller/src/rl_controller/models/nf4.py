"""`model.quantization=nf4`: frozen weights in 4 bits, with bitsandbytes' format and kernels."""

import contextlib
import importlib
import logging
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rl_config import ConfigError
from rl_controller.models import compat
from rl_controller.models.derived import derive
from rl_controller.models.info import repeated_blocks
from rl_controller.models.matrices import Matrix, Update, matrices_of
from rl_controller.models.vision.tower import language_model

_BLOCK = 64
NF4_BYTES = 0.5 + 4 / _BLOCK
"""For one number, with its share of its block's float32 scale."""


def import_bitsandbytes() -> Any:
    """Imports it without letting it call the hub, which on some processors it does for a kernel that we don't use."""
    if "bitsandbytes" not in sys.modules:
        if not find_spec("bitsandbytes"):
            raise ConfigError(
                "model.quantization=nf4 needs bitsandbytes, which is not installed. Install rl-trainer[nf4]; "
                "in a clone, use `uv run --extra nf4 rl ...`."
            )
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        with _not_importable("kernels"):
            importlib.import_module("bitsandbytes")
    return sys.modules["bitsandbytes"]


def quantizable(module: PreTrainedModel) -> dict[str, Matrix]:
    """The matrices in the language model's layers, other than routers, tied weights and those that need float32."""
    layers = {part for layer in repeated_blocks(language_model(module)) for part in layer.modules()}
    once = dict(module.named_parameters())
    tied = {id(weight) for name, weight in module.named_parameters(remove_duplicate=False) if name not in once}
    kept = [*compat.float32_patterns(module), r"\.(router|gate)\."]
    return {
        name: matrix
        for name, matrix in matrices_of(module).items()
        if module.get_submodule(name.rpartition(".")[0]) in layers
        and id(module.get_parameter(name)) not in tied
        and not any(re.search(pattern, name) for pattern in kept)
    }


class Nf4Weight(nn.Module):
    """One weight in 4 bits, on the device that it was given on. `update` is a frozen adapter's, which stays exact."""

    codes: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, dtype: torch.dtype, update: Update | None = None) -> None:
        super().__init__()
        self._library, self.shape, self.dtype = import_bitsandbytes(), weight.shape, dtype
        codes, state = self._library.functional.quantize_4bit(weight.contiguous(), blocksize=_BLOCK, quant_type="nf4")
        self.register_buffer("codes", codes, persistent=False)
        self.register_buffer("scales", state.absmax, persistent=False)
        place = weight.device
        self.update = update and update._replace(down=update.down.to(place, dtype), up=update.up.to(place, dtype))

    def dequantized(self, dtype: torch.dtype | None = None) -> Tensor:
        """By default in the type that the model computes in."""
        weight: Tensor = self._library.functional.dequantize_4bit(self.codes, self._state(dtype or self.dtype))
        return self.update.added_to(weight) if self.update else weight

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The backward pass keeps only the 4 bits."""
        result: Tensor = self._library.matmul_4bit(x, self.codes, self._state(self.dtype), bias=bias)
        return result

    def _state(self, dtype: torch.dtype) -> Any:
        kind = self._library.functional.QuantState
        return kind(self.scales, self.shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)


class Nf4Linear(nn.Linear):
    nf4: Any

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For the few models that read it, and don't call the layer."""
        return base_weight(self, "weight")

    def forward(self, input: Tensor) -> Tensor:
        result: Tensor = self.nf4["weight"].linear(input, self.bias)
        return result


def put_quantized(module: PreTrainedModel, name: str, weight: Nf4Weight) -> None:
    """In the place of the parameter `name`."""
    prefix, _, attribute = name.rpartition(".")
    owner: Any = module.get_submodule(prefix)
    delattr(owner, attribute)
    if not hasattr(owner, "nf4"):
        owner.nf4 = nn.ModuleDict()
    owner.nf4[attribute] = weight
    if type(owner) is nn.Linear and not weight.update:
        owner.__class__ = Nf4Linear
    else:
        derive(owner, attribute, base_weight)


def quantized_weights(module: nn.Module) -> dict[str, Nf4Weight]:
    """By the name that each had as a parameter."""
    return {name.replace(".nf4.", "."): part for name, part in module.named_modules() if isinstance(part, Nf4Weight)}


def base_weight(owner: Any, name: str) -> Tensor:
    """A module's weight in the type that it computes in, whether or not that is held in 4 bits."""
    weight: Tensor = owner.nf4[name].dequantized() if hasattr(owner, "nf4") else getattr(owner, name)
    return weight


def rounded_to_nf4(weight: Tensor, place: torch.device) -> Tensor:
    """The float32 values that a weight has in 4 bits, computed on `place` and returned on the CPU."""
    return Nf4Weight(weight.to(place), torch.float32).dequantized().cpu()


@contextlib.contextmanager
def _not_importable(name: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    earlier, modules[name] = modules.get(name), None
    try:
        yield
    finally:
        del modules[name]
        if earlier is not None:
            modules[name] = earlier
