"""Which rewards score which of the data's sources."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Coverage:
    lists: Sequence[Sequence[str]]
    """The `sources` of each reward. An empty one stands for all."""

    def scores(self, reward: int, source: str | None) -> bool:
        return not self.lists[reward] or source in self.lists[reward]

    def of(self, source: str | None) -> list[int]:
        """The rewards that score it."""
        return [reward for reward in range(len(self.lists)) if self.scores(reward, source)]
