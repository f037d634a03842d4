"""A model from VeOmni's builders, whole on one device or sharded over many.

We read the weights ourselves: VeOmni's loader would fill in any that the files lack with random numbers.
"""

from dataclasses import fields, replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel
from veomni.arguments.arguments_types import MixedPrecisionConfig, OpsImplementationConfig
from veomni.distributed.parallel_state import init_parallel_state, use_parallel_state
from veomni.distributed.torch_parallelize import build_parallelize_model
from veomni.models import build_foundation_model

from rl_config import ModelConfig, ParallelConfig
from rl_controller.models import Adapter, CausalLM, Device, compat, load_model, repeated_blocks
from rl_controller.models.vision import language_model, sees
from rl_engines.checkpoint import Piece
from rl_engines.fsdp.sharding import Root, ShardedWeights
from rl_engines.fsdp.weights import WholeWeights
from rl_engines.head import Head
from rl_engines.veomni import cpu
from rl_engines.veomni.compatibility import loading_veomni
from rl_engines.veomni.experts import compute_here, dispatch_tokens, experts_of
from rl_engines.world import World


def build_model(model: ModelConfig) -> PreTrainedModel:
    """VeOmni's float32 language model, with its parameters on the meta device."""
    config = (skeleton := Head.skeleton(model)).config
    if sees(config):
        # VeOmni's own take no shared prompts with sampled placeholders, and split the tower through flash-attn alone.
        return skeleton
    config.update({"output_router_logits": False, **compat.EAGER_EXPERTS})
    # The other kernels need packages of their own, and without flash-attn transformers would fetch one from the Hub.
    # `sdpa` runs only in the check at load, after which packed attention takes its place.
    kernels = {field.name: "eager" for field in fields(OpsImplementationConfig) if field.name != "qat_implementation"}
    with loading_veomni():
        ops = OpsImplementationConfig(**kernels | {"attn_implementation": "sdpa"})
        module: PreTrainedModel = build_foundation_model(
            config, torch_dtype="float32", init_device="meta", ops_implementation=ops
        )
    for experts in experts_of(module).values():
        compute_here(experts)
    return module


class VeOmniWholeWeights(WholeWeights):
    """On one device VeOmni parallelizes nothing, so there is no parallel state and no process group."""

    def _load(self, model: ModelConfig, device: Device, dtype: torch.dtype) -> CausalLM:
        if sees((module := build_model(model)).config):
            return load_model(model, device, dtype)
        module.load_state_dict(load_model(model, device, dtype).module.state_dict(keep_vars=True), assign=True)
        return CausalLM(module.to(device.place), device)


class _Root(Root):
    """Answers VeOmni's builder for the model inside."""

    def get_parallel_plan(self) -> Any:
        model: Any = self.module
        plan = model.get_parallel_plan()
        # An adapter's factors go with their experts.
        placements = plan.extra_parallel_plan["ep"]
        placements |= {f"{name}_lora_{factor}": shard for name, shard in placements.items() for factor in "AB"}
        plan.update_prefix("module")
        return plan

    def float(self) -> Self:
        """The builder calls this to get float32 masters. Whatever has another type is meant to keep it."""
        return self


class VeOmniShardedWeights(ShardedWeights):
    """Under expert parallel a rank has a run of each layer's experts, sharded along their second axis."""

    def __init__(
        self,
        model: ModelConfig,
        head: type[Head],
        device: Device,
        trainable: bool,
        adapter: Adapter | None,
        world: World,
        shards: int,
        parallel: ParallelConfig,
    ) -> None:
        self.state = init_parallel_state(
            dp_size=world.size // parallel.sequence,
            dp_replicate_size=world.size // shards,
            dp_shard_size=shards // parallel.sequence,
            ulysses_size=parallel.sequence,
            extra_parallel_sizes=(parallel.expert,),
            device_type=device.kind,
            name=None,
        )
        self._expert_shards = shards // parallel.expert
        self._divided: set[str] = set()
        super().__init__(model, head, device, trainable, adapter, world, shards)

    def gather(self, name: str, part: Tensor) -> Tensor:
        local = super().gather(name, part)
        if name not in self._divided:
            return local
        parts = local.new_empty(self.state.ep_size, *local.shape)
        dist.all_gather(list(parts), local.contiguous(), self.state.ep_group)
        return parts.flatten(0, 1)

    def _skeleton(self, model: ModelConfig) -> PreTrainedModel:
        return build_model(model)

    def _shard(self, module: PreTrainedModel, dtype: torch.dtype, whole: set[str]) -> Root:
        # The builder can't be told to leave a parameter alone, so those that stay whole are hidden from it.
        places = [(module.get_submodule(owner), name) for owner, _, name in (x.rpartition(".") for x in whole)]
        hidden = [owner.get_parameter(name) for owner, name in places]
        for owner, name in places:
            setattr(owner, name, None)
        with use_parallel_state(self.state):
            root: Root = build_parallelize_model(
                _Root(module),
                init_device="meta",
                should_skip_hf_weight_load=True,
                basic_modules=list({type(layer).__name__ for layer in repeated_blocks(language_model(module))}),
                mixed_precision=MixedPrecisionConfig(
                    param_dtype=str(dtype).removeprefix("torch."), reduce_dtype="float32", cast_forward_inputs=False
                ),
                # It would need train mode, and so dropout. The engine recomputes layers by itself.
                enable_gradient_checkpointing=False,
            )
        for (owner, name), weight in zip(places, hidden, strict=True):
            setattr(owner, name, weight)

        if self.state.ep_enabled:
            for prefix, experts in experts_of(module).items():
                self._divided.update(name for name, _ in experts.named_parameters(prefix))
                dispatch_tokens(experts, self.state)
                if self.state.device_type == "cpu":
                    cpu.adapt_experts(experts, self._expert_shards)
        return root

    def _piece(self, name: str, tensor: Tensor) -> Piece:
        piece = super()._piece(name, tensor)
        if name not in self._divided:
            return piece
        offsets = (self.state.ep_rank * len(tensor) + piece.offsets[0], *piece.offsets[1:])
        return replace(piece, offsets=offsets, whole_shape=(self.state.ep_size * len(tensor), *tensor.shape[1:]))
