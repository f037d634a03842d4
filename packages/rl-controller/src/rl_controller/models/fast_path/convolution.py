"""The short causal convolution of each channel, over runs of tokens that each follow some earlier inputs."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_controller.models.fast_path.runs import Integers, Runs, ranges, upload


class Windows(NamedTuple):
    """A longer row, in which each run comes after the `taps - 1` inputs before it."""

    sources: Tensor
    """Where that row's inputs are."""
    outputs: Tensor
    """Where each token's window starts in it."""

    @classmethod
    def of(cls, runs: Runs, before: Integers) -> "Windows":
        """`before` is [runs, taps - 1]: where each run's earlier inputs are, the oldest first."""
        extra = before.shape[1]
        starts = runs.starts + extra * np.arange(len(before))
        outputs = ranges(starts, runs.lengths)
        sources = np.empty(len(outputs) + before.size, np.int64)
        sources[outputs + extra] = np.arange(len(outputs))
        sources[starts[:, None] + np.arange(extra)] = before
        return cls(upload(sources, runs.device), upload(outputs, runs.device))

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`inputs` is [places, channels]: the tokens, and after them whatever else `before` points to."""
        output: Tensor = _Convolution.apply(inputs.index_select(0, self.sources), weight, bias)
        return output.index_select(0, self.outputs)


class _Convolution(torch.autograd.Function):
    """Sums of shifted rows, in float32. torch's convolution wants the channels first, and plans for each new length."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        taps, length = weight.T.float().contiguous(), len(x) - weight.shape[1] + 1
        output = x[:length] * taps[0]
        for shift in range(1, len(taps)):
            output.addcmul_(x[shift : shift + length], taps[shift])
        if bias is not None:
            output += bias
        return output.to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        taps, gradient = weight.T.float().contiguous(), gradient.float()
        windows = [slice(shift, shift + len(gradient)) for shift in range(len(taps))]
        grad_x, grad_weight = gradient.new_zeros(x.shape), None
        for window, tap in zip(windows, taps, strict=True):
            grad_x[window].addcmul_(gradient, tap)
        if ctx.needs_input_grad[1]:
            grad_weight = torch.stack([(gradient * x[window]).sum(0) for window in windows], 1)
        return grad_x, grad_weight, gradient.sum(0) if ctx.needs_input_grad[2] else None
