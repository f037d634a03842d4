"""Which layouts the engine can run, and what they take of a device. None of it needs Megatron."""

from dataclasses import dataclass, replace

import torch

from rl_config import ConfigError, EngineConfig, MegatronOptions, parse_options
from rl_config.checks import check_layout
from rl_controller.models import Adapter, Device, ModelInfo
from rl_engines.megatron.families import architecture, is_latent, routed_layers, unsupported
from rl_engines.memory import Footprint


def options_of(config: EngineConfig, key: str) -> MegatronOptions:
    return parse_options(MegatronOptions, config.options, f"{key}.options")


def may_fuse(info: ModelInfo, options: MegatronOptions) -> bool:
    """Whether the layers are Transformer Engine's, where it can run. Those hide the inputs that an adapter reads."""
    return options.transformer_engine and not info.adapter


def stage_layers(layers: int, stages: int) -> list[int]:
    """The layers in each stage. Those left over go to the first ones, because the last also runs the head."""
    return [layers // stages + (stage < layers % stages) for stage in range(stages)]


def check_engine(info: ModelInfo, config: EngineConfig, key: str) -> None:
    if reason := unsupported(info):
        raise ConfigError(f"{key}.backend=megatron can't run this model: {reason}.")
    check_layout(config, key)
    parallel, virtual, sizes = config.parallel, options_of(config, key).virtual_pipeline, architecture(info)
    routed = routed_layers(info)
    experts = sizes["num_moe_experts"] if routed else 0

    divided = {"attention heads": info.heads, "key heads": info.key_heads}
    if len(routed) < info.layers:
        divided["feed-forward units"] = sizes["ffn_hidden_size"]
    if routed:
        divided["units of shared experts"] = sizes.get("moe_shared_expert_intermediate_size", 0)
    for name, count in divided.items():
        if count % parallel.tensor:
            raise ConfigError(f"{key}.parallel.tensor={parallel.tensor} must divide the model's {count} {name}.")

    pipeline, interleaved = f"{key}.parallel.pipeline={parallel.pipeline}", f"{key}.options.virtual_pipeline={virtual}"
    if virtual > 1 and parallel.pipeline == 1:
        raise ConfigError(f"{interleaved} needs several stages, but {pipeline}.")
    if parallel.pipeline * virtual > info.layers:
        stages = f"{pipeline} times {interleaved}" if virtual > 1 else pipeline
        raise ConfigError(f"{stages} makes more stages than the model's {info.layers} layers.")

    expert = f"{key}.parallel.expert={parallel.expert}"
    if parallel.expert > 1 and not experts:
        raise ConfigError(f"{expert} needs a mixture of experts, and this model is dense.")
    if experts % parallel.expert:
        raise ConfigError(f"{expert} must divide the model's {experts} experts.")
    if config.devices // parallel.pipeline % parallel.expert:
        raise ConfigError(f"{expert} times {pipeline} must divide {key}.devices={config.devices}.")


@dataclass(frozen=True, kw_only=True)
class StageFootprint(Footprint):
    """That of a device in the first pipeline stage, which holds the most, with the last stage's head added."""

    config: EngineConfig
    virtual: int

    @classmethod
    def of(
        cls, info: ModelInfo, config: EngineConfig, options: MegatronOptions, device: Device, dtype: torch.dtype
    ) -> "StageFootprint":
        shared = architecture(info).get("moe_shared_expert_intermediate_size", 0)
        info = replace(info, vocab_size=-(-info.vocab_size // config.parallel.tensor), mlp_size=info.mlp_size + shared)
        if is_latent(info):
            expanded = info.heads * (info.config.qk_nope_head_dim + info.config.qk_rope_head_dim)
            info = replace(info, query_size=expanded, key_size=expanded)
        return cls(
            info=info,
            device=device,
            dtype=dtype,
            sequence=config.parallel.sequence,
            gradient_checkpointing=options.gradient_checkpointing,
            chosen_chunk_tokens=options.head_chunk_tokens,
            config=config,
            virtual=options.virtual_pipeline,
        )

    def state(self, trainable: bool) -> tuple[int, int, int]:
        """Weights and gradients are whole on each data-parallel copy; only masters and moments are sharded."""
        info, parallel, size = self.info, self.config.parallel, self.dtype.itemsize
        routed, expert_layer = len(routed_layers(info)), self._expert_parameters
        outer = info.outer_parameters if parallel.pipeline == 1 else info.config.vocab_size * info.hidden_size
        # Some stage has experts in all its layers, even if the first has dense ones.
        experts = min(self._layers, routed) * expert_layer
        others = (info.parameters - info.outer_parameters - routed * expert_layer) * self._layers // info.layers
        stage, replicated = outer + others + experts, self._layers * self._replicated_parameters
        own = (outer + others - replicated) // parallel.tensor + replicated + experts // parallel.expert
        sharded = stage // (self.config.devices // parallel.pipeline)
        if not trainable:
            return size * own, 0, 0
        if info.adapter:
            return self._adapted_state(info.adapter, frozen=size * own)
        return size * own + 4 * sharded * (size != 4), 4 * own, 8 * sharded

    def _adapted_state(self, adapter: Adapter, frozen: int) -> tuple[int, int, int]:
        """The factors are their own masters. Those of linear layers count as whole on each tensor rank."""
        parallel, linear = self.config.parallel, adapter.without_experts().parameters
        own = (linear + (adapter.parameters - linear) // parallel.expert) * self._layers // self.info.layers
        sharded = adapter.parameters * self._layers // self.info.layers // (self.config.devices // parallel.pipeline)
        return frozen + 4 * own, 4 * own, 8 * sharded

    @property
    def _derived_bytes(self) -> int:
        return 0  # An adapter is never merged into the experts that compute.

    @property
    def _expert_parameters(self) -> int:
        """Those of one layer's routed experts."""
        sizes = architecture(self.info)
        count: int = 3 * self.info.hidden_size * sizes.get("moe_ffn_hidden_size", 0) * sizes.get("num_moe_experts", 0)
        return count

    @property
    def _replicated_parameters(self) -> int:
        """Those of a layer's matrices that every tensor rank holds whole: its router, and what makes its latents."""
        rows: int = architecture(self.info).get("num_moe_experts", 0)
        if is_latent(self.info):
            source = self.info.config
            rows += (source.q_lora_rank or 0) + source.kv_lora_rank + source.qk_rope_head_dim
        return rows * self.info.hidden_size

    @property
    def _layers(self) -> int:
        pipeline = self.config.parallel.pipeline
        return sum(stage_layers(self.info.layers, pipeline * self.virtual)[::pipeline])

    @property
    def _layer_bytes(self) -> int:
        # A token is copied for each of its experts, on the way there and on the way back.
        copies: int = 2 * architecture(self.info).get("moe_router_topk", 0) * self.info.hidden_size
        return (super()._layer_bytes + self.dtype.itemsize * copies) // self.config.parallel.tensor

    def _token_bytes(self, recomputed: bool) -> int:
        # The first stage starts a pass for each stage before the first comes back, and more when interleaved.
        pipeline, tensor = self.config.parallel.pipeline, self.config.parallel.tensor
        kept = self._layers * pipeline + (self._layers * (pipeline - 1) // self.virtual if self.virtual > 1 else 0)
        if recomputed:
            return kept * self.dtype.itemsize * self.info.hidden_size // tensor + 2 * self._layer_bytes
        return kept * self._layer_bytes
