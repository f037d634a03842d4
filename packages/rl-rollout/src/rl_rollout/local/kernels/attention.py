"""Attention over pages, in which a prompt's keys and values are read once for all its samples.

A layer takes four launches: the new keys and values are stored; runs of tokens attend to their prompt's pages; they
attend to their own; and the parts are merged. Where runs are few and long, several programs share each.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_controller.models.fast_path import Variant
from rl_rollout.local.cache import LayerCache
from rl_rollout.local.pages import PAGE

# With these, a program stays within the 99 KiB of shared memory that a consumer card gives it.
_QUERY_BYTES, _CACHE_BYTES = 16 * 1024, 32 * 1024
_LINES = 16


class Work(NamedTuple):
    """One launch of `_attend`. The tensors are int32, and a captured graph fixes only their sizes and the rest."""

    runs: Tensor
    """[programs, 3]: a run's first token, its count of tokens, and its table's start in `tables`. Spares have zeros."""
    tables: Tensor
    seen: Tensor
    skipped: Tensor
    shares: Tensor
    """One number: into how many shares each run is cut. Runs times shares is at most the number of programs."""
    most_shares: int
    run_tokens: int


def run_tokens(group: int, key_size: int, itemsize: int) -> int:
    """The most tokens in a run, where `group` query heads share a key head. One program takes all their queries."""
    return max(min(_QUERY_BYTES // (_block(key_size) * itemsize), 64) // group, 1)


def attend(
    cache: LayerCache,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    variant: Variant,
    slots: Tensor,
    prompt: Work,
    own: Work,
) -> Tensor:
    """Inputs and result are [tokens, heads, size]. Of `cache` only the addresses are used. The span is in the work."""
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    (tokens, heads, key_size), (_, key_heads, value_size) = query.shape, value.shape
    value_sizes = {"VALUE_SIZE": value_size, "VALUE_BLOCK": _block(value_size)}
    sizes = {"KEY_HEADS": key_heads, "PAGE": PAGE, "KEY_SIZE": key_size, "KEY_BLOCK": _block(key_size), **value_sizes}
    lines = tokens * key_heads
    _store[(triton.cdiv(lines, _LINES),)](key, value, cache.addresses, slots, lines, LINES=_LINES, **sizes)

    parts, group = prompt.most_shares + own.most_shares, heads // key_heads
    outputs = query.new_empty(tokens, heads, parts, value_size, dtype=torch.float32)
    sums = query.new_empty(tokens, heads, parts, dtype=torch.float32)
    token_bytes = (_block(key_size) + _block(value_size)) * query.itemsize
    at_once = next((count for count in (64, 32) if count * token_bytes <= _CACHE_BYTES), 16)
    for work, first_part in ((prompt, 0), (own, prompt.most_shares)):
        _attend[len(work.runs), key_heads](
            *(query, cache.addresses, work.runs, work.tables, work.seen, work.skipped, work.shares),
            *(outputs, sums, scale, first_part, parts),
            CAP=float(variant.cap or 0),
            GROUP=group,
            LINES=_block(work.run_tokens * group),
            TOKENS=at_once,
            num_stages=3 if at_once * token_bytes <= _CACHE_BYTES else 1,
            **sizes,
        )

    merged = query.new_empty(tokens, heads, value_size)
    _merge[(triton.cdiv(tokens * heads, _LINES),)](
        *(outputs, sums, merged, sums if variant.sinks is None else variant.sinks),
        *(prompt.seen, own.seen, prompt.shares, own.shares),
        *(tokens * heads, prompt.most_shares, parts),
        SINKS=variant.sinks is not None,
        HEADS=heads,
        LINES=_LINES,
        **value_sizes,
    )
    return merged


def _block(size: int) -> int:
    """A side of a block that `tl.dot` takes."""
    block: int = max(triton.next_power_of_2(size), 16)
    return block


@triton.jit
def pointer_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    pointer = tl.load(address).to(tl.pointer_type(like.dtype.element_ty))
    return tl.multiple_of(pointer, 16)


@triton.jit(do_not_specialize=["slots", "lines"])
def _store(
    key: tl.tensor,
    value: tl.tensor,
    addresses: tl.tensor,
    slots: tl.tensor,
    lines: tl.tensor,
    LINES: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """A line is one head of one token."""
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    slot = tl.load(slots + line // KEY_HEADS, line < lines, other=0).to(tl.int64)
    place = (slot // PAGE * KEY_HEADS + line % KEY_HEADS) * PAGE + slot % PAGE

    in_key = tl.arange(0, KEY_BLOCK)[None, :]
    real = (line < lines) & (in_key < KEY_SIZE)
    tl.store(
        pointer_at(addresses, key) + place * KEY_SIZE + in_key, tl.load(key + line * KEY_SIZE + in_key, real), real
    )

    in_value = tl.arange(0, VALUE_BLOCK)[None, :]
    real = (line < lines) & (in_value < VALUE_SIZE)
    new = tl.load(value + line * VALUE_SIZE + in_value, real)
    tl.store(pointer_at(addresses + 1, value) + place * VALUE_SIZE + in_value, new, real)


@triton.jit(do_not_specialize=["runs", "tables", "seen", "skipped", "share_count", "first_part", "parts"])
def _attend(
    query: tl.tensor,
    addresses: tl.tensor,
    runs: tl.tensor,
    tables: tl.tensor,
    seen: tl.tensor,
    skipped: tl.tensor,
    share_count: tl.tensor,
    outputs: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    first_part: tl.tensor,
    parts: tl.tensor,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    LINES: tl.constexpr,
    TOKENS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """One run's queries for one key head, against one share of its pages. Leaves a result and its log-sum-exp."""
    shares, key_head = tl.maximum(tl.load(share_count), 1), tl.program_id(1)
    run, share = runs + tl.program_id(0) // shares * 3, tl.program_id(0) % shares
    count = tl.load(run + 1)
    if count > 0:
        line, in_key, in_value = tl.arange(0, LINES), tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
        token, real = tl.load(run) + line // GROUP, line < count * GROUP
        head = (token.to(tl.int64) * KEY_HEADS + key_head) * GROUP + line % GROUP
        is_key, is_value = (in_key < KEY_SIZE)[None, :], (in_value < VALUE_SIZE)[None, :]
        queries = tl.load(query + head[:, None] * KEY_SIZE + in_key[None, :], real[:, None] & is_key, other=0.0)
        keys, values, table = pointer_at(addresses, query), pointer_at(addresses + 1, query), tables + tl.load(run + 2)

        firsts, lengths = tl.load(skipped + token, real, other=0), tl.load(seen + token, real, other=0)
        longest = tl.max(lengths)
        lowest = tl.min(tl.where(firsts < lengths, firsts, longest))
        each = tl.cdiv(longest - lowest, TOKENS * shares) * TOKENS
        top, total = tl.full([LINES], -1e30, tl.float32), tl.zeros([LINES], tl.float32)
        result = tl.zeros([LINES, VALUE_BLOCK], tl.float32)
        for start in range(lowest + share * each, tl.minimum(lowest + share * each + each, longest), TOKENS):
            at = start + tl.arange(0, TOKENS)
            page = tl.load(table + at // PAGE, at < longest, other=0).to(tl.int64)
            place, written = ((page * KEY_HEADS + key_head) * PAGE + at % PAGE)[:, None], (at < longest)[:, None]
            k = tl.load(keys + place * KEY_SIZE + in_key[None, :], written & is_key, other=0.0)
            v = tl.load(values + place * VALUE_SIZE + in_value[None, :], written & is_value, other=0.0)
            scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
            if CAP > 0:
                scores = CAP - 2 * CAP / (tl.exp(tl.minimum(scores * (2 / CAP), 30.0)) + 1)
            sees = (firsts[:, None] <= at[None, :]) & (at[None, :] < lengths[:, None])
            scores = tl.where(sees, scores, float("-inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
            total, top = total * fade + tl.sum(weights, 1), higher
            result = tl.dot(weights.to(v.dtype), v, result * fade[:, None], input_precision="ieee")

        part, total = head * parts + first_part + share, tl.where(total == 0, 1.0, total)
        tl.store(sums + part, top + tl.log(total), real)
        output = outputs + part[:, None] * VALUE_SIZE + in_value[None, :]
        tl.store(output, result / total[:, None], real[:, None] & is_value)


@triton.jit(
    do_not_specialize=["sinks", "prompt_seen", "own_seen", "prompt_shares", "own_shares", "lines", "own_part", "parts"]
)
def _merge(
    outputs: tl.tensor,
    sums: tl.tensor,
    merged: tl.tensor,
    sinks: tl.tensor,
    prompt_seen: tl.tensor,
    own_seen: tl.tensor,
    prompt_shares: tl.tensor,
    own_shares: tl.tensor,
    lines: tl.tensor,
    own_part: tl.tensor,
    parts: tl.tensor,
    SINKS: tl.constexpr,
    HEADS: tl.constexpr,
    LINES: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """A line is one head of one token. One that sees nothing, as a spare row's, gets zeros."""
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    in_value = tl.arange(0, VALUE_BLOCK)[None, :]
    sees_prompt = tl.load(prompt_seen + line // HEADS, line < lines, other=0) > 0
    sees_own = tl.load(own_seen + line // HEADS, line < lines, other=0) > 0
    top, total = tl.full([LINES, 1], -1e30, tl.float32), tl.zeros([LINES, 1], tl.float32)
    if SINKS:
        top, total = tl.load(sinks + line % HEADS).to(tl.float32), total + 1
    result, first_own = tl.zeros([LINES, VALUE_BLOCK], tl.float32), tl.load(prompt_shares)
    for index in range(first_own + tl.load(own_shares)):
        real = tl.where(index < first_own, sees_prompt, sees_own)
        part = line * parts + tl.where(index < first_own, index, index - first_own + own_part)
        own_sum = tl.load(sums + part, real, other=float("-inf"))
        output = tl.load(outputs + part * VALUE_SIZE + in_value, real & (in_value < VALUE_SIZE), other=0.0)
        higher = tl.maximum(top, own_sum)
        weight, fade = tl.exp(own_sum - higher), tl.exp(top - higher)
        total, top, result = total * fade + weight, higher, result * fade + output * weight
    result /= tl.where(total == 0, 1.0, total)
    tl.store(merged + line * VALUE_SIZE + in_value, result, (line < lines) & (in_value < VALUE_SIZE))
