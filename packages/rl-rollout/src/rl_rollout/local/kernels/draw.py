"""From logits to tokens on the device. For the same uniform numbers, it gives the tokens of `choose`.

With no cut, the logits are read once. Top-p, top-k and min-p need no sort: each keeps some mass of the likeliest
tokens, which a search over the logits' bits finds. Equal logits count in the vocabulary's order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _SEARCHED = 4096, 1024


def draw(logits: Tensor, settings: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row and its log-prob. `settings` are [rows, 4] as for `choose`, in float64 as `draws` are."""
    logits, (rows, vocabulary) = logits.contiguous(), logits.shape
    block = min(triton.next_power_of_2(vocabulary), _BLOCK)
    blocks = triton.cdiv(vocabulary, block)
    tops, masses = (logits.new_empty(rows, blocks, dtype=torch.float32) for _ in range(2))
    tokens, logprobs = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=torch.float32)
    sizes = {"VOCABULARY": vocabulary, "BLOCK": block, "num_warps": 8}
    _sum_blocks[rows, blocks](logits, settings, tops, masses, **sizes)
    _draw[(rows,)](
        *(logits, settings, draws, tops, masses, tokens, logprobs),
        BLOCKS=max(triton.next_power_of_2(blocks), 2),
        SEARCHED=min(block, _SEARCHED),
        BITS=16 if logits.dtype == torch.bfloat16 else 32,
        **sizes,
    )
    return tokens, logprobs


@triton.jit
def _temperature(settings: tl.tensor) -> tl.tensor:
    temperature = tl.load(settings).to(tl.float32)
    return tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def _logits(row: tl.tensor, start: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    token = start + tl.arange(0, BLOCK)
    return tl.load(row + token, token < VOCABULARY, other=float("-inf")).to(tl.float32)


@triton.jit
def _sum_blocks(
    logits: tl.tensor,
    settings: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A block's highest logit, and its mass where that one has the weight 1."""
    row, block = tl.program_id(0), tl.program_id(1)
    x = _logits(logits + row.to(tl.int64) * VOCABULARY, block * BLOCK, VOCABULARY, BLOCK)
    top = tl.maximum(tl.max(x), -1e30)
    tl.store(tops + row * tl.num_programs(1) + block, top)
    tl.store(masses + row * tl.num_programs(1) + block, tl.sum(tl.exp((x - top) / _temperature(settings + row * 4))))


@triton.jit
def _find(weights: tl.tensor, target: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The place at which the running sum passes `target`, and the sum before it. It is never one with no weight."""
    place, wide = tl.arange(0, SIZE), weights.to(tl.float64)
    passed = tl.min(tl.where((tl.cumsum(wide, 0) > target) & (weights > 0), place, SIZE))
    found = tl.minimum(passed, tl.max(tl.where(weights > 0, place, 0)))
    return found, tl.sum(tl.where(place < found, wide, 0.0))


@triton.jit
def _ranks(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Whole numbers of `BITS` bits that rise as the logits fall."""
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(bits >> 31 == 1, bits, bits ^ 0x7FFFFFFF) >> (32 - BITS)


@triton.jit
def _search(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    target: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """From the likeliest token down, the logit at which their mass or count passes `target`, and that sum above it."""
    digits, rank, above = tl.arange(0, 16).to(tl.uint32), tl.zeros([], tl.uint32), tl.zeros([], tl.float64)
    shift = tl.full([], BITS, tl.uint32)
    for _ in range(BITS // 4):
        sums = tl.zeros([16, BLOCK], tl.float32)
        shift -= 4
        for start in range(0, VOCABULARY, BLOCK):
            x = _logits(row, start, VOCABULARY, BLOCK)
            weights = tl.where(x > float("-inf"), 1.0, 0.0) if BY_COUNT else tl.exp((x - top) / temperature)
            # Each line takes the logits that start with the bits found so far, and go on with its four.
            fits = (_ranks(x, BITS) >> shift)[None, :] == (rank * 16 + digits)[:, None]
            sums += tl.where(fits, weights[None, :], 0.0)
        found, before = _find(tl.sum(sums, 1), target - above, 16)
        rank, above = rank * 16 + found.to(tl.uint32), above + before
    bits = rank << (32 - BITS)
    bits = tl.where(bits >> 31 == 1, bits, bits ^ (0x7FFFFFFF >> (32 - BITS) << (32 - BITS)))
    return bits.to(tl.float32, bitcast=True), above


@triton.jit
def _mass(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    lowest: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The mass of the tokens whose logits are at least `lowest`, and their count."""
    mass, count = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        x = _logits(row, start, VOCABULARY, BLOCK)
        mass += tl.where(x >= lowest, tl.exp((x - top) / temperature), 0.0)
        count += (x >= lowest).to(tl.int32)
    return tl.sum(mass.to(tl.float64)), tl.sum(count)


@triton.jit
def _nth_equal(
    row: tl.tensor, logit: tl.tensor, nth: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Among the tokens with this logit, number `nth` from 0, or the last if they are fewer."""
    chosen, passed = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        equal = (_logits(row, start, VOCABULARY, BLOCK) == logit).to(tl.int32)
        early = (equal == 1) & (passed + tl.cumsum(equal, 0) <= nth + 1)
        chosen = tl.maximum(chosen, tl.max(tl.where(early, start + tl.arange(0, BLOCK), 0)))
        passed += tl.sum(equal)
    return chosen


@triton.jit
def _draw_likeliest(
    row: tl.tensor,
    settings: tl.tensor,
    top: tl.tensor,
    whole: tl.tensor,
    uniform: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    temperature, top_p = _temperature(settings), tl.load(settings + 1)
    top_k, min_p = tl.load(settings + 2), tl.load(settings + 3).to(tl.float32)
    kept = whole
    if (top_k > 0) & (top_k < VOCABULARY):
        logit, above = _search(row, top, temperature, top_k - 0.5, True, VOCABULARY, BLOCK, BITS)
        mass, count = _mass(row, top, temperature, logit, VOCABULARY, BLOCK)
        kept = mass - tl.maximum(count - top_k, 0.0) * tl.exp((logit - top) / temperature)
    if top_p < 1:
        logit, above = _search(row, top, temperature, top_p * kept, False, VOCABULARY, BLOCK, BITS)
        weight = tl.exp((logit - top) / temperature).to(tl.float64)
        kept = tl.minimum(kept, above + tl.ceil((top_p * kept - above) / weight) * weight)
    if min_p > 0:
        mass, count = _mass(row, top, temperature, top + temperature * tl.log(min_p), VOCABULARY, BLOCK)
        kept = tl.minimum(kept, mass)
    # The sums are rounded, and the margin keeps a draw next to 1 from reaching a token that was cut.
    target = tl.minimum(uniform, 1 - 1e-6) * kept
    logit, above = _search(row, top, temperature, target, False, VOCABULARY, BLOCK, BITS)
    nth = tl.minimum((target - above) / tl.exp((logit - top) / temperature), VOCABULARY)
    return _nth_equal(row, logit, nth.to(tl.int32), VOCABULARY, BLOCK)


@triton.jit
def _draw(
    logits: tl.tensor,
    settings: tl.tensor,
    draws: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    SEARCHED: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """One row. Logits that aren't finite give a token in the vocabulary, with a log-prob that isn't finite."""
    index, block = tl.program_id(0), tl.arange(0, BLOCKS)
    row, own, blocks = logits + index.to(tl.int64) * VOCABULARY, settings + index * 4, tl.cdiv(VOCABULARY, BLOCK)
    block_tops = tl.load(tops + index * blocks + block, block < blocks, other=-1e30)
    top, temperature, uniform = tl.max(block_tops), _temperature(own), tl.load(draws + index)
    weights = tl.load(masses + index * blocks + block, block < blocks, other=0.0)
    weights *= tl.exp((block_tops - top) / temperature)
    whole = tl.sum(weights.to(tl.float64))
    if tl.load(own) == 0:
        start = tl.argmax(block_tops, 0) * BLOCK
        token = start + tl.argmax(_logits(row, start, VOCABULARY, BLOCK), 0)
    elif (tl.load(own + 1) < 1) | (tl.load(own + 2) > 0) | (tl.load(own + 3) > 0):
        token = _draw_likeliest(row, own, top, whole, uniform, VOCABULARY, SEARCHED, BITS)
    else:
        found, before = _find(weights, uniform * whole, BLOCKS)
        start = found * BLOCK
        in_block = tl.exp((_logits(row, start, VOCABULARY, BLOCK) - top) / temperature)
        found, before = _find(in_block, uniform * whole - before, BLOCK)
        token = start + found
    token = tl.minimum(token, VOCABULARY - 1)
    tl.store(tokens + index, token)
    tl.store(logprobs + index, (tl.load(row + token).to(tl.float32) - top) / temperature - tl.log(whole.to(tl.float32)))
