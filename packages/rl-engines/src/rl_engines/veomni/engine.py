"""The `veomni` backend: the `fsdp` engine's passes, optimizer and checkpoints, on a model that VeOmni lays out."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_config import EngineConfig, FsdpOptions, ModelConfig, parse_options, require_library
from rl_controller.models import Device, ModelInfo
from rl_controller.models.fast_path import CAUSAL, Attention, Variant
from rl_engines.fsdp.engine import FsdpEngine
from rl_engines.fsdp.weights import Weights
from rl_engines.memory import Footprint
from rl_engines.registry import EngineRegistry
from rl_engines.value_head import ValueHead
from rl_engines.veomni import cpu
from rl_engines.veomni.compatibility import loading_veomni
from rl_engines.veomni.limits import check_model, check_parallel, expert_count

_DEVICES = ["cpu", "cuda", "npu"]


@EngineRegistry.register("language_model", "veomni", _DEVICES)
class VeOmniEngine(FsdpEngine):
    # VeOmni's text models apply RoPE before the exchange, with the position ids as they are given.
    position_ids_sliced_by = "inputs"

    @classmethod
    def check(cls, info: ModelInfo, config: EngineConfig, key: str = "actor") -> None:
        check_model(info, key)
        check_parallel(info, config, parse_options(FsdpOptions, config.options, f"{key}.options").shard_devices, key)
        # Apart from the experts, the rules are those of any FSDP layout.
        super().check(info, replace(config, parallel=replace(config.parallel, expert=1)), key)

    @classmethod
    def lends_model(cls, config: EngineConfig) -> bool:
        return False

    @classmethod
    def _footprint_of(cls, info: ModelInfo, config: EngineConfig, device: Device, dtype: torch.dtype) -> Footprint:
        if count := expert_count(info):
            # A layer gathers only this rank's experts.
            elsewhere = (
                3 * info.hidden_size * info.config.moe_intermediate_size * (count - count // config.parallel.expert)
            )
            # Each expert's input and output are kept too, and the footprint counts 4 values for each unit of width.
            routed = 2 * info.config.num_experts_per_tok * info.hidden_size // 4
            info = replace(info, layer_parameters=info.layer_parameters - elsewhere, mlp_size=info.mlp_size + routed)
        return super()._footprint_of(info, config, device, dtype)

    def _load(self, model: ModelConfig, trainable: bool) -> tuple[Weights, dist.ProcessGroup | None]:
        require_library("veomni", self._key)
        with loading_veomni():
            if self._device.kind == "cpu":
                cpu.adapt_library()
            from rl_engines.veomni.weights import VeOmniShardedWeights, VeOmniWholeWeights

        arguments = model, self._head, self._device, trainable, self._adapter
        if not (shards := self._footprint.shards):
            return VeOmniWholeWeights(*arguments), None
        weights = VeOmniShardedWeights(*arguments, self._world, shards, self._config.parallel)
        return weights, weights.state.ulysses_group

    def _recomputes(self, tokens: int) -> bool:
        # A recomputed layer exchanges its tokens again, so the ranks that divide the experts must decide alike.
        if self._config.parallel.expert > 1 and self._footprint.gradient_checkpointing is None:
            tokens = max(self._world.gather(tokens))
        return super()._recomputes(tokens)

    @staticmethod
    def _attend(
        attention: Attention,
        group: dist.ProcessGroup,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        variant: Variant = CAUSAL,
    ) -> Tensor:
        from veomni.ops.kernels.attention.ulysses import prepare_ulysses_qkv, restore_ulysses_output

        *whole, _ = prepare_ulysses_qkv(query[None], key[None], value[None], group=group, ulysses_size=group.size())
        query, key, value = (x[0] for x in whole)
        output: Tensor = restore_ulysses_output(attention(layer, query, key, value, scale, variant)[None], group=group)
        return output[0]


@EngineRegistry.register("value_model", "veomni", _DEVICES)
class VeOmniValueEngine(VeOmniEngine):
    _head = ValueHead
    _key = "critic"
