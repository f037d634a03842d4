"""A request as the local sampler holds it, and the queue in which it waits."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from rl_rollout.base import SamplingParams

Ids = tuple[int, ...]


@dataclass(eq=False)
class Row:
    """One sample, from its request to its result."""

    prompt: Ids
    """A `prompt_key`, so it has the prompt's media."""
    history: Ids
    params: SamplingParams
    limit: int
    """The most tokens that it may draw, which the model's context also bounds."""
    seed: int = 0
    continues: bool = False
    resumed: Ids = ()
    """The start of this same sample, drawn before an abort. A stop string may start there."""
    routes_from: int | None = None
    """The first place, in the prompt and what follows it, whose routes are wanted. None: none are."""


class Waiting:
    """Rows in the order of their prompts' arrival, so that a group enters together, however its requests came."""

    def __init__(self) -> None:
        self._groups: dict[Ids, deque[Row]] = {}

    def __contains__(self, prompt: Ids) -> bool:
        return prompt in self._groups

    def __iter__(self) -> Iterator[Row]:
        for group in self._groups.values():
            yield from group

    def first(self) -> Row | None:
        return next(iter(self), None)

    def add(self, row: Row) -> None:
        self._groups.setdefault(row.prompt, deque()).append(row)

    def remove(self, row: Row) -> None:
        group = self._groups[row.prompt]
        group.remove(row)
        if not group:
            del self._groups[row.prompt]
