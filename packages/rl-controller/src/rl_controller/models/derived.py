"""Weights that are computed each time that their module runs, whatever its own `forward` does with them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Derivation = Callable[[Any, str], Tensor]
"""Gives the weight from its module and its name there."""


def derive(module: Any, name: str, derivation: Derivation) -> None:
    """From now on the module's forward pass finds the result of `derivation` as its attribute `name`."""
    if not isinstance(module, _Deriving):
        original: type = type(module)
        module.__class__, module.derivations = _deriving_class(original), {}
    module.derivations[name] = derivation


def call_with_derived[T](module: nn.Module, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Calls a function that reads the module's weights. The backward pass derives them again, so none is kept."""
    if not isinstance(module, _Deriving):
        return function(*arguments, **keywords)

    def call(*arguments: Any) -> T:
        # An instance's own attribute hides a parameter of the same name, and leaves it registered.
        vars(module).update({name: derivation(module, name) for name, derivation in module.derivations.items()})
        try:
            return function(*arguments, **keywords)
        finally:
            for name in module.derivations:
                del vars(module)[name]

    if not torch.is_grad_enabled():
        return call(*arguments)
    result: T = checkpoint(call, *arguments, use_reentrant=False, preserve_rng_state=False)
    return result


class _Deriving(nn.Module):
    """Is mixed in before a module's own class."""

    derivations: dict[str, Derivation]

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return call_with_derived(self, super().forward, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        """Other modules may read a weight that is only derived."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in vars(self).get("derivations", ()):
                raise
        return self.derivations[name](self, name)


@functools.cache
def _deriving_class(original: type) -> type:
    return type(original.__name__, (_Deriving, original), {})
