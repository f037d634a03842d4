"""The `fsdp` backend: a transformers model, trained as it is, on one device."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rl_config import ConfigError, EngineConfig, FsdpOptions, ModelConfig, ParallelConfig, parse_options
from rl_controller import Batch
from rl_controller.models import CausalLM, Device, load_model
from rl_engines import inputs
from rl_engines.base import Engine, LossFunction, TokenOutputs
from rl_engines.head import score_tokens
from rl_engines.memory import Capacity, recomputing
from rl_engines.micro_batches import cut_packed, cut_padded, sequences_of
from rl_engines.optimizer import MasterOptimizer
from rl_engines.registry import EngineRegistry


@EngineRegistry.register("language_model", "fsdp", ["cpu", "cuda"])
class FsdpEngine(Engine):
    model: CausalLM

    def __init__(
        self,
        model: ModelConfig,
        config: EngineConfig | None = None,
        device: Device | None = None,
        *,
        trainable: bool = True,
    ) -> None:
        config, device = config or EngineConfig(), device or Device.select()
        if config.devices != 1 or config.parallel != ParallelConfig():
            raise ConfigError("The fsdp engine runs on one device: `devices` and each `parallel` size must be 1.")
        self._options = parse_options(FsdpOptions, config.options, "actor.options")
        dtype = device.compute_dtype(model.dtype)
        self.model = load_model(model, device, torch.float32 if trainable else dtype)
        self._optimizer = MasterOptimizer(self.model.module, config.optimizer, dtype) if trainable else None
        self._capacity = Capacity.of(self.model)
        fitting = self._capacity.recomputed_tokens if self._options.gradient_checkpointing else self._capacity.tokens
        self.max_tokens_per_micro_batch = config.max_tokens_per_micro_batch or fitting

    @torch.no_grad()
    def forward(self, batch: Batch, *, temperature: float = 1.0, entropy: bool = False) -> TokenOutputs:
        lengths = batch.lengths("response_ids")
        scores = torch.zeros(1 + entropy, sum(lengths))
        by_row = scores.split(lengths, dim=1)
        for rows, laid_out in self._micro_batches(batch):
            part = torch.stack(self._score(laid_out, temperature, entropy)).cpu()
            for row, values in zip(rows, part.split([lengths[row] for row in rows], dim=1), strict=True):
                by_row[row].copy_(values)
        return TokenOutputs(*scores)

    @torch.enable_grad()
    def forward_backward(
        self, batch: Batch, loss_function: LossFunction, *, temperature: float = 1.0, entropy: bool = False
    ) -> dict[str, float]:
        self._training()
        totals: dict[str, Tensor | float] = defaultdict(float, loss=0.0)
        for rows, laid_out in self._micro_batches(batch):
            outputs = TokenOutputs(*self._score(laid_out, temperature, entropy))
            loss, metrics = loss_function(outputs, batch[rows].to(self.model.device.place))
            loss.backward()
            for name, value in {**metrics, "loss": loss}.items():
                totals[name] += value.detach() if isinstance(value, Tensor) else value
        return {name: float(value) for name, value in totals.items()}

    def optimizer_step(self, lr: float | None = None) -> float:
        return self._training().step(lr)

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, master.detach()) for name, master in self._training().masters.items())

    def named_gradients(self) -> Iterator[tuple[str, Tensor]]:
        masters = self._training().masters
        return ((name, torch.zeros_like(m) if m.grad is None else m.grad) for name, m in masters.items())

    def save(self, folder: Path) -> None:
        self._training().save(Path(folder))

    def load(self, folder: Path) -> None:
        self._training().load(Path(folder))

    def export(self, folder: Path) -> None:
        with self._training().as_float32():
            self.model.module.save_pretrained(folder)

    def _training(self) -> MasterOptimizer:
        if self._optimizer is None:
            raise RuntimeError("This engine was built with trainable=False, so it only runs forward passes.")
        return self._optimizer

    def _micro_batches(self, batch: Batch) -> Iterator[tuple[list[int], inputs.Inputs]]:
        sequences = sequences_of(batch)
        budget, enough = self.max_tokens_per_micro_batch, self.model.device.busy_tokens
        if self.model.declined:
            passes, lay_out = cut_padded(sequences, min(budget, 2 * enough)), inputs.padded
        else:
            passes, lay_out = cut_packed(sequences, budget, enough), inputs.packed
        for rows in passes:
            yield rows, lay_out([sequences[row] for row in rows], self.model)

    def _score(self, laid_out: inputs.Inputs, temperature: float, entropy: bool) -> list[Tensor]:
        recompute = self._options.gradient_checkpointing
        if recompute is None:
            recompute = laid_out.ids.numel() > self._capacity.tokens
        with recomputing(self.model) if recompute and torch.is_grad_enabled() else contextlib.nullcontext():
            hidden = self.model.hidden(laid_out.ids, **laid_out.keywords)
        scores = score_tokens(
            self.model,
            hidden.index_select(0, laid_out.sources),
            laid_out.labels,
            temperature=temperature,
            entropy=entropy,
            chunk_tokens=self._options.head_chunk_tokens or self._capacity.head_chunk_tokens,
        )
        return [laid_out.spread(row) for row in scores]
