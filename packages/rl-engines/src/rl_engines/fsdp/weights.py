"""Where the `fsdp` backend keeps a model's weights: the part that is common, and the case of one device."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rl_config import ModelConfig
from rl_controller.models import Adapter, CausalLM, Device, compat, load_model
from rl_engines.checkpoint import Piece
from rl_engines.head import Head
from rl_engines.lora import install_adapter


class Weights:
    """The defaults are those for a model that is whole in this process."""

    model: CausalLM
    masters: dict[str, Piece]
    """This rank's part of each parameter, in float32 unless it is frozen. The gradient adds up in its `grad`."""
    added: list[str]
    """The parameters that the model's files don't hold: an adapter's and a head's."""
    compute_types: dict[str, torch.dtype]
    loss_scale = 1

    def tensors(self) -> list[Tensor]:
        """All that takes device memory for the weights and their gradients."""
        masters = [master.tensor for master in self.masters.values()]
        return [*masters, *(master.grad for master in masters if master.grad is not None)]

    def buffers(self) -> dict[str, Tensor]:
        """Those that are stored with a model."""
        module = self.model.module
        stored = module.state_dict().keys()
        return {name: buffer for name, buffer in module.named_buffers() if name in stored}

    def gather(self, name: str, part: Tensor) -> Tensor:
        """The whole tensor, from the ranks' parts of something that is laid out like this parameter."""
        return part

    def run[T](self, function: Callable[[], T], last: bool = True) -> T:
        """Runs one pass. `function` may use any of the model's weights, and must return what the loss depends on."""
        return function()

    @contextlib.contextmanager
    def passes(self) -> Iterator[None]:
        """Surrounds the passes over one batch."""
        yield

    def refresh(self) -> None:
        """Follows a change of the masters."""

    def clear_gradients(self) -> None:
        for master in self.masters.values():
            master.tensor.grad = None


def compute_types(module: PreTrainedModel, head: type[Head], dtype: torch.dtype) -> dict[str, torch.dtype]:
    patterns = [*compat.float32_patterns(module), *head.float32_names]
    names = [name for name, _ in module.named_parameters()]
    return {name: torch.float32 if any(re.search(p, name) for p in patterns) else dtype for name in names}


class WholeWeights(Weights):
    """In float32 the masters are the model's own parameters. Otherwise the model computes with a copy."""

    def __init__(
        self, model: ModelConfig, head: type[Head], device: Device, trainable: bool, adapter: Adapter | None
    ) -> None:
        dtype = device.compute_dtype(model.dtype)
        self.model = self._load(model, device, torch.float32 if trainable and not adapter else dtype)
        self.added = [*install_adapter(self.model.module, adapter), *head.install(self.model.module, dtype)]
        self.compute_types = compute_types(self.model.module, head, dtype)
        self.masters = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        for name, weight in self.model.module.named_parameters():
            master: Tensor = weight
            if weight.dtype != self.compute_types[name]:
                master = weight.data
                weight.data = master.to(self.compute_types[name])
                self._copies.append((weight, master))
                if weight.requires_grad:
                    weight.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
            self.masters[name] = Piece.whole(master)

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), *(weight for weight, _ in self._copies)]

    @torch.no_grad()
    def refresh(self) -> None:
        if self._copies:
            compat.copy_each([weight for weight, _ in self._copies], [master for _, master in self._copies])

    def _load(self, model: ModelConfig, device: Device, dtype: torch.dtype) -> CausalLM:
        return load_model(model, device, dtype)


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    """Runs as soon as a micro-batch's gradient exists, so that gradients add up in float32."""
    assert weight.grad is not None
    if master.grad is None:
        master.grad = weight.grad.float()
    elif weight.is_cpu:
        # A CPU converts all that it is given before it adds, so it gets what fits in its cache.
        for total, part in zip(*(x.view(-1).split(2**17) for x in (master.grad, weight.grad)), strict=True):
            total.add_(part)
    else:
        master.grad.add_(weight.grad)
    weight.grad = None
