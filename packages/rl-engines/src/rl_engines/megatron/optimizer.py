"""Megatron's data parallelism and distributed optimizer, behind a gradient that adds up over calls."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron_optimizer
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from rl_config import OptimizerConfig
from rl_engines.checkpoint import Piece
from rl_engines.megatron.blocks import GRADIENT, MASTER, MOMENTS, Block, Fill
from rl_engines.offload import Stash
from rl_engines.world import World


class ShardedOptimizer:
    """Each data-parallel rank owns a range of the flattened parameters: their masters, moments and summed gradient.

    Where several ranks hold the same parameters, they sum their gradients during a call's last backward pass, bucket by
    bucket. The gradients' buffers exist only until the step.
    """

    _has_gradient: bool
    _summed: bool

    def __init__(
        self, stages: list[Any], blocks: Iterable[Block], config: OptimizerConfig, world: World, weights: Stash
    ) -> None:
        self._config, self._world, self._weights = config, world, weights
        copies = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        self._overlaps = max(copies, parallel_state.get_expert_data_parallel_world_size()) > 1
        settings = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True, overlap_grad_reduce=self._overlaps
        )
        self._stages = [DistributedDataParallel(stage.config, settings, stage) for stage in stages]
        self._buffers = [buffer for stage in self._stages for buffer in stage.buffers + stage.expert_parallel_buffers]
        precision = {"bf16": stages[0].config.bf16, "params_dtype": stages[0].config.params_dtype}
        self._optimizer = megatron_optimizer.get_megatron_optimizer(
            megatron_optimizer.OptimizerConfig(lr=config.lr, use_distributed_optimizer=True, **precision),
            self._stages,
            config_overrides={},
            use_gloo_process_groups=False,
        )
        self._parts = [part for part in self._optimizer.chained_optimizers if not part.is_stub_optimizer]
        self._owned: dict[Tensor, tuple[slice, Tensor]] = {}
        for part in self._parts:
            parameters = (x for group in part.model_fp32_groups + part.model_float16_groups for x in group)
            masters = (x for group in part.shard_fp32_groups + part.shard_fp32_from_float16_groups for x in group)
            for parameter, master in zip(parameters, masters, strict=True):
                span = part._get_model_param_range_map(parameter)["param"]
                self._owned[parameter] = slice(span.start, span.end), master
            # The fsdp engine's Adam: Megatron's choice depends on what is installed, and so would the saved state.
            part.optimizer = torch.optim.AdamW(
                [{"params": [x for group in part.optimizer.param_groups for x in group["params"]]}],
                betas=(config.beta1, config.beta2),
                eps=config.eps,
                weight_decay=config.weight_decay,
                fused=True,
            )

        first = parallel_state.get_tensor_model_parallel_rank() == 0
        unique = {x for block in blocks if not block.repeats and (block.group or first) for x in block.parameters}
        self._counted = {parameter: None for parameter in self._owned if parameter in unique}
        self._place = next(stages[0].parameters()).device
        self.restart(0)

    def restart(self, steps: int) -> None:
        """Drops the gradient, and leaves moments of 0 that count as having seen `steps` updates."""
        self.steps, self._stash = steps, Stash(self._place)
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        for part in self._parts:
            part.optimizer.state.clear()
        self._drop_gradient()
        if steps:
            self._allocate_state()

    def tensors(self) -> list[Tensor]:
        """All that takes device memory beside the parameters and the moments."""
        return [*(master for _, master in self._owned.values()), *(buffer.grad_data for buffer in self._buffers)]

    def offload(self) -> None:
        self._stash.offload(state[kind] for state in self._state.values() for kind in MOMENTS)

    def reload(self) -> None:
        self._stash.reload()

    @contextlib.contextmanager
    def backward_passes(self) -> Iterator[None]:
        """Collective. Surrounds the schedule of one call."""
        self._before_backward()
        config, pauses = self._stages[0].config, [stage.no_sync for stage in self._stages]
        # With these the schedule holds the sums back until its last pass.
        config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        try:
            yield
        finally:
            config.no_sync_func = None
        if self._overlaps:
            self.sum_gradient()

    def sum_gradient(self) -> None:
        """Collective: over data and context ranks, over tensor ranks for norms, and over stages for a tied weight."""
        if self._has_gradient and not self._summed:
            self._weights.reload()
            finalize_model_grads(self._stages)
            self._summed = True

    def step(self, lr: float | None) -> float:
        """Collective. Every rank gets the same norm, so all step or none does."""
        if not self._has_gradient:
            return 0.0
        self._weights.reload()
        self.sum_gradient()
        self._optimizer.prepare_grads()
        own = torch.nn.utils.get_total_norm([self._own(parameter, GRADIENT) for parameter in self._counted])
        norm, limit = math.hypot(*self._world.gather(float(own))), self._config.max_grad_norm
        if math.isfinite(norm):
            if limit is not None and norm > limit:
                torch.nn.utils.clip_grads_with_norm_(self._optimizer.get_parameters(), limit, torch.tensor(norm))
            self.reload()
            if not self.steps:
                self._allocate_state()
            for part in self._parts:
                part.optimizer.param_groups[0]["lr"] = self._config.lr if lr is None else lr
            self._optimizer.step_with_ready_grads()
            self.steps += 1
        self._drop_gradient()
        return norm

    def read(self, block: Block, kind: str) -> Tensor:
        """Collective: the block's masters, summed gradient or moments."""
        if kind == GRADIENT and not self._has_gradient:
            return torch.zeros(block.shape, device=self._place)
        values = block.read(lambda parameter: self._spread(parameter, kind))
        if (owners := _owners(block)).size() > 1:
            dist.all_reduce(values, group=owners)
        return values

    def to_save(self, block: Block, kind: str) -> Piece:
        """Collective: the rows of the block that this rank writes, in host memory."""
        piece, owners = block.piece(self.read(block, kind)), _owners(block)
        start, stop = (len(piece.tensor) * rank // owners.size() for rank in (owners.rank(), owners.rank() + 1))
        offsets = (piece.offsets[0] + start, *piece.offsets[1:])
        return Piece(piece.tensor[start:stop].to("cpu", copy=owners.size() > 1), offsets, piece.whole_shape)

    def write(self, block: Block, kind: str, fill: Fill) -> None:
        """Sets the block's masters or moments. `refresh` must follow new masters."""
        if any(parameter in self._owned for parameter in block.parameters):
            for parameter, part in block.parts(fill):
                if parameter in self._owned:
                    view = block.view(values := self._spread(parameter, kind))
                    view.copy_(part.view(view.shape))
                    self._own(parameter, kind).copy_(values.view(-1)[self._owned[parameter][0]])

    @torch.no_grad()
    def refresh(self) -> None:
        """Collective: the parameters follow their masters."""
        for part in self._parts:
            part._copy_main_params_to_model_params()
        for stage in self._stages:
            stage.start_param_sync(force_sync=True)

    def _before_backward(self) -> None:
        """After it, the sum of all ranks' buffers is the gradient so far."""
        if not self._has_gradient:
            for buffer in self._buffers:
                buffer.grad_data.untyped_storage().resize_(buffer.grad_data.nbytes)
            for stage in self._stages:
                stage.zero_grad_buffer()
        elif self._summed:
            for parameter in (x for stage in self._stages for x in stage.params_with_grad):
                kept = self._owned[parameter][0] if parameter in self._counted else slice(0, 0)
                parameter.main_grad.view(-1)[: kept.start].zero_()
                parameter.main_grad.view(-1)[kept.stop :].zero_()
            for stage in self._stages:
                for buckets in stage.bucket_groups + stage.expert_parallel_bucket_groups:
                    buckets.reset()
        self._has_gradient, self._summed = True, False

    def _own(self, parameter: Any, kind: str) -> Tensor:
        span, master = self._owned[parameter]
        if kind == GRADIENT:
            return self._weights.readable(parameter.main_grad).view(-1)[span]
        return self._weights.readable(master) if kind == MASTER else self._stash.readable(self._state[master][kind])

    def _spread(self, parameter: Tensor, kind: str) -> Tensor:
        """Shaped like the parameter, with zeros outside this rank's range."""
        values = torch.zeros(parameter.shape, device=self._place)
        if parameter in self._owned:
            values.view(-1)[self._owned[parameter][0]] = self._own(parameter, kind)
        return values

    def _allocate_state(self) -> None:
        for part in self._parts:
            for master in part.optimizer.param_groups[0]["params"]:
                # Each needs a count of its own, since Adam adds to it once for each parameter.
                state = {"step": master.new_full((), self.steps), **{x: torch.zeros_like(master) for x in MOMENTS}}
                part.optimizer.state[master] = self._state[master] = state

    def _drop_gradient(self) -> None:
        self._optimizer.zero_grad()
        for buffer in self._buffers:
            buffer.grad_data.untyped_storage().resize_(0)
        self._has_gradient = self._summed = False


def _owners(block: Block) -> Any:
    """The ranks among which the block's ranges are divided."""
    if getattr(block.parameters[0], "allreduce", True):
        return parallel_state.get_data_parallel_group(with_context_parallel=True)
    return parallel_state.get_expert_data_parallel_group()
