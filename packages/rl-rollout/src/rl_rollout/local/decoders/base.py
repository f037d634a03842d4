"""What the sampler asks of the code that turns waiting rows into samples."""

from typing import Protocol

from rl_rollout.local.rows import Waiting
from rl_rollout.local.seats import Sample, Seats


class Decoder(Protocol):
    seats: Seats

    @property
    def keeps(self) -> bool:
        """Whether it holds something of finished rows that later ones may use."""

    def advance(self, waiting: Waiting) -> tuple[int, list[Sample]]:
        """Lets in the rows that fit, at least one if it has none, and decodes a little.

        Returns the number of steps that ended, and the samples that ended with them.
        """

    def drop(self, seat: int) -> Sample:
        """Gives up a row before its end, and returns what it has."""
