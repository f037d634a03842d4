"""Compares a compiled function with the same function as it is written, forward and backward."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_controller.models import compat
from rl_controller.models.fast_path import Compiled, varying


def call_for_any_length[T](function: Callable[..., T], length: int, *arguments: Any, **keywords: Any) -> T:
    """Calls it with each tensor's first axis of this length marked as varying."""
    for x in compat.leaves((arguments, keywords)):
        if isinstance(x, Tensor) and length in x.shape:
            varying(x, x.shape.index(length))
    return function(*arguments, **keywords)


def agrees(compiled: Compiled[..., Any], length: int, backward: bool, *arguments: Any, **keywords: Any) -> bool:
    """Whether results differ only by rounding. It changes no argument, and adds to no weight's gradient.

    With `backward`, that also goes for the gradients of the tensors and modules among the positional arguments.
    """
    floats = [x for x in arguments if isinstance(x, Tensor) and x.is_floating_point()]
    tolerance = 1e-3 if floats[0].dtype == torch.float32 else 0.05
    weights = [w for x in arguments if isinstance(x, nn.Module) for w in x.parameters() if w.requires_grad]

    def run(function: Callable[..., Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        copies = {id(x): x.detach().clone().requires_grad_(backward) for x in floats}
        copied = [copies.get(id(x), x) for x in arguments]
        results = [
            x for x in compat.leaves(call_for_any_length(function, length, *copied, **keywords)) if x is not None
        ]
        if not backward:
            return results, []
        outputs = [x for x in results if x.requires_grad]
        directions = [torch.arange(x.numel(), device=x.device).add(1).sin().view(x.shape).to(x.dtype) for x in outputs]
        return results, torch.autograd.grad(outputs, [*copies.values(), *weights], directions, materialize_grads=True)

    with torch.set_grad_enabled(backward):
        pairs = zip(run(compiled), run(compiled.function), strict=True)
    return all(_close(actual, expected, tolerance) for actual, expected in pairs)


@torch.no_grad()
def _close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    norms = [float(x.float().norm()) for x in expected]
    errors = [float((ours.float() - theirs.float()).norm()) for ours, theirs in zip(actual, expected, strict=True)]
    # Some are 0 but for rounding, such as the gradient of a bias on the keys.
    floor = 0.01 * max(filter(math.isfinite, norms), default=0)
    return all(not math.isfinite(n) or e <= tolerance * max(n, floor) for e, n in zip(errors, norms, strict=True))


class CheckedAtFirstUse[T]:
    """A compiled function without weights. The first call of each `kind` is tried, and is the only one that waits.

    A trial holds several copies of its arguments. If the function treats each row alone, `tried_rows` bounds them.
    """

    def __init__(
        self, function: Callable[..., T], what: str, enabled: bool, backward: bool = False, tried_rows: int = 0
    ) -> None:
        self.compiled, self._backward, self._tried_rows = Compiled(function, what, enabled), backward, tried_rows
        self._kinds: list[object] = []

    def __call__(self, kind: object, length: int, *arguments: Any) -> T:
        if not self.compiled.active or length < 2:  # One token would get a graph of its own.
            return self.compiled.function(*arguments)
        if kind not in self._kinds:
            self._kinds.append(kind)
            self.compiled.check(lambda: self._agrees(length, arguments))
        return call_for_any_length(self.compiled, length, *arguments)

    def _agrees(self, length: int, arguments: tuple[Any, ...]) -> bool:
        if 0 < self._tried_rows < length:
            length = self._tried_rows
            arguments = compat.map_leaves_of_type(Tensor, lambda x: x[:length].clone() if x.ndim else x, arguments)
        return agrees(self.compiled, length, self._backward, *arguments)
