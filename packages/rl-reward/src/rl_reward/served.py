"""What a reward loop needs of whatever serves its models."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol


class Served(Protocol):
    """One reward model's replicas. What they raise is a failure of the run."""

    @property
    def shared(self) -> bool:
        """Whether they take turns on devices that other roles use."""

    async def classify(self, ids: list[int]) -> list[float]:
        """The raw logits."""

    async def generate(self, ids: list[int], max_new_tokens: int) -> list[int]:
        """The greedy continuation, with its stop id."""

    def turn(self) -> AbstractAsyncContextManager[Any]:
        """Shared replicas are used only inside. Concurrent `score` calls may ask for a turn at the same time."""


type Replicas = Callable[[int], Served]
"""Gives what serves the entry of `reward.models` with this index."""
