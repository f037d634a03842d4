"""What every engine offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from rl_controller import Batch
from rl_controller.models import CausalLM


@dataclass(frozen=True)
class TokenOutputs:
    """One float32 number for each response token, in the order of `batch.flat("response_ids")`.

    A token whose `loss_mask` is false is not computed, and holds 0.
    """

    logprobs: Tensor
    entropy: Tensor | None = None


LossFunction = Callable[[TokenOutputs, Batch], tuple[Tensor, Mapping[str, Tensor | float]]]
"""Gives a micro-batch's share of the loss, and of any metrics.

The engine adds the shares up and scales nothing. So divide by counts taken over the whole batch, not over the
micro-batch, and the result is the same however the batch is cut.
"""


class Engine(ABC):
    """Built as `cls(model: ModelConfig, config: EngineConfig, device: Device, trainable=True)`.

    A batch has the ragged columns `prompt_ids` and `response_ids`, and may have `loss_mask`. Its other columns
    reach the loss function untouched.
    """

    max_tokens_per_micro_batch: int
    """The token budget in use, whether it was given or chosen."""

    model: CausalLM | None = None
    """The live model, if it is whole in this process. A sampler that is given it needs no weight sync."""

    @abstractmethod
    def forward(self, batch: Batch, *, temperature: float = 1.0, entropy: bool = False) -> TokenOutputs:
        """Scores the response tokens, without a gradient. The results are on the CPU."""

    @abstractmethod
    def forward_backward(
        self, batch: Batch, loss_function: LossFunction, *, temperature: float = 1.0, entropy: bool = False
    ) -> dict[str, float]:
        """Adds the loss's gradient to the gradient so far. Returns the summed metrics, and `loss`."""

    @abstractmethod
    def optimizer_step(self, lr: float | None = None) -> float:
        """Clips, applies and clears the gradient, and returns its norm before clipping.

        No step is taken when there is no gradient (the norm is 0) or when the norm is not finite.
        """

    @abstractmethod
    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The float32 master weights under their transformers names; a tied weight comes once."""

    @abstractmethod
    def named_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """The float32 gradient so far, under the same names."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes the master weights and the optimizer's state."""

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Restores what `save` wrote."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Writes the master weights and the configuration as a Hugging Face model folder."""
