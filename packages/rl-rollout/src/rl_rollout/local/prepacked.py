"""On a CPU, keeps the linear layers' weights in the layout that the matrix kernel reads.

A product with a few rows spends much of its time rearranging the weights, and decoding repeats it for each token.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_controller.models import CausalLM
from rl_controller.models.causal_lm import agree
from rl_controller.models.vision import language_model

# Packing takes about as long as it saves over this many tokens.
_WORTHWHILE_TOKENS = 48


class Prepacked:
    """A second copy of the weights, made only where it pays and fits, and valid until they change."""

    def __init__(self, model: CausalLM, rows: int, new_tokens: int, max_bytes: int) -> None:
        decoding = {*language_model(model.module).modules(), model.module.get_output_embeddings()}
        layers = [m for m in decoding if type(m) is nn.Linear and m.weight.dtype == model.dtype]
        pays = model.device.kind == "cpu" and new_tokens >= _WORTHWHILE_TOKENS
        fits = sum(layer.weight.nbytes for layer in layers) <= max_bytes
        usable = pays and fits and _kernel_works(model.dtype)
        self._forwards = {layer: _packed(layer.weight, layer.bias, rows) for layer in layers} if usable else {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Only inside do the layers use the copy, since an engine may share the model."""
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]


def _packed(weight: Tensor, bias: Tensor | None, rows: int) -> functools.partial[Tensor]:
    return functools.partial(_linear, torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows), bias)


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return result


@functools.cache
def _kernel_works(dtype: torch.dtype) -> bool:
    """Whether this build of torch has the kernel for this type on this processor."""
    weight = torch.linspace(-1, 2, 64 * 32).view(64, 32).to(dtype)
    try:
        return agree(_packed(weight, None, 4)(weight[:3]), F.linear(weight[:3], weight), dtype)
    except (AttributeError, RuntimeError):
        return False
