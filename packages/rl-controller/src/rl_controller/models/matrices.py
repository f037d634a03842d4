"""The weights that an adapter can change and that can be held in 4 bits: linear layers and fused experts."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


class Matrix(NamedTuple):
    """The shape of a linear layer's weight, or of a stack with a matrix for each expert."""

    inputs: int
    outputs: int
    transposed: bool
    """Whether it is stored as [inputs, outputs], as GPT-2's are."""
    experts: int = 0
    """0 for a linear layer."""

    @property
    def size(self) -> int:
        return (self.experts or 1) * self.inputs * self.outputs


class Update(NamedTuple):
    """A low-rank change of one `Matrix`. For experts, each factor has a first axis with one entry for each."""

    down: Tensor
    """[rank, inputs]"""
    up: Tensor
    """[outputs, rank]"""
    scale: float
    transposed: bool

    @property
    def rank(self) -> int:
        return self.up.shape[-1]

    def added_to(self, weight: Tensor) -> Tensor:
        """In the weight's type."""
        down, up = self.down.to(weight), self.up.to(weight)
        left, right = (down.mT, up.mT) if self.transposed else (up, down)
        add_product = torch.addmm if weight.ndim == 2 else torch.baddbmm
        return add_product(weight, left, right, alpha=self.scale)


def matrices_of(module: PreTrainedModel) -> dict[str, Matrix]:
    """By the weight's name, in the model's order. The embedding, the output layer and routers are not among them."""
    found, output = {}, module.get_output_embeddings()
    for prefix, part in module.named_modules():
        kind = type(part).__name__
        if isinstance(part, Conv1D):
            found[f"{prefix}.weight"] = Matrix(part.weight.shape[0], part.nf, True)
        elif isinstance(part, nn.Linear):
            # Some routers derive from Linear, but return more than its result.
            if part is not output and "Router" not in kind:
                found[f"{prefix}.weight"] = Matrix(part.in_features, part.out_features, False)
        elif kind.endswith("Experts"):
            # peft reads the axes by this attribute too, also in a family that lacks it and is transposed.
            transposed = getattr(part, "is_transposed", False)
            for name, weight in part.named_parameters(prefix, recurse=False):
                if weight.ndim == 3:
                    experts, rows, columns = weight.shape
                    inputs, outputs = (rows, columns) if transposed else (columns, rows)
                    found[name] = Matrix(inputs, outputs, transposed, experts)
    return found
