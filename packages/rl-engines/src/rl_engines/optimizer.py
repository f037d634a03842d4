"""AdamW on float32 master weights, whatever type the model computes in."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from rl_config import OptimizerConfig

_WEIGHTS, _STATE = "weights.safetensors", "optimizer.safetensors"


class MasterOptimizer:
    """Takes a float32 module and leaves it computing in `dtype`. In float32 the masters are its own parameters."""

    def __init__(self, module: PreTrainedModel, config: OptimizerConfig, dtype: torch.dtype) -> None:
        self._config = config
        self.masters: dict[str, Tensor] = dict(module.named_parameters())
        self._copies: list[tuple[Tensor, Tensor]] = []
        always_float32 = module._keep_in_fp32_modules_strict or ()
        for name, weight in module.named_parameters():
            if weight.dtype != dtype and not any(re.search(pattern, name) for pattern in always_float32):
                master = self.masters[name] = weight.data
                weight.data = master.to(dtype)
                self._copies.append((weight, master))
                if weight.requires_grad:
                    weight.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
        self._adam = torch.optim.AdamW(
            self.masters.values(),
            lr=config.lr,
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def step(self, lr: float | None) -> float:
        gradients = [master.grad for master in self.masters.values() if master.grad is not None]
        total = torch.nn.utils.get_total_norm(gradients)
        norm, limit = float(total), self._config.max_grad_norm
        if gradients and math.isfinite(norm):
            if limit is not None and norm > limit:
                torch.nn.utils.clip_grads_with_norm_(self.masters.values(), limit, total)
            self._adam.param_groups[0]["lr"] = self._config.lr if lr is None else lr
            self._adam.step()
            self._refresh()
        self._adam.zero_grad()
        return norm

    @contextlib.contextmanager
    def as_float32(self) -> Iterator[None]:
        """Inside, the module's parameters are the master weights."""
        computing = [weight.data for weight, _ in self._copies]
        for weight, master in self._copies:
            weight.data = master
        try:
            yield
        finally:
            for (weight, _), data in zip(self._copies, computing, strict=True):
                weight.data = data

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        save_file({name: master.detach().contiguous() for name, master in self.masters.items()}, folder / _WEIGHTS)
        state = {
            f"{name}/{kind}": value.contiguous()
            for name, master in self.masters.items()
            for kind, value in self._adam.state.get(master, {}).items()
        }
        save_file(state, folder / _STATE)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        with safe_open(folder / _WEIGHTS, "pt") as file:
            saved = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            wanted = {name: tuple(master.shape) for name, master in self.masters.items()}
            if different := saved.items() ^ wanted.items():
                raise ValueError(f"{folder} holds another model: it differs at {min(different)[0]}.")
            for name, master in self.masters.items():
                master.copy_(file.get_tensor(name))
        self._adam.state.clear()
        with safe_open(folder / _STATE, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                name, _, kind = key.rpartition("/")
                master = self.masters[name]
                self._adam.state[master][kind] = file.get_tensor(key).to(master.device, copy=True)
        self._refresh()

    @torch.no_grad()
    def _refresh(self) -> None:
        for weight, master in self._copies:
            weight.copy_(master)


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    """Runs as soon as a micro-batch's gradient exists, so that gradients add up in float32."""
    assert weight.grad is not None
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None
