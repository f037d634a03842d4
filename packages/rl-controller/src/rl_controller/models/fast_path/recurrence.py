"""The seam through which an unmodified transformers model runs convolutions and recurrences of ours.

transformers has no interface for these. But each family's module has its own copy of the same few functions, which we
wrap. Outside `recurring`, a wrapper does what transformers does.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from rl_controller.models import compat

CONVOLUTION, DELTA_RULE, MAMBA2 = "causal_conv1d_fn", "torch_chunk_gated_delta_rule", "mamba2_chunk_scan"


class ScanInputs(NamedTuple):
    """A gated linear recurrence. Each head has a state [key size, value size], which a token changes and then reads:

        state = exp(decay) * state
        state += outer(key, strength * (value - key @ state if delta else value))
        output = query @ state

    With `delta` that is a gated delta net, and without it Mamba-2.
    """

    query: Tensor
    """[tokens, key heads, key size], as is the key. Neighbouring heads share a key head."""
    key: Tensor
    value: Tensor
    """[tokens, heads, value size]"""
    decay: Tensor
    """[tokens, heads], as is the strength."""
    strength: Tensor
    delta: bool

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.query, self.key, self.value, self.decay, self.strength

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value.shape[1], self.key.shape[2], self.value.shape[2]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "ScanInputs":
        query, key, value, decay, strength = tensors
        return ScanInputs(query, key, value, decay, strength, self.delta)


class Recurrence(Protocol):
    """Knows which token of a packed row comes after which."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A causal convolution of each channel of [tokens, channels], with a weight [channels, taps]."""

    def scan(self, inputs: ScanInputs) -> Tensor:
        """The outputs, as [tokens, heads, value size]."""


_current: ContextVar[Recurrence | None] = ContextVar("recurrence", default=None)
_exact: ContextVar[bool] = ContextVar("exact", default=False)


@contextlib.contextmanager
def recurring(recurrence: Recurrence | None) -> Iterator[None]:
    """Inside, wrapped layers run through `recurrence`. A layer that is computed again needs a copy of the context."""
    token = _current.set(recurrence)
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Inside, transformers' functions don't call installed kernels, whose float32 products have only 10 bits."""
    token = _exact.set(True)
    try:
        yield
    finally:
        _exact.reset(token)


def functions_of(layer: nn.Module) -> dict[str, Any]:
    """The names in the Python module that defines this layer."""
    return vars(sys.modules[type(layer).__module__])


def wrap_functions(layer: nn.Module) -> None:
    """Wraps the functions of this recurrent layer's family, once."""
    functions = functions_of(layer)
    replacements: dict[str, Callable[..., Any]] = {CONVOLUTION: _convolution, DELTA_RULE: _delta_rule, MAMBA2: _mamba2}
    for name, ours in replacements.items():
        if name in functions and getattr(functions[name], "func", None) is not _dispatch:
            functions[name] = functools.partial(_dispatch, ours, functions[name], compat.in_torch(functions[name]))


def _dispatch(
    ours: Callable[..., Any],
    theirs: Callable[..., Any],
    theirs_in_torch: Callable[..., Any],
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    if (recurrence := _current.get()) is not None:
        return ours(recurrence, *arguments, **keywords)
    # Some versions of transformers would hand a CPU's tensors to a GPU's kernels.
    if _exact.get() or any(isinstance(x, Tensor) and x.is_cpu for x in arguments):
        return theirs_in_torch(*arguments, **keywords)
    return theirs(*arguments, **keywords)


def _convolution(
    recurrence: Recurrence,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    output = recurrence.convolve(hidden_states.squeeze(0).T, weight, bias)
    if activation is not None:
        output = _activation(activation)(output)
    return output.T[None]


@functools.cache
def _activation(name: str) -> Callable[[Tensor], Tensor]:
    function: Callable[[Tensor], Tensor] = ACT2FN[name]
    return function


def _delta_rule(
    recurrence: Recurrence,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value, decay, strength = (x.squeeze(0) for x in (query.float(), key.float(), value, g, beta))
    scale: Tensor | float = query.shape[-1] ** -0.5
    if use_qk_l2norm_in_kernel:
        key, scale = key * _inverse_length(key), scale * _inverse_length(query)
    output = recurrence.scan(ScanInputs(query * scale, key, value, decay, strength, delta=True))
    return output.to(value.dtype)[None], None


def _inverse_length(x: Tensor) -> Tensor:
    return ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()


def _mamba2(
    recurrence: Recurrence,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    if dt_bias is not None:
        dt = dt + dt_bias.to(dt.dtype)
    if dt_softplus:
        dt = F.softplus(dt)
    query, key, value, step = (x.squeeze(0) for x in (C, B, hidden_states, dt.clamp(*dt_limit).float()))
    output = recurrence.scan(ScanInputs(query, key, value, A * step, step, delta=False)).float()
    if D is not None:
        output = torch.addcmul(output, value, D[:, None])
    return output[None]
