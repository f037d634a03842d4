"""On a CPU, keeps the linear layers' weights in the layout that the matrix kernel reads.

A product with a few rows spends much of its time rearranging the weights, and decoding repeats it for each token.
"""

import contextlib
import functools
from collections.abc import Container, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_controller.models import CausalLM
from rl_controller.models.causal_lm import agree
from rl_controller.models.lean import LeanLayer, Projections, is_stock, rms_norm, rotate
from rl_controller.models.vision import language_model

# Packing takes about as long as it saves over this many tokens.
_WORTHWHILE_TOKENS = 16


class Prepacked:
    """A second copy of the weights, made only where it pays and fits, and valid until they change."""

    def __init__(self, model: CausalLM, rows: int, new_tokens: int, max_bytes: int) -> None:
        decoding = dict.fromkeys([*language_model(model.module).modules(), model.module.get_output_embeddings()])
        linears = {m: None for m in decoding if type(m) is nn.Linear and m.weight.dtype == model.dtype}
        pays = model.device.kind == "cpu" and new_tokens >= _WORTHWHILE_TOKENS
        self._changes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        if not (pays and sum(m.weight.nbytes for m in linears) <= max_bytes and _kernel_works(model.dtype)):
            return
        for layer in decoding:
            if isinstance(layer, LeanLayer) and _PackedProjections.fit(layer.projections, linears):
                self._changes.append((vars(layer), {"projections": _PackedProjections(layer, rows)}))
                linears = {m: None for m in linears if m not in _parts(layer.projections)}
        self._changes += [(vars(m), {"forward": _Linear(rows, m)}) for m in linears]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Only inside do the layers use the copy, since an engine may share the model."""
        before = [{name: own[name] for name in changes if name in own} for own, changes in self._changes]
        for own, changes in self._changes:
            own.update(changes)
        try:
            yield
        finally:
            for (own, changes), saved in zip(self._changes, before, strict=True):
                for name in changes:
                    del own[name]
                own.update(saved)


class _Linear:
    """Several layers that read the same input, as one."""

    def __init__(self, rows: int, *layers: nn.Linear) -> None:
        weight = layers[0].weight.detach() if len(layers) == 1 else torch.cat([layer.weight for layer in layers])
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])

    def __call__(self, x: Tensor, then: str = "none") -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, then, [], "")
        return result

    def joined(self, x: Tensor, how: str, other: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise.binary(x, other, self._weight, self._bias, how)
        return result


def _parts(own: Projections) -> list[Any]:
    attention = [getattr(own.attention, f"{name}_proj") for name in "qkvo"]
    return [*attention, *(getattr(own.mlp, f"{name}_proj", None) for name in ("gate", "up", "down"))]


class _PackedProjections(Projections):
    """The kernel also applies the activation, the gate and the residual sums."""

    def __init__(self, layer: LeanLayer, rows: int) -> None:
        super().__init__(layer)
        parts = _parts(self)
        self._heads = [part.out_features // self.attention.head_dim for part in parts[:3]]
        self._input = _Linear(rows, *parts[:3])
        self._output, self._gate, self._up, self._down = (_Linear(rows, part) for part in parts[3:])

    @staticmethod
    def fit(own: Projections, linears: Container[nn.Module]) -> bool:
        plain = is_stock(own.mlp, "MLP") and own.mlp.config.hidden_act == "silu"
        return plain and all(part in linears for part in _parts(own))

    def rotated_and_values(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own, (queries, keys, values) = self.attention, self._heads
        both, value = self._input(x).view(len(x), -1, own.head_dim).split_with_sizes([queries + keys, values], 1)
        if "q_norm" in own._modules:
            both = torch.cat([rms_norm(own.q_norm, both[:, :queries]), rms_norm(own.k_norm, both[:, queries:])], 1)
        query, key = rotate(both, cos, sin).split_with_sizes([queries, keys], 1)
        return query, key, value

    def add_attended(self, hidden: Tensor, attended: Tensor) -> Tensor:
        return self._output.joined(attended, "add", hidden)

    def add_fed(self, hidden: Tensor, x: Tensor) -> Tensor:
        return self._down.joined(self._up.joined(x, "mul", self._gate(x, "swish")), "add", hidden)


@functools.cache
def _kernel_works(dtype: torch.dtype) -> bool:
    """Whether this build of torch has the kernel for this type on this processor."""
    layer = nn.Linear(32, 64, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.linspace(-1, 2, 64 * 32).view(64, 32).to(dtype), requires_grad=False)
    try:
        packed, x = _Linear(4, layer), layer.weight[-3:]
        return agree(packed.joined(x, "mul", packed(x, "swish")), F.silu(layer(x)) * layer(x), dtype)
    except (AttributeError, RuntimeError):
        return False
