"""One token's step through a convolution or a recurrent layer. Each state is read once and written once, in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_controller.models.fast_path import ScanInputs
from rl_rollout.local.cache import Cache
from rl_rollout.local.kernels.attention import pointer_at

_CHANNELS = 512
_STATE_BLOCK = 4096
"""The numbers of a state that one program holds."""


class KernelStepping:
    """Has the job of `Stepping`. Of the cache only the addresses are used. A row at the scratch place gets zeros."""

    def __init__(self, cache: Cache, places: Tensor) -> None:
        self._stores, self._places = iter(cache.states), places

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve(next(self._stores).addresses, self._places, x, weight, bias)

    def scan(self, inputs: ScanInputs) -> Tensor:
        return scan(next(self._stores).addresses, self._places, inputs)


def convolve(address: Tensor, places: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (rows, channels), output = x.shape, x.new_empty(x.shape, dtype=torch.float32)
    _convolve[rows, triton.cdiv(channels, _CHANNELS)](
        *(address, places, x.contiguous(), weight.contiguous(), weight if bias is None else bias, output),
        BIAS=bias is not None,
        CHANNELS=channels,
        TAPS=weight.shape[1],
        BLOCK=_CHANNELS,
    )
    return output.to(x.dtype)


def scan(address: Tensor, places: Tensor, inputs: ScanInputs) -> Tensor:
    heads, key_size, value_size = inputs.state_shape
    key_block = triton.next_power_of_2(key_size)
    value_block = min(triton.next_power_of_2(value_size), max(_STATE_BLOCK // key_block, 16))
    output = inputs.value.new_empty(inputs.value.shape, dtype=torch.float32)
    _scan[len(output), heads, triton.cdiv(value_size, value_block)](
        *(address, places, *(x.contiguous() for x in inputs.tensors), output),
        DELTA=inputs.delta,
        HEADS=heads,
        SHARING=heads // inputs.key.shape[1],
        KEY_SIZE=key_size,
        KEY_BLOCK=key_block,
        VALUE_SIZE=value_size,
        VALUE_BLOCK=value_block,
    )
    return output


@triton.jit(do_not_specialize=["places", "weight", "bias"])
def _convolve(
    address: tl.tensor,
    places: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    BIAS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some channels of one row. Its earlier inputs each move back by one."""
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = tl.load(places + row).to(tl.int64)
    real = (channel < CHANNELS) & (place > 0)
    earlier = pointer_at(address, output) + place * (TAPS - 1) * CHANNELS + channel
    later = tl.load(x + row * CHANNELS + channel, real, other=0.0).to(tl.float32)
    total = later * tl.load(weight + channel * TAPS + TAPS - 1, real, other=0.0).to(tl.float32)
    for back in tl.static_range(2, TAPS + 1):
        stored = tl.load(earlier + (TAPS - back) * CHANNELS, real, other=0.0)
        tl.debug_barrier()  # Another thread may store what this one loads.
        tl.store(earlier + (TAPS - back) * CHANNELS, later, real)
        total += stored * tl.load(weight + channel * TAPS + TAPS - back, real, other=0.0).to(tl.float32)
        later = stored
    if BIAS:
        total += tl.load(bias + channel, real, other=0.0).to(tl.float32)
    tl.store(output + row * CHANNELS + channel, total, channel < CHANNELS)


@triton.jit(do_not_specialize=["places"])
def _scan(
    address: tl.tensor,
    places: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    output: tl.tensor,
    DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """Some columns of one head's state, which don't depend on the others."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    place, line = tl.load(places + row).to(tl.int64), row * HEADS + head
    in_key, in_value = tl.arange(0, KEY_BLOCK), tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    is_key, is_value = in_key < KEY_SIZE, in_value < VALUE_SIZE
    q = tl.load(query + line // SHARING * KEY_SIZE + in_key, is_key & (place > 0), other=0.0).to(tl.float32)
    k = tl.load(key + line // SHARING * KEY_SIZE + in_key, is_key, other=0.0).to(tl.float32)
    write = tl.load(value + line * VALUE_SIZE + in_value, is_value, other=0.0).to(tl.float32)

    start = pointer_at(address, output) + (place * HEADS + head) * KEY_SIZE * VALUE_SIZE
    stored, real = start + in_key[:, None] * VALUE_SIZE + in_value[None, :], is_key[:, None] & is_value[None, :]
    real = real & (place > 0)
    state = tl.load(stored, real, other=0.0) * tl.exp(tl.load(decay + line).to(tl.float32))
    if DELTA:
        write -= tl.sum(k[:, None] * state, 0)
    state += k[:, None] * (write * tl.load(strength + line).to(tl.float32))[None, :]
    tl.debug_barrier()  # Another thread may store what this one loads.
    tl.store(stored, state, real)
    tl.store(output + line * VALUE_SIZE + in_value, tl.sum(q[:, None] * state, 0), is_value)
