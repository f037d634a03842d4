"""Notes which experts each token takes in the sampler's passes."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_config import ConfigError
from rl_controller import Routes
from rl_controller.models import CausalLM
from rl_rollout.local.seats import Integers, grown

_choices: ContextVar[list[Tensor]] = ContextVar("choices")


# A compiled layer may reuse the memory of this operation's input and output, and drops one whose result it doesn't use.
@torch.library.custom_op("rl_rollout::note_choice", mutates_args=())
def _note_choice(chosen: Tensor) -> Tensor:
    _choices.get().append(chosen.clone())
    return chosen.clone()


@_note_choice.register_fake
def _note_choice_shape(chosen: Tensor) -> Tensor:
    return torch.empty_like(chosen)


@functools.cache
def _noting_class(router_class: Any) -> type:
    """A router that notes its choice. A hook has a key for each router, and would be compiled for each layer."""

    def forward(router: Any, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor, Tensor]:
        logits, weights, chosen = router_class.forward(router, *arguments, **keywords)
        if torch.compiler.is_compiling():
            return logits, weights, _note_choice(chosen)
        _choices.get().append(chosen)
        return logits, weights, chosen

    return type(router_class.__name__, (router_class,), {"forward": forward})


class RouteRecorder:
    """Takes the routes of a model's passes. It reads nothing from the device, so a CUDA graph can hold what it does.

    Attributes:
        shape: That of one token's routes.
    """

    def __init__(self, model: CausalLM) -> None:
        self._routers, experts = list(model.info.routers.values()), set[int]()
        refusal = "algorithm.routing_replay is not available for this model"
        if not self._routers:
            raise ConfigError(f"{refusal}: it has no experts, or no router module that chooses them.")
        hook = self._routers[0].register_forward_hook(lambda _, __, output: experts.add(output[0].shape[-1]))
        try:
            with hook, torch.no_grad(), self.noting() as choices:
                model.hidden(model.tensor([model.probe_ids(2)]))
        except ValueError as error:
            raise ConfigError(f"{refusal}: its {type(self._routers[0]).__name__} doesn't return its choice.") from error
        if len(choices) != len(self._routers) or len({choice.shape for choice in choices}) > 1:
            raise ConfigError(f"{refusal}: its routers don't each choose equally many experts once in a pass.")
        self.shape = len(choices), choices[0].shape[-1]
        self.dtype = torch.uint8 if max(experts) <= 256 else torch.int16

    @contextlib.contextmanager
    def noting(self) -> Iterator[list[Tensor]]:
        """Goes around one pass, and gives each router's choice. Only inside, since an engine may share the model."""
        classes: list[Any] = [type(router) for router in self._routers]
        choices: list[Tensor] = []
        token = _choices.set(choices)
        try:
            for router, router_class in zip(self._routers, classes, strict=True):
                router.__class__ = _noting_class(router_class)
            yield choices
        finally:
            for router, router_class in zip(self._routers, classes, strict=True):
                router.__class__ = router_class
            _choices.reset(token)

    def routes(self, choices: list[Tensor]) -> Tensor:
        """[tokens, layers, chosen], on the device."""
        return torch.stack([choice.flatten(0, -2) for choice in choices], 1).to(self.dtype)


def noting(recorder: RouteRecorder | None) -> contextlib.AbstractContextManager[list[Tensor]]:
    """`recorder.noting()`, or nothing if there is no recorder."""
    if recorder is None:
        return contextlib.nullcontext([])
    return recorder.noting()


class Noted(NamedTuple):
    """The routes of one or more passes, on their way to the host."""

    slots: Integers
    """[steps, tokens], as in the passes' `Layout`."""
    routes: Tensor
    """[steps, tokens, layers, chosen]"""


class CachedRoutes:
    """On the host, the routes of the token in each slot of the paged cache. Who shares a page so shares its routes."""

    def __init__(self) -> None:
        self._routes: Routes | None = None

    def write(self, passes: list[Noted]) -> None:
        """Takes passes that have ended, in the order in which the device ran them."""
        for slots, tensor in passes:
            routes = tensor.numpy()
            known = np.zeros((0, *routes.shape[2:]), routes.dtype) if self._routes is None else self._routes
            self._routes = grown(known, int(slots.max()) + 1)
            self._routes[slots] = routes

    def read(self, slots: Integers) -> Routes:
        assert self._routes is not None
        return self._routes[slots]
