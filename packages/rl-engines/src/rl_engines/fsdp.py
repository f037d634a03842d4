"""The `fsdp` backend: a transformers model, trained as it is, on one device or sharded over many."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from rl_config import ConfigError, EngineConfig, FsdpOptions, ModelConfig, parse_options
from rl_config.layout import check_layout, data_size
from rl_controller import Batch
from rl_controller.models import Device, ModelInfo, load_info
from rl_engines import inputs
from rl_engines.base import Engine, LossFunction, TokenOutputs
from rl_engines.checkpoint import OPTIMIZER, WEIGHTS, Piece, SavedPieces, save_pieces
from rl_engines.export import write_checkpoint_as_model, write_model_together
from rl_engines.head import Head
from rl_engines.layout import DataParallel
from rl_engines.memory import EngineMemory, Footprint
from rl_engines.micro_batches import FILLER, Sequence, cut_equally, cut_packed, cut_padded, cut_rows, sequences_of
from rl_engines.offload import Stash
from rl_engines.optimizer import MasterOptimizer
from rl_engines.recompute import recomputing
from rl_engines.registry import EngineRegistry
from rl_engines.sequence import attend_across_ranks, sliced
from rl_engines.sharding import ShardedWeights
from rl_engines.value_head import ValueHead
from rl_engines.weights import Weights, WholeWeights
from rl_engines.world import World


@EngineRegistry.register("language_model", "fsdp", ["cpu", "cuda"])
class FsdpEngine(Engine):
    position_ids_sliced_by = "inputs"
    _head: ClassVar[type[Head]] = Head
    _key: ClassVar[str] = "actor"
    _options: ClassVar[type[FsdpOptions]] = FsdpOptions
    _attend = staticmethod(attend_across_ranks)

    def __init__(
        self,
        model: ModelConfig,
        config: EngineConfig | None = None,
        device: Device | None = None,
        *,
        trainable: bool = True,
    ) -> None:
        config, device = config or EngineConfig(), device or Device.select()
        self._source, self._config = model, config
        self._world = world = World.join(config.devices, device, self._key)
        with world.together():
            self.check(info := load_info(model), config, self._key)
        # The ranks of a sequence group must cut their share alike, even if their devices differ a little.
        self._device = device = replace(device, memory_bytes=min(world.gather(device.memory_bytes)))
        self._footprint = self._footprint_of(info, config, device, device.compute_dtype(model.dtype))
        self.max_tokens_per_micro_batch = self._footprint.budget(config)

        self._weights, self._sequence_group = self._load(trainable)
        self._stash = Stash(device.place)
        self._optimizer = MasterOptimizer(self._weights.masters, config.optimizer, world) if trainable else None

        sequence = config.parallel.sequence
        _check_sequence(self._weights.model.declined, config, self._key)
        self.data_parallel = DataParallel(world.rank // sequence, data_size(config), world.rank % sequence == 0)

    @classmethod
    def check(cls, info: ModelInfo, config: EngineConfig, key: str = "actor") -> None:
        for name in ("tensor", "pipeline", "expert"):
            if (size := getattr(config.parallel, name)) > 1:
                raise ConfigError(
                    f"{key}.parallel.{name}={size} is not available with {key}.backend=fsdp, which shards the weights "
                    f"over {key}.devices and can split sequences with {key}.parallel.sequence."
                )
        check_layout(config, key)
        _check_sequence(info.unshareable, config, key)
        if (sequence := config.parallel.sequence) > info.heads:
            raise ConfigError(f"{key}.parallel.sequence={sequence} exceeds the model's {info.heads} attention heads.")
        shards = parse_options(cls._options, config.options, f"{key}.options").shard_devices
        if shards and config.devices % shards:
            raise ConfigError(f"{key}.options.shard_devices={shards} must divide {key}.devices={config.devices}.")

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

    @classmethod
    def export_checkpoint(cls, model: ModelConfig, checkpoint: Path, folder: Path) -> None:
        write_checkpoint_as_model(cls._head.skeleton(model), Path(checkpoint), Path(folder))

    @torch.no_grad()
    def forward(self, batch: Batch, *, temperature: float = 1.0, entropy: bool = False) -> TokenOutputs:
        head, lengths = self._head(temperature, entropy), batch.lengths("response_ids") if len(batch) else []
        scores = torch.zeros(1 + entropy, sum(lengths))
        by_row = scores.split(lengths, dim=1)
        for rows, part in self._passes(batch, head):
            if rows:
                for row, values in zip(rows, part.cpu().split([lengths[row] for row in rows], dim=1), strict=True):
                    by_row[row].copy_(values)
        return head.outputs(scores)

    @torch.enable_grad()
    def forward_backward(
        self, batch: Batch, loss_function: LossFunction, *, temperature: float = 1.0, entropy: bool = False
    ) -> dict[str, float]:
        self._training()
        head = self._head(temperature, entropy)
        totals: dict[str, Tensor | float] = defaultdict(float, loss=0.0)
        for rows, scores in self._passes(batch, head):
            if not rows:
                scores.backward(torch.zeros_like(scores))
                continue
            loss, metrics = loss_function(head.outputs(scores), batch[rows].to(self._device.place))
            (loss * self._weights.loss_scale).backward()
            for name, value in {**metrics, "loss": loss}.items():
                totals[name] += value.detach() if isinstance(value, Tensor) else value
        return {name: float(value) for name, value in totals.items()}

    def optimizer_step(self, lr: float | None = None) -> float:
        optimizer = self._training()
        self._stash.reload()
        norm = optimizer.step(lr)
        if math.isfinite(norm):
            self._weights.refresh()
        self._weights.clear_gradients()
        return norm

    def named_weights(self, master: bool = True) -> Iterator[tuple[str, Tensor]]:
        for name, piece in self._weights.masters.items():
            yield name, self._whole(name, piece.tensor, torch.float32 if master else self._weights.compute_types[name])

    def named_gradients(self) -> Iterator[tuple[str, Tensor]]:
        self._training()
        for name, piece in self._weights.masters.items():
            gradient = torch.zeros(piece.tensor.shape) if piece.tensor.grad is None else piece.tensor.grad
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
        optimizer, pieces = self._training(), self._stored()
        with self._world.together():
            weights, state = SavedPieces(Path(folder, WEIGHTS)), SavedPieces(Path(folder, OPTIMIZER))
            weights.require({name: piece.whole_shape for name, piece in pieces.items()})
        self._stash.reload()
        with self._world.together():
            weights.read_into(pieces)
            optimizer.load(state)
        self._weights.refresh()
        self._weights.clear_gradients()

    def export(self, folder: Path) -> None:
        weights = itertools.chain(self.named_weights(), self._weights.buffers().items())
        write_model_together(self._head.skeleton(self._source), weights, Path(folder), self._world)

    @classmethod
    def _footprint_of(cls, info: ModelInfo, config: EngineConfig, device: Device, dtype: torch.dtype) -> Footprint:
        options = parse_options(cls._options, config.options, f"{cls._key}.options")
        return Footprint(
            info=cls._head.resized(info),
            device=device,
            dtype=dtype,
            shards=options.shard_devices or config.devices if config.devices > 1 else None,
            sequence=config.parallel.sequence,
            gradient_checkpointing=options.gradient_checkpointing,
            chosen_chunk_tokens=options.head_chunk_tokens,
        )

    def _load(self, trainable: bool) -> tuple[Weights, dist.ProcessGroup | None]:
        """The weights, and the ranks with which this one splits its sequences."""
        arguments, sequence = (self._source, self._head, self._device, trainable), self._config.parallel.sequence
        if not (shards := self._footprint.shards):
            whole = WholeWeights(*arguments)
            self.model = whole.model if self._head is Head and not self._config.offload_weights else None
            return whole, None
        weights = ShardedWeights(*arguments, self._world, shards)
        return weights, self._world.mesh(self._device.kind, sequence).get_group("inner") if sequence > 1 else None

    def _recomputes(self, tokens: int) -> bool:
        return self._footprint.recomputes(tokens)

    def _training(self) -> MasterOptimizer:
        if self._optimizer is None:
            raise RuntimeError("This engine was built with trainable=False, so it only runs forward passes.")
        return self._optimizer

    def _stored(self) -> dict[str, Piece]:
        return self._weights.masters | {name: Piece.whole(x) for name, x in self._weights.buffers().items()}

    def _whole(self, name: str, part: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy, which stays valid when the engine steps or offloads."""
        own = self._stash.readable(part).detach().to(self._device.place, dtype, copy=True)
        return self._weights.gather(name, own)

    def _passes(self, batch: Batch, head: Head) -> Iterator[tuple[list[int], Tensor]]:
        """The rows and the scores of each pass. One without rows only takes part in the other ranks' collectives."""
        self._stash.reload()
        with self._world.together():
            sequences = sequences_of(batch)
        passes = self._cut(sequences)
        with self._weights.passes():
            for count, rows in enumerate(passes, 1):
                yield rows, self._score([sequences[row] for row in rows] or [FILLER], head, count == len(passes))

    def _cut(self, sequences: list[Sequence]) -> list[list[int]]:
        budget, enough = self.max_tokens_per_micro_batch, self._device.busy_tokens * self._config.parallel.sequence
        if size := self._config.micro_batch_size:
            return cut_equally(lambda limit: cut_rows(sequences, limit), size // self.data_parallel.size, self._world)
        if self._weights.model.declined:
            return cut_equally(lambda limit: cut_padded(sequences, limit), min(budget, 2 * enough), self._world)
        return cut_equally(lambda limit: cut_packed(sequences, limit, enough), budget, self._world)

    def _score(self, sequences: list[Sequence], head: Head, last: bool) -> Tensor:
        model, place, footprint = self._weights.model, self._device.place, self._footprint
        if model.declined:
            whole = inputs.padded(sequences, place)
        else:
            whole = inputs.packed(sequences, place, footprint.dtype, multiple=footprint.sequence)
        group, positions = self._sequence_group, self.position_ids_sliced_by == "inputs"
        own = whole if group is None else sliced(whole, group, self._attend, positions)
        recompute = torch.is_grad_enabled() and self._recomputes(whole.ids.numel())

        def run() -> Tensor:
            with recomputing(model.module) if recompute else contextlib.nullcontext():
                hidden = model.hidden(own.ids, **own.keywords)
            return own.spread(head.scores(model, own.select(hidden), own.labels, footprint.head_chunk_tokens))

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
