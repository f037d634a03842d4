"""Gated linear recurrences over runs of tokens: by chunks in torch's operations, or on a GPU by `fla-core`."""

import functools
import logging

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rl_controller.models.fast_path.recurrence import ScanInputs
from rl_controller.models.fast_path.runs import Runs

log = logging.getLogger(__name__)

FLA_DEVICES = ("cuda",)
# What fades further is lost in rounding all the same, and a CPU is slow with numbers near float32's smallest.
_FAINTEST = -30.0


def scan_runs(runs: Runs, inputs: ScanInputs, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """The outputs, and each run's last state in float32. The runs start from `states`, or else from zeros."""
    value = inputs.value
    # fla's products of float32 numbers have only 10 bits.
    if value.device.type in FLA_DEVICES and value.dtype != torch.float32:
        sizes = tuple(tuple(x.shape[1:]) for x in inputs.tensors)
        if _fla_works(sizes, inputs.delta, value.dtype, value.device):
            return scan_by_fla(runs, inputs, states)
    return scan_by_chunks(runs, inputs, states)


def scan_by_chunks(runs: Runs, inputs: ScanInputs, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """What stays within a chunk is computed for all chunks at once. Only the states go from one step to the next."""
    chunks, sharing = runs.chunks, inputs.value.shape[1] // inputs.key.shape[1]

    def in_chunks(x: Tensor) -> Tensor:
        """[chunks, heads, tokens, ...]"""
        gathered: Tensor = x.index_select(0, chunks.tokens.flatten()).unflatten(0, chunks.tokens.shape)
        return gathered.transpose(1, 2).contiguous().float()

    def for_each_head(x: Tensor) -> Tensor:
        return x.repeat_interleave(sharing, 1) if sharing > 1 else x

    query, key, value, decay, strength = map(in_chunks, inputs.tensors)
    total, strength = (decay * chunks.real[:, None]).cumsum(-1)[..., None], strength * chunks.real[:, None]
    # How much is left at each token of: an earlier token's write, and the state before the chunk.
    fading = _faded((total - total.mT).tril()).tril()
    from_start, to_end = _faded(total), _faded(total[:, :, -1:] - total)
    attention = for_each_head(query @ key.mT) * fading
    if inputs.delta:
        # Each write depends on the writes before it in its chunk. Fading can be applied after solving for them.
        system = for_each_head(key @ key.mT) * strength[..., None]
        identity = torch.eye(system.shape[-1], device=system.device).expand_as(system)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        weights = inverse * (fading * strength[:, :, None])
    else:
        weights = strength[..., None]

    if states is None:
        state = value.new_zeros(len(chunks.order), *inputs.state_shape)
    else:
        state = states.index_select(0, chunks.order)
    reads, writes, last_states = [], [], []
    parts = for_each_head(query), for_each_head(key), value, weights, from_start, to_end
    for query, key, value, weights, from_start_here, to_end in zip(
        *(x.split(chunks.counts) for x in parts), strict=True
    ):
        if len(query) < len(state):
            state, ended = state.split([len(query), len(state) - len(query)])
            last_states.append(ended)
        write = weights @ (value - from_start_here * (key @ state)) if inputs.delta else weights * value
        reads.append(query @ state)
        writes.append(write)
        state = torch.addcmul(key.mT @ (to_end * write), state, from_start_here[:, :, -1:])

    output = torch.addcmul(attention @ torch.cat(writes), from_start, torch.cat(reads))
    output = output.transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)
    return output, torch.cat([state, *reversed(last_states)]).index_select(0, chunks.ranks)


def _faded(log_factor: Tensor) -> Tensor:
    return log_factor.clamp(min=_FAINTEST).exp()


def scan_by_fla(runs: Runs, inputs: ScanInputs, states: Tensor | None) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    dtype, (bounds, host_bounds) = inputs.value.dtype, runs.bounds
    query, key, value, decay, strength = (x[None] for x in inputs.tensors)
    query, key = query.to(dtype), key.to(dtype)
    options = {"initial_state": states, "output_final_state": True, "cu_seqlens": bounds, "cu_seqlens_cpu": host_bounds}
    if inputs.delta:
        output, last = chunk_gated_delta_rule(query, key, value, decay.float(), strength, scale=1.0, **options)
    else:
        query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
        value = (value * strength[..., None]).to(dtype)
        output, last = chunk_simple_gla(query, key, value, decay.float(), scale=1.0, **options)
    return output.squeeze(0), last


@functools.cache
def _fla_works(sizes: tuple[tuple[int, ...], ...], delta: bool, dtype: torch.dtype, device: torch.device) -> bool:
    """The trial before its first use for these sizes. It gives way with one line."""
    try:
        # The first use may be in the sampler, or in a layer that must save the same tensors when it is computed again.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        ):
            if _fla_agrees(sizes, delta, dtype, device):
                return True
        reason = "its results differ from ours"
    except ModuleNotFoundError as error:
        reason = f"{error}. The extra `fla` brings it"
    except Exception as error:  # Triton may refuse these sizes on this device.
        reason = f"{type(error).__name__}: {error}".strip().partition("\n")[0].rstrip(".")
    log.warning("Running recurrent layers without fla-core, which is slower: %s.", reason)
    return False


def _fla_agrees(sizes: tuple[tuple[int, ...], ...], delta: bool, dtype: torch.dtype, device: torch.device) -> bool:
    """Forward and backward, from given states, on runs that end inside chunks."""
    runs, generator = Runs(np.array([70, 3, 130]), device), torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    query, key, value, decay, strength = (random(int(runs.lengths.sum()), *size) for size in sizes)
    tensors = (
        F.normalize(query, dim=-1),
        F.normalize(key, dim=-1),
        value.to(dtype),
        -decay.abs() / 50,
        strength.sigmoid(),
    )
    inputs = ScanInputs(*tensors, delta)
    states = random(len(runs.lengths), *inputs.state_shape)
    leaves = [x.requires_grad_() for x in (*tensors, states)]
    directions = random(*value.shape), random(*states.shape)

    results = []
    for function in (scan_by_fla, scan_by_chunks):
        outputs = [x.float() for x in function(runs, inputs, states)]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, directions)])
    pairs = zip(*results, strict=True)
    return all((actual - expected).float().norm() <= 0.05 * expected.float().norm() for actual, expected in pairs)
