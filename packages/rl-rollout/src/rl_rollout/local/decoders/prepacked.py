"""On a CPU, gives the model's layers faster operations for as long as it decodes.

With a few rows, torch's own product spends much of its time rearranging the weights, and does so for each token.
"""

import contextlib
import functools
from collections.abc import Container, Iterator
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_controller.models import CausalLM, agree, compat
from rl_controller.models.fast_path import FusedNorm, LeanLayer, Projections, is_stock, rms_norm, rotate
from rl_controller.models.vision import language_model

# Packing takes about as long as it saves over this many tokens.
_WORTHWHILE_TOKENS = 16

Then = Literal["none", "swish", "mul", "add"]


class Linear(Protocol):
    def __call__(self, x: Tensor, then: Then = "none", other: Tensor | None = None) -> Tensor:
        """The results of layers that read the same input, side by side. `mul` and `add` join them with `other`."""


class Operations:
    """What a layer is made of. These are torch's, with the weights in the layout that its matrix kernel reads."""

    def copies(self, layer: nn.Linear) -> bool:
        """Whether `linear` needs a copy of its weights."""
        return True

    def linear(self, rows: int, *layers: nn.Linear) -> Linear:
        return _PackedLinear(rows, *layers)

    def normed(self, norm: Any, x: Tensor) -> Tensor:
        return rms_norm(norm, x)

    def rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """May overwrite `x`."""
        return rotate(x, cos, sin)


class Prepacked:
    """Valid until the weights change. They are copied only where that pays and fits."""

    def __init__(self, model: CausalLM, operations: Operations, rows: int, new_tokens: int, max_bytes: int) -> None:
        self._changes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        if model.device.kind != "cpu" or not rows:
            return
        decoding = dict.fromkeys([*language_model(model.module).modules(), model.module.get_output_embeddings()])
        linears = {m: None for m in decoding if type(m) is nn.Linear and m.weight.dtype == model.dtype}
        copied = sum(m.weight.nbytes for m in linears if operations.copies(m))
        if new_tokens < _WORTHWHILE_TOKENS or copied > max_bytes or not _kernel_works(model.dtype):
            linears = {m: None for m in linears if not operations.copies(m)}
        for layer in decoding:
            if isinstance(layer, FusedNorm):
                self._changes.append((vars(layer), {"forward": functools.partial(operations.normed, layer)}))
            if isinstance(layer, LeanLayer) and _FusedProjections.fit(layer.projections, linears):
                self._changes.append((vars(layer), {"projections": _FusedProjections(layer, operations, rows)}))
                for part in _parts(layer.projections):
                    del linears[part]
        self._changes += [(vars(m), {"forward": operations.linear(rows, m)}) for m in linears]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Only inside do the layers use the copy, since an engine may share the model."""
        before = [
            {name: attributes[name] for name in changes if name in attributes} for attributes, changes in self._changes
        ]
        for attributes, changes in self._changes:
            attributes.update(changes)
        try:
            yield
        finally:
            for (attributes, changes), saved in zip(self._changes, before, strict=True):
                for name in changes:
                    del attributes[name]
                attributes.update(saved)


class _PackedLinear:
    def __init__(self, rows: int, *layers: nn.Linear) -> None:
        weight = layers[0].weight.detach() if len(layers) == 1 else torch.cat([layer.weight for layer in layers])
        self._weight = compat.onednn_pack(weight, rows)
        self._kernel = compat.onednn_linear()
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])

    def __call__(self, x: Tensor, then: Then = "none", other: Tensor | None = None) -> Tensor:
        if other is None:
            result: Tensor = self._kernel.default(x, self._weight, self._bias, then, [], "")
            return result
        joined: Tensor = self._kernel.binary(x, other, self._weight, self._bias, then)
        return joined


def _parts(projections: Projections) -> list[Any]:
    attention = [getattr(projections.attention, f"{name}_proj") for name in "qkvo"]
    return [*attention, *(getattr(projections.mlp, f"{name}_proj", None) for name in ("gate", "up", "down"))]


class _FusedProjections(Projections):
    """The matrix kernel also applies the activation, the gate and the residual sums."""

    def __init__(self, layer: LeanLayer, operations: Operations, rows: int) -> None:
        super().__init__(layer)
        self._operations, parts = operations, _parts(self)
        self._heads = [part.out_features // self.attention.head_dim for part in parts[:3]]
        self._norms_heads = hasattr(self.attention, "q_norm")
        self._input = operations.linear(rows, *parts[:3])
        self._output, self._gate, self._up, self._down = (operations.linear(rows, part) for part in parts[3:])

    @staticmethod
    def fit(projections: Projections, linears: Container[nn.Module]) -> bool:
        plain = is_stock(projections.mlp, "MLP") and projections.mlp.config.hidden_act == "silu"
        return plain and all(part in linears for part in _parts(projections))

    def normed(self, norm: Any, x: Tensor) -> Tensor:
        return self._operations.normed(norm, x)

    def rotated_and_values(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        attention, (queries, keys, values) = self.attention, self._heads
        both, value = self._input(x).view(len(x), -1, attention.head_dim).split_with_sizes([queries + keys, values], 1)
        if self._norms_heads:
            query, key = both.split_with_sizes([queries, keys], 1)
            both = torch.cat([self.normed(attention.q_norm, query), self.normed(attention.k_norm, key)], 1)
        query, key = self._operations.rotated(both, cos, sin).split_with_sizes([queries, keys], 1)
        return query, key, value

    def add_attended(self, hidden: Tensor, attended: Tensor) -> Tensor:
        return self._output(attended, "add", hidden)

    def add_fed(self, hidden: Tensor, x: Tensor) -> Tensor:
        return self._down(self._up(x, "mul", self._gate(x, "swish")), "add", hidden)[None]


@functools.cache
def _kernel_works(dtype: torch.dtype) -> bool:
    """Whether this build of torch has the kernel for this type on this processor."""
    layer = nn.Linear(32, 64, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.linspace(-1, 2, 64 * 32).view(64, 32).to(dtype), requires_grad=False)
    try:
        packed, x = _PackedLinear(4, layer), layer.weight[-3:]
        return agree(packed(x, "mul", packed(x, "swish")), F.silu(layer(x)) * layer(x), dtype)
    except (AttributeError, RuntimeError):
        return False
