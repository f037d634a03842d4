"""The compiled operations that vLLM's CPU runner calls, in torch. Speculative decoding doesn't reach them.

A batch has rows; `slots` gives each row's place in the tables of request state, and `starts` its first token.
"""

import random
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

# An activation looks its kernel up even where it is told not to use it.
BY_NAME: dict[str, Any] = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_quick"))
BY_NAME["get_scheduler_metadata"] = lambda *_: None


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    BY_NAME[function.__name__] = function
    return function


def _tokens(starts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each token's row, and its place among the row's tokens."""
    row = torch.repeat_interleave(starts[: rows + 1].diff().long())
    return row, torch.arange(len(row)) - starts[row]


@_kernel
def gather_block_table_cpu(table: Tensor, output: Tensor, slots: Tensor, *_: Any) -> None:
    output[: len(slots)] = table[slots]


@_kernel
def compute_slot_mapping_cpu(
    table: Tensor, output: Tensor, slots: Tensor, starts: Tensor, positions: Tensor, size: int, used: bool, pad: int
) -> None:
    output.fill_(pad)
    if used:
        compute_slot_mapping_kernel_impl(starts, positions, table[slots], output, size)


@_kernel
def compute_slot_mapping_kernel_impl(starts: Tensor, places: Tensor, table: Tensor, output: Tensor, size: int) -> None:
    row, _ = _tokens(starts, len(table))
    places = places[: len(row)]
    output[: len(row)] = table[row, places // size].long() * size + places % size


@_kernel
def prepare_prefill_inputs_cpu(
    ids: Tensor, _: Tensor, slots: Tensor, starts: Tensor, known: Tensor, __: Tensor, computed: Tensor
) -> None:
    row, offset = _tokens(starts, len(slots))
    ids[: len(row)] = known[slots[row], computed[slots[row]] + offset]


@_kernel
def prepare_pos_seq_lens_cpu(slots: Tensor, starts: Tensor, computed: Tensor, places: Tensor, lengths: Tensor) -> None:
    row, offset = _tokens(starts, len(slots))
    places[: len(row)] = computed[slots[row]] + offset
    lengths.zero_()[: len(slots)] = computed[slots] + starts[: len(slots) + 1].diff()


@_kernel
def prepare_mrope_positions_cpu(
    output: Tensor, known: Tensor, shifts: Tensor, slots: Tensor, starts: Tensor, prefills: Tensor, computed: Tensor
) -> None:
    row, offset = _tokens(starts, len(slots))
    slot = slots[row]
    place = computed[slot] + offset
    stored = known.unflatten(0, (-1, len(output)))[slot, :, place].T
    output[:, : len(row)] = torch.where(place < prefills[slot], stored, place + shifts[slot])


@_kernel
def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor, slots: Tensor, last: Tensor, starts: Tensor, lengths: Tensor, prefills: Tensor, *_: Any
) -> Tensor:
    ends, decodes = starts[1 : len(slots) + 1].long() - 1, lengths > prefills[slots]
    ids[ends[decodes]] = last[slots[decodes], 0].to(ids.dtype)
    return ends


@_kernel
def post_update_cpu(slots: Tensor, computed: Tensor, last: Tensor, counts: Tensor | None, *rest: Tensor) -> None:
    sampled, number, _, starts, known, lengths = rest
    live = slots >= 0
    if starts is not None:
        computed[slots[live]] += starts[: len(slots) + 1].diff()[live]
    slots, ids = slots[live & (number > 0)], sampled[live & (number > 0), 0]
    last[slots, 0] = ids.to(last.dtype)
    room = lengths[slots] < known.shape[1]
    known[slots[room], lengths[slots[room]]] = ids[room].to(known.dtype)
    lengths[slots] += 1
    if counts is not None and counts.numel():
        counts[slots, ids] += 1


@_kernel
def gumbel_sample_cpu(logits: Tensor, slots: Tensor, heat: Tensor, seeds: Tensor, places: Tensor, *_: Any) -> Tensor:
    """The logits have their temperature already. One draw for each row does what noise for each logit would."""
    keys = zip(seeds[slots].tolist(), places.tolist(), strict=True)
    draws = torch.tensor([[random.Random(str(key)).random()] for key in keys], dtype=torch.float64)
    mass = logits.float().softmax(-1).cumsum(-1, dtype=torch.float64)
    drawn = torch.searchsorted(mass, draws * mass[:, -1:], right=True)[:, 0].clamp_max(logits.shape[1] - 1)
    return torch.where(heat[slots] == 0, logits.argmax(-1), drawn)


@_kernel
def cpu_attn_reshape_and_cache(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, at: Tensor, *_: Any) -> None:
    used = (at[: len(key)] >= 0).nonzero()[:, 0]
    block, offset = at[used] // keys.shape[2], at[used] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = key[used], value[used]


@_kernel
def cpu_attention_with_kv_cache(query: Tensor, keys: Tensor, values: Tensor, output: Tensor, *rest: Any) -> None:
    starts, lengths, scale, causal, slopes, window, table, softcap, _, sinks = rest[:10]
    if sinks is not None or keys.dtype != query.dtype:
        raise NotImplementedError("Attention sinks and a quantized cache need a GPU, or vLLM's own CPU build.")
    counts = starts.diff()
    for count in counts[counts > 0].unique().tolist():
        rows = (counts == count).nonzero()[:, 0]
        tokens, ends = starts[rows, None] + torch.arange(count), lengths[rows, None, None]
        blocks = table[rows, : -(-int(ends.max()) // keys.shape[2])].long()
        key, value = (cache[blocks].transpose(1, 2).flatten(2, 3).float() for cache in (keys, values))
        # Rows, key heads, the queries' heads and tokens, keys.
        grouped = query[tokens].transpose(1, 2).reshape(*key.shape[:2], -1, key.shape[3]).float()
        scores = (grouped @ key.mT * scale).view(len(rows), -1, count, key.shape[2])
        ahead = torch.arange(key.shape[2]) - (ends - count + torch.arange(count)[:, None])
        hidden = ahead > 0 if causal else torch.arange(key.shape[2]) >= ends
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        scores = scores if slopes is None else scores + slopes[:, None, None] * ahead[:, None]
        hidden = hidden | (ahead.abs() >= window) if window > 0 else hidden
        shares = scores.masked_fill(hidden[:, None], -torch.inf).softmax(-1).view(*grouped.shape[:3], -1)
        output[tokens] = (shares @ value).view(*scores.shape[:3], -1).transpose(1, 2).to(output.dtype)


@_kernel
def mla_decode_kvcache(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, table: Tensor, lengths: Tensor
) -> None:
    """Latent attention for one token a row. All heads share a key, whose first part is also the value."""
    blocks = table[:, : -(-int(lengths.max()) // cache.shape[1])].long()
    keys = cache[blocks].flatten(1, 2).float()
    hidden = torch.arange(keys.shape[1]) >= lengths[:, None, None]
    shares = (query.float() @ keys.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)
    output.copy_(shares @ keys[..., : output.shape[-1]])


def experts(output: Tensor, hidden_states: Tensor, w1: Tensor, w2: Tensor, **routing: Any) -> None:
    if routing["activation"].value != "silu" or routing["apply_router_weight_on_input"]:
        raise NotImplementedError("These experts need a GPU, or vLLM's own CPU build.")
    chosen, own = routing["topk_ids"].long(), routing["expert_map"]
    chosen = chosen if own is None else own[chosen]
    total = torch.zeros(output.shape)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, choices = (chosen == expert).nonzero().T
        gate, up = functional.linear(hidden_states[tokens], w1[expert]).chunk(2, -1)
        result = functional.linear(functional.silu(gate) * up, w2[expert]).float()
        total.index_add_(0, tokens, result * routing["topk_weights"][tokens, choices, None])
    output.copy_(total)


def gather_uneven(group: Any, input_: Tensor | list[Tensor], dim: int, sizes: list[int]) -> Tensor | list[Tensor]:
    if isinstance(input_, list):
        return [cast(Tensor, gather_uneven(group, tensor, dim, sizes)) for tensor in input_]
    whole = input_.new_zeros(sum(sizes), *input_.shape[1:])
    whole.split(sizes)[group.rank_in_group].copy_(input_)
    return cast(Tensor, group.all_reduce(whole))


def scatter_uneven(group: Any, input_: Tensor, dim: int, sizes: list[int]) -> Tensor:
    return cast(Tensor, group.all_reduce(input_.clone()).split(sizes)[group.rank_in_group])
