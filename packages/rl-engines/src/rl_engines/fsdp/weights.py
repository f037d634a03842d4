"""Where the `fsdp` backend keeps a model's weights: the part that is common, and the case of one device."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rl_config import ModelConfig
from rl_controller.models import Adapter, CausalLM, Device, compat, load_model, read_weights
from rl_engines.checkpoint import Piece
from rl_engines.head import Head
from rl_engines.lora import install_adapter


class Weights:
    """The defaults are those for a model that is whole in this process."""

    model: CausalLM
    masters: dict[str, Piece]
    """This rank's part of each parameter, in float32 unless it is frozen."""
    added: list[str]
    """The parameters that the model's files don't hold: an adapter's and a head's."""
    compute_types: dict[str, torch.dtype]
    loss_scale = 1

    def tensors(self) -> list[Tensor]:
        """All that takes device memory for the weights and their gradients."""
        return [*(master.tensor for master in self.masters.values()), *self.gradients().values()]

    def gradients(self) -> dict[str, Tensor]:
        """The float32 sums so far, laid out like the masters. They may be on another device than those."""
        return {name: x.tensor.grad for name, x in self.masters.items() if x.tensor.grad is not None}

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
    """In float32 the masters are the model's own parameters. Otherwise the model computes with a copy.

    So it does with `host_masters`, which leaves on the device only that copy and the sums of the gradients.
    """

    def __init__(
        self,
        model: ModelConfig,
        head: type[Head],
        device: Device,
        trainable: bool,
        adapter: Adapter | None,
        host_masters: bool = False,
    ) -> None:
        dtype, trains_all = device.compute_dtype(model.dtype), trainable and not adapter
        self.model = self._load(model, device, torch.float32 if trains_all and not host_masters else dtype)
        module, self._host_masters = self.model.module, host_masters
        self.added = [*install_adapter(module, adapter), *head.install(module, dtype)]
        self.compute_types = compute_types(module, head, dtype)
        self.masters = {}
        self._copies: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}
        for name, weight in module.named_parameters():
            master: Tensor = weight
            on_host = host_masters and weight.requires_grad
            if on_host or weight.dtype != self.compute_types[name]:
                master = weight.data.to("cpu", torch.float32, copy=True) if on_host else weight.data
                weight.data = weight.data.to(self.compute_types[name])
                self._copies[name] = weight
                if weight.requires_grad:
                    weight.register_post_accumulate_grad_hook(functools.partial(_move_gradient, self._sums, name))
            self.masters[name] = Piece.whole(master)
        if host_masters and trains_all and dtype != torch.float32:
            self._read_masters(model)

    def tensors(self) -> list[Tensor]:
        masters = [x.tensor for name, x in self.masters.items() if not (self._host_masters and name in self._copies)]
        return [*masters, *self._copies.values(), *self.gradients().values()]

    def gradients(self) -> dict[str, Tensor]:
        return super().gradients() | self._sums

    @torch.no_grad()
    def refresh(self) -> None:
        if self._copies:
            compat.copy_each(list(self._copies.values()), [self.masters[name].tensor for name in self._copies])

    def clear_gradients(self) -> None:
        super().clear_gradients()
        self._sums.clear()

    def _load(self, model: ModelConfig, device: Device, dtype: torch.dtype) -> CausalLM:
        return load_model(model, device, dtype)

    def _read_masters(self, model: ModelConfig) -> None:
        """From the files, since the device's copy was rounded when it loaded."""
        masters = {id(weight): self.masters[name].tensor for name, weight in self._copies.items()}
        parameters = dict(self.model.module.named_parameters(remove_duplicate=False))
        for name, tensor in read_weights(model, stored_names=True):
            if name in parameters and id(parameters[name]) in masters:
                masters[id(parameters[name])].copy_(tensor)


def _move_gradient(sums: dict[str, Tensor], name: str, weight: Tensor) -> None:
    """Runs as soon as a micro-batch's gradient exists, so that gradients add up in float32."""
    assert weight.grad is not None
    if name not in sums:
        sums[name] = weight.grad.float()
    elif weight.is_cpu:
        # A CPU converts all that it is given before it adds, so it gets what fits in its cache.
        for total, part in zip(*(x.view(-1).split(2**17) for x in (sums[name], weight.grad)), strict=True):
            total.add_(part)
    else:
        sums[name].add_(weight.grad)
    weight.grad = None
