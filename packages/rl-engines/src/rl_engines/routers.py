"""The routers of a transformers mixture of experts: how they weigh the experts that they choose, and steering them."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_config import ConfigError
from rl_controller.models import ModelInfo

Weigh = Callable[[Tensor, Tensor], Tensor]
"""From a router's logits and some experts for each token to those experts' weights."""

_REFUSAL = "algorithm.routing_replay is not available for this model"


@dataclass(frozen=True)
class Routers:
    forms: dict[str, Weigh]
    """By each router's name, in the order of the layers."""
    experts: int
    chosen: int

    @classmethod
    def of(cls, info: ModelInfo) -> "Routers":
        trials = {name: _try(router, info.hidden_size) for name, router in info.routers.items()}
        if not trials:
            raise ConfigError(f"{_REFUSAL}: it has no experts, or no router module that chooses them.")
        if len(sizes := {(experts, chosen) for _, experts, chosen in trials.values()}) > 1:
            raise ConfigError(f"{_REFUSAL}: its layers differ in their numbers of experts.")
        return cls({name: trial[0] for name, trial in trials.items()}, *sizes.pop())

    @property
    def dtype(self) -> torch.dtype:
        """That of recorded routes."""
        return torch.uint8 if self.experts <= 256 else torch.int16

    @contextlib.contextmanager
    def steering(self, module: nn.Module, routes: Tensor, replays: bool) -> Iterator[None]:
        """Inside, the routers follow `routes`, [tokens, layers, chosen], or else write their choice into it."""
        recorded = set()

        def steer(layer: int, weigh: Weigh, router: nn.Module, _: object, output: tuple[Tensor, ...]) -> object:
            logits, weights, chosen = output
            if replays:
                forced = routes[:, layer].long().view_as(chosen)
                return logits, weigh(logits, forced).to(weights.dtype), forced
            if layer in recorded:
                raise ConfigError(f"{_REFUSAL}: it runs a router more than once.")
            recorded.add(layer)
            routes[:, layer] = chosen.flatten(0, -2).sort().values
            return output

        with contextlib.ExitStack() as hooks:
            for layer, (name, weigh) in enumerate(self.forms.items()):
                router = module.get_submodule(name)
                hooks.enter_context(router.register_forward_hook(functools.partial(steer, layer, weigh)))
            yield


def _weigh(sigmoid: bool, normalised: bool, scale: float, logits: Tensor, chosen: Tensor) -> Tensor:
    # In logarithms, since all of the forced experts may have become very unlikely.
    logs = (F.logsigmoid(logits.float()) if sigmoid else logits.float().log_softmax(-1)).gather(-1, chosen)
    return scale * (logs.softmax(-1) if normalised else logs.exp())


@torch.no_grad()
def _try(router: nn.Module, hidden_size: int) -> tuple[Weigh, int, int]:
    """The form that gives the same as a copy of the router with random weights, its experts, and those it chooses."""
    trial, generator = copy.deepcopy(router).to_empty(device="cpu").eval(), torch.Generator().manual_seed(0)
    # Whatever stops the trial, this is not a router of a known form.
    with contextlib.suppress(Exception):
        for tensor in itertools.chain(trial.parameters(), trial.buffers()):
            tensor.uniform_(-1, 1, generator=generator).mul_(tensor.shape[-1] ** -0.5)
        logits, weights, chosen = trial(torch.randn(32, hidden_size, generator=generator))
        for sigmoid, normalised in itertools.product((False, True), repeat=2):
            weigh = functools.partial(_weigh, sigmoid, normalised, getattr(router, "routed_scaling_factor", 1.0))
            if torch.allclose(weigh(logits, chosen), weights, rtol=1e-4, atol=0):
                return weigh, logits.shape[-1], chosen.shape[-1]
    raise ConfigError(f"{_REFUSAL}: its {type(router).__name__} doesn't weigh experts by a plain softmax or sigmoid.")
