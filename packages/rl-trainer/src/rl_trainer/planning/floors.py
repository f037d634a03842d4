"""The least time that a step's sampling and update can take, from a device's multiply rate and bandwidth."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rl_controller.models import ModelInfo
    from rl_trainer.planning.rates import Rates


@dataclass(frozen=True)
class StepSize:
    prompts: int
    samples: int
    """Of each prompt."""
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Floors:
    """The least time for a step with all weights trained. A group's prompt counts once."""

    model: ModelInfo
    load: StepSize
    value_bytes: int
    """The size of a weight, and of a number in the cache."""

    def token_seconds(self, rates: Rates) -> float:
        """One more token for every sample, half way through the responses.

        The products go at the multiply rate, or their weights at the bandwidth. Then each cached token is read once.
        """
        model, load, rows = self.model, self.load, self.load.prompts * self.load.samples
        multiplied = rows * (self._active_weights + self._head_weights)
        read = min(rows * self._active_weights, self._layer_weights) + self._head_weights
        products = max(2 * multiplied / rates.operations, self.value_bytes * read / rates.bytes)
        prompt, response = (
            model.cache_bytes(tokens, self.value_bytes, spans=True)
            for tokens in (load.prompt_tokens, load.new_tokens // 2)
        )
        return products + (load.prompts * prompt + rows * response) / rates.bytes

    def sampling_seconds(self, rates: Rates) -> float:
        return self._prompt_operations / rates.operations + self.load.new_tokens * self.token_seconds(rates)

    def forward_seconds(self, rates: Rates) -> float:
        load = self.load
        each = 2 * self._head_weights + self._token_operations(load.prompt_tokens + load.new_tokens / 2)
        return (self._prompt_operations + load.prompts * load.samples * load.new_tokens * each) / rates.operations

    def update_seconds(self, rates: Rates) -> float:
        """A forward pass, and a backward pass of twice its operations."""
        return 3 * self.forward_seconds(rates)

    @property
    def _prompt_operations(self) -> float:
        return self.load.prompts * self.load.prompt_tokens * self._token_operations(self.load.prompt_tokens / 2)

    def _token_operations(self, before: float) -> float:
        attended = sum(min(before, layer.span.size or before) for layer in self.model.attention)
        return 2 * self._active_weights + 4 * self.model.query_size * attended

    @property
    def _layer_weights(self) -> int:
        return self.model.parameters - self.model.outer_parameters

    @property
    def _active_weights(self) -> int:
        return min(self.model.layers * self.model.active_layer_parameters, self._layer_weights)

    @property
    def _head_weights(self) -> int:
        return self.model.vocab_size * self.model.hidden_size
