"""A model's weights, sharded over ranks by FSDP2."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel

from rl_config import ModelConfig
from rl_controller.models import (
    Adapter,
    CausalLM,
    Device,
    compute_buffers,
    load_skeleton,
    read_weights,
    repeated_blocks,
)
from rl_controller.models.vision import language_model
from rl_engines.checkpoint import Piece
from rl_engines.fsdp.weights import Weights, compute_types
from rl_engines.head import Head
from rl_engines.lora import base_name, install_adapter
from rl_engines.world import World


class Root(nn.Module):
    """FSDP gathers the weights outside the layers for this module's forward pass, so the head runs inside it too."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward[T](self, function: Callable[[], T]) -> T:
        return function()


class ShardedWeights(Weights):
    """Each group of `shards` neighbouring ranks holds one copy, every parameter split along its first axis."""

    def __init__(
        self,
        model: ModelConfig,
        head: type[Head],
        device: Device,
        trainable: bool,
        adapter: Adapter | None,
        world: World,
        shards: int,
        host_masters: bool = False,
    ) -> None:
        """With `host_masters` the shards and their gradients stay in host memory, and are copied as FSDP gathers."""
        self._host_masters = host_masters
        dtype = device.compute_dtype(model.dtype)
        # FSDP takes the mean over the ranks. Its own option for a sum isn't available on gloo.
        self.loss_scale = world.size
        self._world, self._kind, self._shards = world, device.kind, shards
        with world.together():
            module = self._skeleton(model)
        buffers = compute_buffers(module)
        initial = install_adapter(module, adapter) | head.install(module, dtype)
        self.added = list(initial)
        self.compute_types = compute_types(module, head, dtype)
        # FSDP computes a unit in one type, and splits no scalar. The few other parameters are whole on every rank.
        self.compute_types |= {name: torch.float32 for name, weight in module.named_parameters() if weight.ndim == 0}
        whole = {n for n, p in module.named_parameters() if self.compute_types[n] != dtype or p.ndim == 0}
        for name, weight in module.named_parameters():
            if not trainable or (adapter and name not in initial):
                weight.requires_grad_(False).data = weight.data.to(self.compute_types[name])

        self._root = cast(Any, self._shard(module, dtype, whole))
        self._root.set_reshard_after_backward(False, recurse=False)
        if hasattr(self._root, "set_reduce_scatter_unused_params"):
            # Where each expert has parameters of its own, a rank may use none of an expert that another rank uses.
            self._root.set_reduce_scatter_unused_params(True)
        self._root.to_empty(device="cpu" if host_masters else device.place)
        if host_masters:
            # FSDP brings only its own parameters to the device.
            for tensor in [*module.buffers(), *map(module.get_parameter, whole)]:
                tensor.data = tensor.data.to(device.place)
        with world.together():
            self._fill(module, model, itertools.chain(buffers.items(), initial.items()))

        with torch.no_grad():
            self.model = self._root(lambda: CausalLM(module, device))
        self._root.reshard()
        self._parameters = dict(module.named_parameters())
        self.masters = {name: self._piece(name, weight) for name, weight in self._parameters.items()}
        for name in whole:
            if self._parameters[name].requires_grad:
                self._parameters[name].register_hook(_mean_over_ranks)

    def tensors(self) -> list[Tensor]:
        return [] if self._host_masters else super().tensors()

    def gather(self, name: str, part: Tensor) -> Tensor:
        if not isinstance(like := self._parameters[name], DTensor):
            return part
        spread = DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        return spread.full_tensor()

    def run[T](self, function: Callable[[], T], last: bool = True) -> T:
        # The copies of the model add up their gradients once for a batch.
        self._root.set_requires_all_reduce(last)
        result: T = self._root(function)
        return result

    @contextlib.contextmanager
    def passes(self) -> Iterator[None]:
        yield
        self._root.reshard()
        for name, weight in self._parameters.items():
            if weight.grad is not None:
                self.masters[name].tensor.grad = _local(weight.grad)

    def clear_gradients(self) -> None:
        super().clear_gradients()
        self._root.zero_grad()

    def _skeleton(self, model: ModelConfig) -> PreTrainedModel:
        return load_skeleton(model)

    def _shard(self, module: PreTrainedModel, dtype: torch.dtype, whole: set[str]) -> Root:
        """Hands FSDP all parameters but those in `whole`, to compute in `dtype`."""
        mesh, root = self._world.mesh(self._kind, self._shards), Root(module)
        options: dict[str, Any] = {
            "mesh": mesh if self._shards < self._world.size else mesh["inner"],
            "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "ignored_params": {module.get_parameter(name) for name in whole},
        }
        if self._host_masters:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self._kind != "cpu")
        for unit in [*_separable_layers(module), root]:
            fully_shard(unit, **options)
        return root

    def _piece(self, name: str, tensor: Tensor) -> Piece:
        if not isinstance(tensor, DTensor):
            return Piece.whole(tensor.detach())
        # FSDP shards over the mesh's last axis.
        mesh, axis = tensor.device_mesh, cast(Shard, tensor.placements[-1]).dim
        offsets, size = [0] * tensor.ndim, tensor.shape[axis]
        offsets[axis] = min(mesh.get_local_rank(mesh.ndim - 1) * -(-size // mesh.size(-1)), size)
        return Piece(_local(tensor), tuple(offsets), tuple(tensor.shape))

    def _fill(self, module: nn.Module, model: ModelConfig, others: Iterable[tuple[str, Tensor]]) -> None:
        tensors = [*module.named_parameters(), *module.named_buffers()]
        pieces = {base_name(name): self._piece(name, x) for name, x in tensors}
        for name, tensor in itertools.chain(read_weights(model), others):
            if (piece := pieces.get(name)) is not None and piece.tensor.numel():
                piece.tensor.copy_(piece.cut_from(tensor))


@torch.no_grad()
def _local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _mean_over_ranks(gradient: Tensor) -> Tensor:
    gradient = gradient.contiguous() / dist.get_world_size()
    dist.all_reduce(gradient)
    return gradient


def _separable_layers(module: PreTrainedModel) -> list[nn.Module]:
    """The layers that share no parameter with the rest of the model, and so can be gathered by themselves.

    A vision tower's are not among them, since ranks run it as often as they have pictures.
    """

    def uses(part: nn.Module) -> Counter[int]:
        return Counter(id(weight) for _, weight in part.named_parameters(remove_duplicate=False))

    everywhere = uses(module)
    return [layer for layer in repeated_blocks(language_model(module)) if uses(layer).items() <= everywhere.items()]
