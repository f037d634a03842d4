"""The `fsdp` backend: a transformers model, trained as it is, on one device or sharded over many."""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from rl_config import ConfigError, EngineConfig, FsdpOptions, ModelConfig, parse_options
from rl_config.checks import check_features, check_layout, data_size
from rl_controller.models import (
    Device,
    ModelInfo,
    base_of,
    dropped_towers,
    exact_dtype,
    load_info,
    quantization_of,
    quantized_weights,
    unreadable,
)
from rl_controller.models.vision import patch_count
from rl_engines import inputs, lora
from rl_engines.checkpoint import OPTIMIZER, WEIGHTS, Piece, SavedPieces, save_pieces
from rl_engines.export import write_model_together
from rl_engines.fsdp.optimizer import MasterOptimizer
from rl_engines.fsdp.sharding import ShardedWeights
from rl_engines.fsdp.weights import Weights, WholeWeights
from rl_engines.head import Head
from rl_engines.kernels import CompiledLayers, Kernels
from rl_engines.layout import DataParallel
from rl_engines.memory import EngineMemory, Footprint
from rl_engines.micro_batches import Sequence, cut_equally, cut_packed, cut_padded, cut_rows
from rl_engines.offload import Stash
from rl_engines.passes import Call, PassEngine
from rl_engines.recompute import recomputing
from rl_engines.registry import EngineRegistry
from rl_engines.sequence import attend_across_ranks, sliced
from rl_engines.value_head import ValueHead
from rl_engines.world import World

log = logging.getLogger(__name__)


@EngineRegistry.register("language_model", "fsdp", ["cpu", "cuda"])
class FsdpEngine(PassEngine):
    position_ids_sliced_by = "inputs"
    _optimizer: MasterOptimizer | None
    _attend = staticmethod(attend_across_ranks)

    def __init__(
        self,
        model: ModelConfig,
        config: EngineConfig | None = None,
        device: Device | None = None,
        *,
        trainable: bool = True,
    ) -> None:
        model = replace(model, dtype=exact_dtype(model))
        config, device = config or EngineConfig(), device or Device.select()
        check_features(model, config, self._key)
        self._source, self._config = model, config
        self._world = world = World.join(config.devices, device, self._key)
        with world.together():
            self.check(info := load_info(model), config, self._key)
        # A model that never trains needs no adapter, and has an adapter folder's merged into its weights.
        self._info, self._adapter = info, info.adapter if trainable else None
        # The ranks of a sequence group must cut their share alike, even if their devices differ a little.
        self._device = device = replace(device, memory_bytes=min(world.gather(device.memory_bytes)))
        self._footprint = self._footprint_of(info, config, device, device.compute_dtype(model.dtype))
        self.max_tokens_per_micro_batch = self._footprint.budget(config)

        self._host_masters = trainable and config.offload_optimizer == "always"
        self._weights, self._sequence_group = self._load(base_of(model) if self._adapter else model, trainable)
        self._share_groups = [self._sequence_group] if self._sequence_group else []
        self._stash = Stash(device.place)
        masters = self._weights.masters
        self._trained = {name: masters[name] for name in self._weights.added} if self._adapter else masters
        self.model = self._weights.model if self.lends_model(config) else None
        self._optimizer = self._new_optimizer() if trainable else None

        sequence = config.parallel.sequence
        _check_sequence(self._weights.model.declined, config, self._key)
        self.data_parallel = DataParallel(world.rank // sequence, data_size(config), world.rank % sequence == 0)

        options = parse_options(FsdpOptions, config.options, f"{self._key}.options")
        self._kernels = Kernels(self._weights.model.info, device, options.compile)
        self._layers = CompiledLayers(self._weights.model, self._kernels, split=sequence > 1)
        self._layers.check(self._probe, backward=trainable)

    @classmethod
    def check(cls, info: ModelInfo, config: EngineConfig, key: str = "actor") -> None:
        if quantization := quantization_of(info.config):
            raise ConfigError(f"{key}.backend={config.backend} can't run this model, {unreadable(quantization)}")
        for name in ("tensor", "pipeline", "expert"):
            if (size := getattr(config.parallel, name)) > 1:
                raise ConfigError(
                    f"{key}.parallel.{name}={size} is not available with {key}.backend=fsdp, which shards the weights "
                    f"over {key}.devices and can split sequences with {key}.parallel.sequence."
                )
        check_layout(config, key)
        _check_sequence(info.unpackable, config, key)
        if (sequence := config.parallel.sequence) > info.heads:
            raise ConfigError(f"{key}.parallel.sequence={sequence} exceeds the model's {info.heads} attention heads.")
        shards = parse_options(FsdpOptions, config.options, f"{key}.options").shard_devices
        if shards and config.devices % shards:
            raise ConfigError(f"{key}.options.shard_devices={shards} must divide {key}.devices={config.devices}.")

    @classmethod
    def lends_model(cls, config: EngineConfig) -> bool:
        return cls._head is Head and config.devices == 1 and not config.offload_weights

    @classmethod
    def shares_prompts(cls, info: ModelInfo, config: EngineConfig) -> bool:
        return not info.unpackable

    @classmethod
    def estimate_memory(
        cls,
        info: ModelInfo,
        config: EngineConfig,
        device: Device,
        dtype: torch.dtype,
        *,
        pass_tokens: int,
        response_tokens: int,
        trainable: bool = True,
    ) -> EngineMemory:
        footprint = cls._footprint_of(info, config, device, dtype)
        return footprint.estimate(config, pass_tokens, response_tokens, trainable)

    def optimizer_step(self, lr: float | None = None) -> float:
        optimizer = self._training()
        self._stash.reload()
        norm = optimizer.step(self._weights.gradients(), lr)
        if math.isfinite(norm):
            self._weights.refresh()
        self._weights.clear_gradients()
        return norm

    def named_weights(self, master: bool = True) -> Iterator[tuple[str, Tensor]]:
        quantized = quantized_weights(self._weights.model.module)
        names = [name for name in self._weights.masters if not lora.is_factor(name)]
        # Either way, the weights of a layer are side by side.
        for held in sorted([*names, *quantized]) if quantized else names:
            name = lora.base_name(held)
            dtype = torch.float32 if master else self._weights.compute_types.get(held, self._footprint.dtype)
            weight = quantized[held].dequantized(dtype) if held in quantized else self._master(held, dtype)
            if self._adapter and name in self._adapter.matrices:
                weight = lora.update_of(self._adapter, name, self._master).added_to(weight.float()).to(dtype)
            yield name, weight

    def named_gradients(self) -> Iterator[tuple[str, Tensor]]:
        self._training()
        gradients = self._weights.gradients()
        for name, piece in self._trained.items():
            gradient = gradients[name] if name in gradients else torch.zeros(piece.tensor.shape)
            yield name, self._whole(name, gradient, torch.float32)

    def offload(self, *, weights: bool, optimizer: bool) -> None:
        if weights and self.model is not None:
            raise ValueError("These weights may be shared with a sampler. Build the engine with offload_weights=True.")
        if optimizer and self._optimizer:
            self._optimizer.offload()
        self._stash.offload(self._weights.tensors() if weights else [])

    def reload(self) -> None:
        self._stash.reload()
        if self._optimizer:
            self._optimizer.reload()

    def save(self, folder: Path) -> None:
        optimizer = self._training()
        pieces = {name: replace(x, tensor=self._stash.readable(x.tensor)) for name, x in self._stored().items()}
        save_pieces(pieces, Path(folder, WEIGHTS), self._world)
        optimizer.save(Path(folder, OPTIMIZER))

    def load(self, folder: Path) -> None:
        self._training()
        with self._world.together():
            weights, state = SavedPieces(Path(folder, WEIGHTS)), SavedPieces(Path(folder, OPTIMIZER))
        if self._adapter and (adapter := lora.as_saved(self._adapter, weights)) != self._adapter:
            log.info("The checkpoint's adapter leaves the experts alone, so this run does too.")
            frozen = {factor for name in self._adapter.experts for factor in lora.factors_of(self._adapter, name)}
            self._adapter, self._trained = adapter, {name: x for name, x in self._trained.items() if name not in frozen}
            self._optimizer = self._new_optimizer()
        optimizer, pieces = self._training(), self._stored()
        with self._world.together():
            shapes = {name: piece.whole_shape for name, piece in pieces.items()}
            weights.require(shapes, ignored=dropped_towers(self._weights.model.module))
        self._stash.reload()
        with self._world.together():
            weights.read_into(pieces)
            optimizer.load(state)
        self._weights.refresh()
        self._weights.clear_gradients()

    def export(self, folder: Path, master: bool = True) -> None:
        skeleton = self._head.skeleton(self._source, torch.float32 if master else self._footprint.dtype)
        if not (master and self._adapter):
            weights = itertools.chain(self.named_weights(master), self._weights.buffers().items())
            write_model_together(self._source, skeleton, weights, Path(folder), self._world)
            return
        trained = {name: self._master(name).cpu() for name in self._trained}
        with self._world.together():
            if self._world.rank == 0:
                lora.write_adapted(self._source, skeleton, self._adapter, trained, Path(folder), self._device.place)

    @classmethod
    def _footprint_of(cls, info: ModelInfo, config: EngineConfig, device: Device, dtype: torch.dtype) -> Footprint:
        options = parse_options(FsdpOptions, config.options, f"{cls._key}.options")
        return Footprint(
            info=cls._head.resized(info),
            device=device,
            dtype=dtype,
            shards=options.shard_devices or config.devices if config.devices > 1 else None,
            sequence=config.parallel.sequence,
            gradient_checkpointing=options.gradient_checkpointing,
            chosen_chunk_tokens=options.head_chunk_tokens,
            host_masters=config.offload_optimizer == "always",
        )

    def _load(self, model: ModelConfig, trainable: bool) -> tuple[Weights, dist.ProcessGroup | None]:
        """The weights, and the ranks with which this one splits its sequences."""
        arguments = model, self._head, self._device, trainable, self._adapter
        if not (shards := self._footprint.shards):
            return WholeWeights(*arguments, self._host_masters), None
        weights = ShardedWeights(*arguments, self._world, shards, self._host_masters)
        sequence = self._config.parallel.sequence
        return weights, self._world.mesh(self._device.kind, sequence).get_group("inner") if sequence > 1 else None

    def _recomputes(self, tokens: int) -> bool:
        return self._footprint.recomputes(tokens)

    def _new_optimizer(self) -> MasterOptimizer:
        return MasterOptimizer(self._trained, self._config.optimizer, self._world, self._host_masters)

    def _training(self) -> MasterOptimizer:
        if self._optimizer is None:
            raise RuntimeError("This engine was built with trainable=False, so it only runs forward passes.")
        return self._optimizer

    def _stored(self) -> dict[str, Piece]:
        buffers = {} if self._adapter else self._weights.buffers()
        return self._trained | {name: Piece.whole(x) for name, x in buffers.items()}

    def _base_model(self) -> contextlib.AbstractContextManager[None]:
        if not self._adapter:
            return super()._base_model()
        if self._adapter.start:
            return self._with_factors(lora.initial_adapter(self._adapter))
        return lora.without_adapter(self._weights.model.module)

    @contextlib.contextmanager
    def _with_factors(self, factors: dict[str, Tensor]) -> Iterator[None]:
        """Inside, the adapter has these whole factors."""

        def assign(parts: dict[str, Tensor]) -> None:
            for name, part in parts.items():
                self._trained[name].tensor.detach().copy_(part)
            self._weights.refresh()

        self._stash.reload()
        kept = {name: self._trained[name].tensor.detach().clone() for name in factors}
        assign({name: self._trained[name].cut_from(whole) for name, whole in factors.items()})
        try:
            yield
        finally:
            assign(kept)

    def _master(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._whole(name, self._weights.masters[name].tensor, dtype)

    def _whole(self, name: str, part: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy, which stays valid when the engine steps or offloads."""
        shard = self._stash.readable(part).detach().to(self._device.place, dtype, copy=True)
        return self._weights.gather(name, shard)

    def _run(self, call: Call) -> None:
        passes = self._cut(call.sequences)
        self._layers.check(self._probe, backward=torch.is_grad_enabled())
        with self._weights.passes():
            for count, rows in enumerate(passes, 1):
                packed = self._lay_out(call.sequences_at(rows))
                # A layer that the backward pass computes again must take the same experts.
                with self._routed(call, rows, packed):
                    loss = call.finish(rows, self._score(packed, call.head, count == len(passes)))
                    if torch.is_grad_enabled():
                        (loss * self._weights.loss_scale).backward()

    def _probe(self, packed: inputs.Inputs) -> None:
        model, packed = self._weights.model, packed.to(self._device.place)
        if not model.declined:
            with self._weights.passes():
                self._weights.run(lambda: model.hidden(packed.ids, **packed.keywords))

    @contextlib.contextmanager
    def _routed(self, call: Call, rows: list[int], packed: inputs.Inputs) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if routing := call.routing:
                size, module = self._footprint.sequence, self._weights.model.module
                whole = stack.enter_context(routing.of_pass(rows, packed, packed.ids.numel() * size))
                routes = whole.chunk(size)[self._sequence_group.rank() if self._sequence_group else 0]
                stack.enter_context(routing.routers.steering(module, routes, routing.replays))
            yield

    def _cut(self, sequences: list[Sequence]) -> list[list[int]]:
        budget, enough = (
            self.max_tokens_per_micro_batch,
            self._device.training_tokens(self._info.hidden_size) * self._config.parallel.sequence,
        )
        if size := self._config.micro_batch_size:
            return cut_equally(lambda limit: cut_rows(sequences, limit), size // self.data_parallel.size, self._world)
        if self._weights.model.declined:
            return cut_equally(lambda limit: cut_padded(sequences, limit), min(budget, 2 * enough), self._world)
        return cut_equally(lambda limit: cut_packed(sequences, limit, enough), budget, self._world)

    def _lay_out(self, sequences: list[Sequence]) -> inputs.Inputs:
        place, footprint = self._device.place, self._footprint
        if self._weights.model.declined:
            return inputs.padded(sequences).to(place)
        whole = self._kernels.packed(sequences, footprint.sequence, traced=self._layers.whole.active)
        group, positions = self._sequence_group, self.position_ids_sliced_by == "inputs"
        return (whole if group is None else sliced(whole, group, self._attend, positions)).to(place)

    def _score(self, packed: inputs.Inputs, head: Head, last: bool) -> Tensor:
        model, footprint = self._weights.model, self._footprint
        tokens = packed.ids.numel() * footprint.sequence + patch_count(
            self._info.config, packed.keywords.get("shown", ())
        )
        recompute = torch.is_grad_enabled() and self._recomputes(tokens)

        def run() -> Tensor:
            with self._layers.running(), recomputing(model.module) if recompute else contextlib.nullcontext():
                hidden = model.hidden(packed.ids, **packed.keywords)
            return packed.spread(head.scores(model, packed.select(hidden), packed.labels, footprint.head_chunk_tokens))

        return self._weights.run(run, last)


@EngineRegistry.register("value_model", "fsdp", ["cpu", "cuda"])
class FsdpValueEngine(FsdpEngine):
    _head = ValueHead
    _key = "critic"


def _check_sequence(declined: str | None, config: EngineConfig, key: str) -> None:
    if declined and config.parallel.sequence > 1:
        raise ConfigError(
            f"{key}.parallel.sequence={config.parallel.sequence} needs packed tokens, which this model can't take: "
            f"{declined}."
        )
