"""What the built-in engines do alike around their passes: they collect scores by row, and add up metrics."""

import contextlib
import functools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from rl_config import EngineConfig, ModelConfig
from rl_controller import ROUTES, Batch
from rl_controller.models import Device, ModelInfo, dropped_towers, load_info
from rl_engines import lora
from rl_engines.base import Engine, LossFunction, TokenOutputs, checked_loss
from rl_engines.checkpoint import WEIGHTS, Piece, SavedPieces
from rl_engines.export import write_checkpoint_as_model
from rl_engines.head import Head
from rl_engines.kernels import Kernels
from rl_engines.micro_batches import FILLER, Sequence, sequences_of
from rl_engines.offload import Stash
from rl_engines.routers import Routers
from rl_engines.routing import Routing
from rl_engines.transfer import send_batch
from rl_engines.world import World


@dataclass(frozen=True)
class Call:
    """One call's work on this rank's share. A pass without rows only takes part in the other ranks' collectives."""

    sequences: list[Sequence]
    head: Head
    use: Callable[[list[int], Tensor], Tensor]
    routing: Routing | None

    def sequences_at(self, rows: list[int]) -> list[Sequence]:
        return [self.sequences[row] for row in rows] or [FILLER]

    def finish(self, rows: list[int], scores: Tensor) -> Tensor:
        """Takes a pass's scores, and gives its loss if there is to be a backward pass."""
        return self.use(rows, scores) if rows else 0 * scores.sum()


class PassEngine(Engine):
    _head: ClassVar[type[Head]] = Head
    _key: ClassVar[str] = "actor"
    _config: EngineConfig
    _info: ModelInfo
    _device: Device
    _world: World
    _stash: Stash
    _kernels: Kernels
    _optimizer: object | None
    _share_groups: list[dist.ProcessGroup]
    """The groups over which this rank's share is split, by tokens or by layers."""

    @classmethod
    def check_routing_replay(cls, info: ModelInfo, config: EngineConfig) -> None:
        Routers.of(info)

    @classmethod
    def export_checkpoint(cls, model: ModelConfig, checkpoint: Path, folder: Path) -> None:
        skeleton = cls._head.skeleton(model)
        if not (adapter := load_info(model).adapter):
            write_checkpoint_as_model(model, skeleton, Path(checkpoint), Path(folder))
            return
        saved = SavedPieces(Path(checkpoint, WEIGHTS))
        adapter = lora.as_saved(adapter, saved)
        added = lora.initial_adapter(adapter) | cls._head.install(Head.skeleton(model), torch.float32)
        saved.require({name: tuple(weight.shape) for name, weight in added.items()}, ignored=dropped_towers(skeleton))
        saved.read_into({name: Piece.whole(weight) for name, weight in added.items()})
        lora.write_adapted(model, skeleton, adapter, added, Path(folder))

    def keeps_whole(self, rows: int, tokens: int) -> bool:
        if size := self._config.micro_batch_size:
            return rows <= size // self.data_parallel.size
        # This counts padding, and the prompt for each row, so it holds for every layout of a pass.
        return rows * tokens <= self.max_tokens_per_micro_batch

    @torch.no_grad()
    def forward(
        self,
        batch: Batch,
        *,
        temperature: float = 1.0,
        entropy: bool = False,
        adapter: bool = True,
        routes: bool = False,
    ) -> TokenOutputs:
        head = self._head(temperature, entropy, self._kernels.logits)
        lengths = batch.lengths("response_ids") if len(batch) else []
        scores = torch.zeros(1 + entropy, sum(lengths), device=self._device.place)
        by_row = scores.split(lengths, dim=1)

        def keep(rows: list[int], part: Tensor) -> Tensor:
            for row, values in zip(rows, part.split([lengths[row] for row in rows], dim=1), strict=True):
                by_row[row].copy_(values)
            return part

        call = self._call(batch, head, keep, routes)
        with contextlib.nullcontext() if adapter or self._optimizer is None else self._base_model():
            self._run(call)
        self._share_scores(scores)
        outputs = head.outputs(scores.cpu())
        if routes and call.routing:
            outputs.routes = call.routing.columns(self._share_groups)
        return outputs

    @torch.enable_grad()
    def forward_backward(
        self, batch: Batch, loss_function: LossFunction, *, temperature: float = 1.0, entropy: bool = False
    ) -> dict[str, float]:
        self._training()
        head = self._head(temperature, entropy, self._kernels.logits)
        totals: dict[str, Tensor | float] = defaultdict(float, loss=0.0)

        def add(rows: list[int], scores: Tensor) -> Tensor:
            micro_batch = send_batch(batch[rows], self._device.place)
            loss, metrics = checked_loss(self._kernels.losses(loss_function, head, scores, micro_batch))
            for name, value in {**metrics, "loss": loss}.items():
                totals[name] += value.detach() if isinstance(value, Tensor) else value
            return loss

        self._run(self._call(batch, head, add))
        return {name: float(value) for name, value in totals.items()}

    @functools.cached_property
    def _routers(self) -> Routers:
        return Routers.of(self._info)

    def _call(self, batch: Batch, head: Head, use: Callable[[list[int], Tensor], Tensor], record: bool = False) -> Call:
        self._stash.reload()
        with self._world.together():
            if "media" in batch and not self._info.sees and any(batch["media"]):
                raise ValueError(f"The batch has pictures, which a {self._info.config.model_type} model can't take.")
            sequences, routing = sequences_of(batch, self._info.vocab_size), None
            if record or (sequences and ROUTES[0] in batch):
                routing = Routing(self._routers, batch, sequences, self._device.place)
        return Call(sequences, head, use, routing)

    @abstractmethod
    def _run(self, call: Call) -> None:
        """Cuts the share into passes and runs them, backward too if gradients are enabled."""

    @abstractmethod
    def _training(self) -> object:
        """The optimizer. Raises if there is none."""

    def _base_model(self) -> contextlib.AbstractContextManager[None]:
        raise ValueError("adapter=False needs a model.lora.rank above 0. Without it the base model itself is trained.")

    def _share_scores(self, scores: Tensor) -> None:
        """Gives them to the ranks of this share that computed none."""
