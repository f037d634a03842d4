"""What the scheduler asks of the code that runs the model."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor


@dataclass(eq=False)
class Row:
    """A sample being decoded. The scheduler appends to `ids` after each step."""

    prompt: tuple[int, ...]
    """A `prompt_key`, so it has the prompt's media."""
    max_new_tokens: int
    history: tuple[int, ...] = ()
    continues: bool = False
    ids: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        """Its tokens after the prompt, so far."""
        return len(self.history) + len(self.ids)

    @property
    def longest(self) -> int:
        return len(self.history) + self.max_new_tokens


class Decoder(Protocol):
    @property
    def rows(self) -> list[Row]:
        """The samples in progress, in the order of `step`'s logits."""

    @property
    def keeps(self) -> bool:
        """Whether it holds something of finished rows that later ones may use."""

    def admit(self, waiting: Iterable[Row]) -> int:
        """Takes rows from the front while they fit, and returns how many. With no rows, it takes at least one."""

    def step(self) -> Tensor:
        """The logits of each row's next token."""

    def drop(self, finished: set[Row]) -> None:
        """Frees these rows' places. Called after each step, before the next rows are admitted."""
