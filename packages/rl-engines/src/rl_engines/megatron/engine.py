"""The `megatron` backend: a transformers model's weights in Megatron-Core, split in any of its ways."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from rl_config import ConfigError, EngineConfig, ModelConfig, require_library
from rl_config.checks import check_features, data_size
from rl_controller.models import Device, ModelInfo, base_of, exact_dtype, load_info, read_weights
from rl_engines import lora
from rl_engines.checkpoint import OPTIMIZER, WEIGHTS, Piece, SavedPieces, save_pieces
from rl_engines.export import write_model_together
from rl_engines.kernels import Kernels
from rl_engines.layout import DataParallel
from rl_engines.megatron import runtime
from rl_engines.megatron.blocks import GRADIENT, MASTER, MOMENTS, Block, blocks_of, buffers_of, copied_from, cut_from
from rl_engines.megatron.families import is_latent
from rl_engines.megatron.planning import StageFootprint, check_engine, may_fuse, options_of
from rl_engines.memory import EngineMemory
from rl_engines.micro_batches import Sequence, cut_equally, cut_rows
from rl_engines.offload import Stash
from rl_engines.passes import Call, PassEngine
from rl_engines.registry import EngineRegistry
from rl_engines.value_head import ValueHead, initial_value_head
from rl_engines.world import World

if TYPE_CHECKING:
    from rl_engines.megatron.adapter import StageAdapter
    from rl_engines.megatron.optimizer import ShardedOptimizer


@EngineRegistry.register("language_model", "megatron", ["cpu", "cuda"])
class MegatronEngine(PassEngine):
    _optimizer: "ShardedOptimizer | None"
    _factors: "StageAdapter | None"

    def __init__(self, model: ModelConfig, config: EngineConfig, device: Device, *, trainable: bool = True) -> None:
        model = replace(model, dtype=exact_dtype(model))
        check_features(model, config, self._key)
        require_library("megatron", self._key)
        self._source, self._config = model, config
        self._world = world = World.join(config.devices, device, self._key)
        with world.together():
            self.check(info := load_info(model), config, self._key)
            skeleton = self._head.skeleton(model)
            if not type(skeleton).__module__.startswith("transformers."):
                raise ConfigError(f"{self._key}.backend=megatron can't run the code that comes with {model.path}.")
        # The ranks that are given one share must cut it alike, even if their devices differ a little.
        self._device = device = replace(device, memory_bytes=min(world.gather(device.memory_bytes)))
        options, dtype = options_of(config, self._key), device.compute_dtype(model.dtype)
        self._footprint = StageFootprint.of(self._head.resized(info), config, options, device, dtype)
        self.max_tokens_per_micro_batch = self._footprint.budget(config)
        self._shapes = {name: tuple(weight.shape) for name, weight in skeleton.named_parameters()}
        # A model that never trains needs no adapter, and has an adapter folder's merged into its weights.
        self._adapter = adapter = info.adapter if trainable else None
        self._trained = self._shapes
        if adapter:
            factors = (lora.factor_shapes(adapter, name) for name in adapter.matrices)
            self._trained = {name: shape for pair in factors for name, shape in pair.items()}
            self._trained |= {name: shape for name, shape in self._shapes.items() if name.startswith("score.")}
        stored = skeleton.state_dict().keys()
        # They are small, so every rank keeps those of all stages, for checkpoints and exports.
        self._buffers = {name: torch.empty(x.shape) for name, x in skeleton.named_buffers() if name in stored}
        self._info, self._stash = info, Stash(device.place)
        self._kernels = Kernels(info, device, options.compile)

        with runtime.building(self, config, device, self._key):
            from rl_engines.megatron.adapter import StageAdapter
            from rl_engines.megatron.model import Model
            from rl_engines.megatron.optimizer import ShardedOptimizer

            self._model = Model(
                info, config.parallel, options, device, dtype, self._kernels, values=self._head is ValueHead
            )
            self._blocks = blocks_of(self._model.stages, self._shapes)
            self._factors = self._optimizer = None
            if adapter:
                self._factors = StageAdapter(adapter, self._model.stages, self._blocks)
                self._blocks |= self._factors.blocks
            if trainable:
                stages, blocks = self._model.stages, self._trained_blocks()
                self._optimizer = ShardedOptimizer(stages, blocks, config.optimizer, world, self._stash)
        self._share_groups = self._model.groups
        self.data_parallel = DataParallel(self._model.data_rank, data_size(config), self._model.collects)
        stage = self._model.pipeline.rank()
        own = {name: (stage, x.parameters[0].dtype) for name, x in self._blocks.items() if not x.repeats}
        self._holders = {name: holder for held in world.gather(own) for name, holder in held.items()}
        with world.together():
            self._load_model(info)
        if self._optimizer:
            self._optimizer.refresh()

    @classmethod
    def check(cls, info: ModelInfo, config: EngineConfig, key: str = "actor") -> None:
        check_engine(info, config, key)

    @classmethod
    def shares_prompts(cls, info: ModelInfo, config: EngineConfig) -> bool:
        options = options_of(config, cls._key)
        ring = may_fuse(info, options) and config.parallel.sequence > 1 and not is_latent(info)
        return options.input_format == "thd" and not ring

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
        footprint = StageFootprint.of(cls._head.resized(info), config, options_of(config, cls._key), device, dtype)
        return footprint.estimate(config, pass_tokens, response_tokens, trainable)

    def optimizer_step(self, lr: float | None = None) -> float:
        return self._training().step(lr)

    def named_weights(self, master: bool = True) -> Iterator[tuple[str, Tensor]]:
        if master and self._optimizer and not self._adapter:
            return self._stream(self._shapes, functools.partial(self._optimizer.read, kind=MASTER), torch.float32)
        return self._stream(self._shapes, self._merged, torch.float32 if master else None)

    def named_gradients(self) -> Iterator[tuple[str, Tensor]]:
        self._training().sum_gradient()
        return self._stream(self._trained, functools.partial(self._training().read, kind=GRADIENT), torch.float32)

    def offload(self, *, weights: bool, optimizer: bool) -> None:
        if optimizer and self._optimizer:
            self._optimizer.offload()
        parameters = [parameter for block in self._blocks.values() for parameter in block.parameters]
        self._stash.offload([*parameters, *(self._optimizer.tensors() if self._optimizer else ())] if weights else [])

    def reload(self) -> None:
        self._stash.reload()
        if self._optimizer:
            self._optimizer.reload()

    def save(self, folder: Path) -> None:
        optimizer, blocks = self._training(), [block for block in self._trained_blocks() if not block.repeats]
        weights = {block.name: optimizer.to_save(block, MASTER) for block in blocks}
        save_pieces(weights | self._buffer_pieces(), Path(folder, WEIGHTS), self._world)
        state = {}
        for block in blocks if optimizer.steps else ():
            state[f"{block.name}/step"] = Piece.whole(torch.tensor([float(optimizer.steps)]))
            state |= {f"{block.name}/{kind}": optimizer.to_save(block, kind) for kind in MOMENTS}
        save_pieces(state, Path(folder, OPTIMIZER), self._world)

    def load(self, folder: Path) -> None:
        optimizer = self._training()
        with self._world.together():
            weights, state = SavedPieces(Path(folder, WEIGHTS)), SavedPieces(Path(folder, OPTIMIZER))
            weights.require(self._trained | {name: x.whole_shape for name, x in self._buffer_pieces().items()})
        self._stash.reload()
        with self._world.together():
            # In these families every weight takes part in every update, so one count holds for all.
            optimizer.restart(int(state.read(f"{next(iter(self._trained))}/step")) if state.shapes else 0)
            for block in self._trained_blocks():
                optimizer.write(block, MASTER, functools.partial(_fill, weights, block.name))
                for kind in MOMENTS if optimizer.steps else ():
                    optimizer.write(block, kind, functools.partial(_fill, state, f"{block.name}/{kind}"))
            weights.read_into(self._buffer_pieces())
        self._place_buffers()
        optimizer.refresh()

    def export(self, folder: Path, master: bool = True) -> None:
        skeleton = self._head.skeleton(self._source, torch.float32 if master else self._footprint.dtype)
        if not (master and self._adapter):
            weights = itertools.chain(self.named_weights(master), self._buffers.items())
            write_model_together(self._source, skeleton, weights, Path(folder), self._world)
            return
        stream = self._stream(self._trained, self._read, torch.float32)
        trained = {name: weight.cpu() for name, weight in stream if self._world.rank == 0}
        with self._world.together():
            if self._world.rank == 0:
                lora.write_adapted(self._source, skeleton, self._adapter, trained, Path(folder), self._device.place)

    def _trained_blocks(self) -> list[Block]:
        return [block for name, block in self._blocks.items() if name in self._trained]

    def _base_model(self) -> contextlib.AbstractContextManager[None]:
        return self._factors.as_at_the_start() if self._factors else super()._base_model()

    def _training(self) -> "ShardedOptimizer":
        if self._optimizer is None:
            raise RuntimeError("This engine was built with trainable=False, so it only runs forward passes.")
        return self._optimizer

    @torch.no_grad()
    def _load_model(self, info: ModelInfo) -> None:
        source, added = self._source, initial_value_head(info.hidden_size)
        if self._adapter:
            source, added = base_of(source), added | lora.initial_adapter(self._adapter)
        experts = {name: x.experts for name, x in self._blocks.items() if x.experts and name in self._shapes}
        elsewhere = dict.fromkeys(self._shapes.keys() - self._blocks.keys(), range(0))
        for name, tensor in itertools.chain(read_weights(source, rows=experts | elsewhere), added.items()):
            if name in self._buffers:
                self._buffers[name].copy_(tensor)
            if (block := self._blocks.get(name)) is None:
                continue
            fill = copied_from(tensor) if name in experts else cut_from(tensor)
            if self._optimizer and name in self._trained:
                self._optimizer.write(block, MASTER, fill)
            else:
                block.write(fill)
        self._place_buffers()

    def _buffer_pieces(self) -> dict[str, Piece]:
        """Those that a checkpoint holds. An adapter's holds nothing of the base model."""
        return {} if self._adapter else {name: Piece.whole(buffer) for name, buffer in self._buffers.items()}

    def _place_buffers(self) -> None:
        for name, buffer in buffers_of(self._model.stages).items():
            buffer.copy_(self._buffers[name])

    def _read(self, block: Block) -> Tensor:
        return block.read(self._stash.readable).to(self._device.place)

    def _merged(self, block: Block) -> Tensor:
        """The block with the adapter's change, for which this rank's parts of the factors are enough."""
        if not (self._adapter and block.name in self._adapter.matrices):
            return self._read(block)
        update = lora.update_of(self._adapter, block.name, lambda factor: self._read(self._blocks[factor]))
        return update.added_to(self._read(block).float())

    def _stream(
        self, shapes: dict[str, tuple[int, ...]], read: Callable[[Block], Tensor], dtype: torch.dtype | None
    ) -> Iterator[tuple[str, Tensor]]:
        """Each tensor is put together by the stage that holds it, and sent to the others."""
        for name, shape in shapes.items():
            stage, computing = self._holders[name]
            if stage == self._model.pipeline.rank():
                with torch.no_grad():
                    block = self._blocks[name]
                    whole = block.gather(read(block).to(self._device.place, dtype or computing))
            else:
                whole = torch.empty(shape, dtype=dtype or computing, device=self._device.place)
            self._broadcast(whole, stage)
            yield name, whole

    def _broadcast(self, tensor: Tensor, stage: int) -> None:
        if self._model.pipeline.size() > 1 and tensor.numel():
            dist.broadcast(tensor, group=self._model.pipeline, group_src=stage)

    def _share_scores(self, scores: Tensor) -> None:
        self._broadcast(scores, self._model.pipeline.size() - 1)

    def _run(self, call: Call) -> None:
        if not (passes := self._cut(call.sequences)):
            return
        run = functools.partial(self._model.run, call, passes, chunk_tokens=self._footprint.head_chunk_tokens)
        if not torch.is_grad_enabled():
            run(recompute=False)
            return
        # All ranks decide alike, because computing a layer again repeats its exchange of tokens among experts.
        tokens = max(self._model.layout.tokens(call.sequences_at(rows)) for rows in passes)
        recompute = self._footprint.recomputes(max(self._world.gather(tokens)))
        with self._training().backward_passes():
            run(recompute=recompute)

    def _cut(self, sequences: list[Sequence]) -> list[list[int]]:
        parallel, layout, budget = self._config.parallel, self._model.layout, self.max_tokens_per_micro_batch
        # A pass for each device keeps a pipeline busy. With only that many, the interleaved schedule deadlocks while
        # its stages tell each other their shapes.
        multiple = parallel.pipeline * min(len(self._model.stages), 2)
        if size := self._config.micro_batch_size:
            size //= self.data_parallel.size
            return cut_equally(lambda limit: cut_rows(sequences, limit), size, self._world, multiple)
        enough = self._device.training_tokens(self._info.hidden_size) * parallel.sequence
        budget = budget if layout.packed else min(budget, 2 * enough)
        return cut_equally(lambda limit: layout.cut(sequences, limit, enough), budget, self._world, multiple)


@EngineRegistry.register("value_model", "megatron", ["cpu", "cuda"])
class MegatronValueEngine(MegatronEngine):
    _head = ValueHead
    _key = "critic"


def _fill(saved: SavedPieces, name: str, piece: Piece) -> None:
    saved.read_into({name: piece})
