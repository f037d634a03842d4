"""Fused AdamW on each rank's part of the float32 master weights."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from rl_config import OptimizerConfig
from rl_engines.checkpoint import Piece, SavedPieces, save_pieces
from rl_engines.offload import Stash
from rl_engines.world import World


class MasterOptimizer:
    """Its methods are collective, apart from `offload` and `reload`."""

    def __init__(self, masters: Mapping[str, Piece], config: OptimizerConfig, world: World, on_host: bool) -> None:
        """`on_host` says that the masters are in host memory. The moments and the update are then there too."""
        self._on_host = on_host
        self._masters, self._config, self._world = masters, config, world
        tensors = [master.tensor for master in masters.values()]
        self._stash = Stash(tensors[0].device)
        # A block that several ranks hold counts once in the norm: on the first of them.
        blocks = [(master.offsets, master.tensor.numel()) for master in masters.values()]
        earlier = world.gather(blocks)[: world.rank]
        self._counted = [name for at, name in enumerate(masters) if all(other[at] != blocks[at] for other in earlier)]
        self._adam = torch.optim.AdamW(
            tensors,
            lr=config.lr,
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def step(self, gradients: Mapping[str, Tensor], lr: float | None) -> float:
        """Returns the norm of the whole gradient. Every rank gets the same number, so all step or none does."""
        gradients = {name: gradients[name] for name in self._masters if name in gradients}
        local_norm = torch.nn.utils.get_total_norm([gradients[name] for name in self._counted if name in gradients])
        norm, limit = math.hypot(*self._world.gather(float(local_norm))), self._config.max_grad_norm
        if not gradients or not math.isfinite(norm):
            return norm
        self.reload()
        self._adam.param_groups[0]["lr"] = self._config.lr if lr is None else lr
        for master in self._masters.values():
            master.tensor.grad = None
        # The host takes one gradient at a time, and so never holds a copy of them all.
        for names in [[name] for name in gradients] if self._on_host else [list(gradients)]:
            tensors = [self._masters[name].tensor for name in names]
            for name, tensor in zip(names, tensors, strict=True):
                tensor.grad = gradients[name].to(tensor.device)
            if limit is not None and norm > limit:
                torch.nn.utils.clip_grads_with_norm_(tensors, limit, torch.tensor(norm))
            self._adam.step()
            for tensor in tensors:
                tensor.grad = None
        return norm

    def offload(self) -> None:
        if not self._on_host:
            states = self._adam.state.values()
            self._stash.offload(value for state in states for value in state.values() if value.ndim)

    def reload(self) -> None:
        self._stash.reload()

    def save(self, folder: Path) -> None:
        pieces = {name: replace(x, tensor=self._stash.readable(x.tensor)) for name, x in self._state().items()}
        save_pieces(pieces, folder, self._world)

    def load(self, saved: SavedPieces) -> None:
        self._adam.state = defaultdict(dict)
        self._stash = Stash(next(iter(self._masters.values())).tensor.device)
        for name, master in self._masters.items():
            if f"{name}/step" in saved.shapes:
                state: dict[str, Tensor] = {kind: torch.zeros_like(master.tensor) for kind in ("exp_avg", "exp_avg_sq")}
                self._adam.state[master.tensor] = {"step": master.tensor.new_zeros(()), **state}
        saved.read_into(self._state())

    def _state(self) -> dict[str, Piece]:
        return {
            f"{name}/{kind}": Piece.whole(value.view(1)) if kind == "step" else replace(master, tensor=value)
            for name, master in self._masters.items()
            for kind, value in self._adam.state.get(master.tensor, {}).items()
        }
