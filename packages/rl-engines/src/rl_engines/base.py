"""What every engine offers."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from rl_config import ConfigError, EngineConfig, ModelConfig
from rl_controller import Batch
from rl_controller.models import CausalLM, Device, ModelInfo
from rl_engines.layout import DataParallel
from rl_engines.memory import EngineMemory


class TokenOutputs:
    """One float32 number for each response token, in the order of `batch.flat("response_ids")`.

    A token whose `loss_mask` is false is not computed, and holds 0.

    Attributes:
        routes: If they were asked for, the ragged columns `prompt_routes` and `response_routes`. They hold the experts
            of each token that the model reads, which a response's last is not, as [tokens, layers, chosen].
    """

    def __init__(
        self, logprobs: Tensor | None = None, entropy: Tensor | None = None, values: Tensor | None = None
    ) -> None:
        self._logprobs, self.entropy, self._values = logprobs, entropy, values
        self.routes: dict[str, Tensor] = {}

    @property
    def logprobs(self) -> Tensor:
        if self._logprobs is None:
            raise AttributeError("A value model gives `values`, not `logprobs`.")
        return self._logprobs

    @property
    def values(self) -> Tensor:
        """For each token, the value at the position that predicts it."""
        if self._values is None:
            raise AttributeError("A language model gives `logprobs`, not `values`.")
        return self._values


LossFunction = Callable[[TokenOutputs, Batch], tuple[Tensor, Mapping[str, Tensor | float]]]
"""Gives a micro-batch's share of the loss, and of any metrics. It sees whole sequences under every layout.

The engine adds the shares up, over micro-batches and over ranks, and scales nothing. So divide by counts taken over
the whole batch, and the result is the same however the batch is cut.
"""


def checked_loss(result: object) -> tuple[Tensor, Mapping[str, Tensor | float]]:
    """What a `LossFunction` returned. Raises a `ValueError` that says what to change, if it is not of that form."""
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise ValueError(
            f"The loss function returned {_described(result)}, but it must return a pair: the loss and a dict of "
            "metrics. End it with `return loss, {}`."
        )
    loss, metrics = result
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        raise ValueError(
            f"The loss function returned {_described(loss)} as its loss, which must be a scalar tensor. Add its terms "
            "up with `.sum()`, divide by a count taken over the whole batch, and don't call `.item()`."
        )
    if torch.is_grad_enabled() and not loss.requires_grad:
        raise ValueError(
            "The loss function's loss has no gradient. Compute it from the log-probs or values that it is given, with "
            "no `.detach()`, `.item()` or `torch.tensor(...)` between. For a loss of 0, multiply their sum by 0."
        )
    for name, value in metrics.items():
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real | np.bool_)):
            raise ValueError(f"The loss function's metric {name!r} is {_described(value)}, but must be one number.")
    return loss.reshape(()), metrics


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(type(item).__name__ for item in value[:4])})"
    return "None" if value is None else f"a value of type {type(value).__name__}"


class Engine(ABC):
    """A batch has the ragged columns `prompt_ids` and `response_ids`, and may have `loss_mask` and `media`. Its other
    columns reach the loss function untouched. With those of `TokenOutputs.routes`, each token goes to those experts.

    With several devices each is a process, and all of them call each method together. A rank is given the share of
    the rows that `data_parallel` names. Shares may be uneven or empty.
    """

    position_ids_sliced_by: ClassVar[Literal["inputs", "model"]] = "inputs"
    """Who takes a rank's part of the position ids where ranks split a sequence. The other leaves them as they are."""

    max_tokens_per_micro_batch: int
    """The token budget in use, whether it was given or chosen. Ranks that split a sequence share it."""

    data_parallel: DataParallel = DataParallel()

    model: CausalLM | None = None
    """The live language model, if it is whole and always on the device. A sampler given it needs no weight sync."""

    @abstractmethod
    def __init__(self, model: ModelConfig, config: EngineConfig, device: Device, *, trainable: bool = True) -> None:
        """Loads the model, and starts the default process group if one is needed and there is none."""

    @classmethod
    @abstractmethod
    def check(cls, info: ModelInfo, config: EngineConfig, key: str = "actor") -> None:
        """Raises a `ConfigError` if this engine can't run the model so. `key` is the name of `config` in messages."""

    @classmethod
    def check_routing_replay(cls, info: ModelInfo, config: EngineConfig) -> None:
        """Raises a `ConfigError` if this engine can't record and replay the experts that the model chooses."""
        raise ConfigError(f"algorithm.routing_replay is not available with actor.backend={config.backend}.")

    @classmethod
    def lends_model(cls, config: EngineConfig) -> bool:
        """Whether `model` will be set."""
        return False

    @classmethod
    def shares_prompts(cls, info: ModelInfo, config: EngineConfig) -> bool:
        """Whether a pass computes a prompt once for all its responses. False if that depends on the worker."""
        return False

    @classmethod
    @abstractmethod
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
        """For a step whose largest pass has `pass_tokens` before the budget cuts it, `response_tokens` of them scored.

        It allocates nothing, and `device` need not exist.
        """

    @classmethod
    @abstractmethod
    def export_checkpoint(cls, model: ModelConfig, checkpoint: Path, folder: Path) -> None:
        """Like `export`, from what `save` wrote under any layout. It runs in one process, on the CPU."""

    def keeps_whole(self, rows: int, tokens: int) -> bool:
        """Whether a group of `rows` rows, each of at most `tokens` tokens, can stay in one micro-batch.

        If so, a batch with `meta_info["whole_groups"]` shows its loss function only whole groups.
        """
        return False

    @abstractmethod
    def forward(
        self,
        batch: Batch,
        *,
        temperature: float = 1.0,
        entropy: bool = False,
        adapter: bool = True,
        routes: bool = False,
    ) -> TokenOutputs:
        """Scores the share's response tokens, without a gradient. The results are on the CPU.

        Under LoRA, `adapter=False` gives the initial model's scores. `routes` also records the chosen experts.
        """

    @abstractmethod
    def forward_backward(
        self, batch: Batch, loss_function: LossFunction, *, temperature: float = 1.0, entropy: bool = False
    ) -> dict[str, float]:
        """Adds the gradient of all shares' losses to the gradient so far. Returns this share's metrics, and `loss`."""

    @abstractmethod
    def optimizer_step(self, lr: float | None = None) -> float:
        """Clips, applies and clears the gradient, and returns its norm before clipping, the same on every rank.

        No step is taken when there is no gradient (the norm is 0) or when the norm is not finite.
        """

    @abstractmethod
    def named_weights(self, master: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Copies of the whole weights under transformers' in-memory names, one at a time; a tied weight comes once.

        They are the float32 masters, or with `master=False` as the model computes with them. Every rank gets them
        all, and must take them all. An adapter is merged into the weights that it changes.
        """

    @abstractmethod
    def named_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """The float32 gradient so far, in the same way. Under LoRA it is that of what trains, by peft's names."""

    @abstractmethod
    def offload(self, *, weights: bool, optimizer: bool) -> None:
        """Moves the weights with any gradient, or the optimizer's state, to host memory, and frees the device's cache.

        Passes and `load` bring the weights back, and `optimizer_step` also its state. What only reads them (`save`,
        `export`, `named_weights`) leaves them where they are.
        """

    @abstractmethod
    def reload(self) -> None:
        """Brings back all that is offloaded."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes the masters of what trains and the optimizer's state, into a folder that all ranks see."""

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Restores what `save` wrote under any layout."""

    @abstractmethod
    def export(self, folder: Path, master: bool = True) -> None:
        """Writes `named_weights(master)` and the configuration as a Hugging Face model folder, from rank 0.

        Under LoRA the masters are merged into the base as its files hold it, and the adapter goes into `adapter/`.
        """
