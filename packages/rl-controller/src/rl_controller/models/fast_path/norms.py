"""RMS norms in fewer operations, for any family whose norm is one of the two usual forms."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class NormForm(NamedTuple):
    epsilon: float
    centred: bool = False
    """Whether the scale is 1 + the weight."""


class FusedNorm:
    """A norm's forward pass as `rms_norm`. It is mixed in before the norm's class."""

    rl_form: NormForm

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(self, x)


def form_of(norm: Any) -> NormForm:
    """`norm` is a `FusedNorm`, or Llama's."""
    return norm.rl_form if isinstance(norm, FusedNorm) else NormForm(norm.variance_epsilon)


def rms_norm(norm: Any, x: Tensor) -> Tensor:
    epsilon, centred = form_of(norm)
    weight = norm.weight.float() + 1 if centred else norm.weight
    if x.is_cpu and not torch.compiler.is_dynamo_compiling() and (torch.is_grad_enabled() or x.numel() > 2**16):
        normed: Tensor = _RmsNorm.apply(x, weight, epsilon)
        return normed
    if x.dtype != weight.dtype:
        return F.rms_norm(x.float(), weight.shape, weight.float(), epsilon).to(x.dtype)
    return F.rms_norm(x, weight.shape, weight, epsilon)


def fuse_norms(text: nn.Module, unchanged: Callable[[], bool]) -> None:
    """Changes the norms whose form we find, if the model's results are then `unchanged`."""
    forms = {norm: form for norm in text.modules() if (form := _find_form(norm))}
    stock: dict[Any, type] = {norm: type(norm) for norm in forms}
    for norm, kind in stock.items():
        norm.__class__, norm.rl_form = _fused_class(kind), forms[norm]
    if forms and not unchanged():
        for norm, kind in stock.items():
            norm.__class__ = kind


def _find_form(norm: Any) -> NormForm | None:
    """Tries one of transformers' RMS norms with another weight, on inputs small enough for its epsilon to show."""
    if not type(norm).__name__.endswith("RMSNorm") or not norm.forward.__module__.startswith("transformers."):
        return None
    epsilon, weights = getattr(norm, "variance_epsilon", getattr(norm, "eps", None)), dict(norm.named_parameters())
    if not epsilon or list(weights) != ["weight"] or weights["weight"].ndim != 1 or list(norm.buffers()):
        return None
    if len(inspect.signature(norm.forward).parameters) != 1:
        return None
    x, weight = torch.arange(2 * len(norm.weight), device="cpu").float().view(2, -1).sin()
    x = x * torch.tensor([[[1.0], [epsilon**0.5]]], device="cpu")
    result = torch.func.functional_call(norm, {"weight": weight}, x)
    for centred in (False, True):
        if torch.allclose(result, F.rms_norm(x, weight.shape, weight + centred, epsilon), atol=1e-5):
            return NormForm(epsilon, centred)
    return None


@functools.cache
def _fused_class(kind: type) -> type:
    return type(kind.__name__, (FusedNorm, kind), {})


class _RmsNorm(torch.autograd.Function):
    """On a CPU torch's is many passes, and keeps two float32 copies of its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        # A centred norm's weight is float32, and its result is rounded only once.
        return wide.mul_(scale).to(weight.dtype).mul_(weight).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        # A layer norm's one kernel, for a mean of 0. What it takes off for the mean's own gradient is put back.
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient.contiguous(), x, weight.shape, torch.zeros_like(scale), scale, weight.float(), None, wanted
        )
        mean = (gradient * weight).sum(-1, keepdim=True) * scale / len(weight)
        return grad_x.add_(mean.to(x.dtype)), grad_weight, None
