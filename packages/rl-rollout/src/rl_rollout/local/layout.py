"""What the scheduler hands to the code that runs the model: which tokens attend to which pages.

Every token sees the start of its prompt's pages and the start of its row's own, and is itself the last that it sees.
A window or a chunk hides the first of those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rl_controller.media import shift_of
from rl_controller.models.fast_path import Span
from rl_rollout.local.pages import PAGE, Prompt
from rl_rollout.local.pools import SCRATCH
from rl_rollout.local.seats import Integers


class Readers(NamedTuple):
    """The tokens of a pass, cut into runs of neighbours that read the same pages."""

    counts: Integers
    """The tokens in each run."""
    tables: Integers
    """[runs, width]: the pages of each."""
    seen: Integers
    """[steps, tokens]: how many tokens of those pages each one sees."""
    skipped: Integers
    """[steps, tokens]: how many of those lie behind its span after all."""

    @classmethod
    def of(cls, counts: Integers, tables: Integers, seen: Integers) -> Self:
        return cls(counts, tables, seen, np.zeros_like(seen))


@dataclass(frozen=True)
class Layout:
    """One or more passes over as many tokens. `positions` and `slots` are [steps, tokens]."""

    positions: Integers
    slots: Integers
    """Where each token's keys and values go: its page times `PAGE`, plus its place there."""
    prompt: Readers
    own: Readers

    @classmethod
    def of(cls, segments: Sequence["Segment"]) -> Self:
        """One pass that reads these segments."""
        counts = np.array([len(segment.ids) for segment in segments])
        run = np.repeat(np.arange(len(segments)), counts)
        places = np.concatenate([np.arange(one.start, one.start + len(one.ids)) for one in segments])
        lengths = np.array([segment.prompt.length for segment in segments])[run]
        shifts = np.array([shift_of(segment.prompt.key) for segment in segments])[run]
        is_own = np.array([bool(segment.own_pages) for segment in segments])[run]
        written = _padded([segment.own_pages or segment.prompt.pages for segment in segments])
        prompt_tables = _padded([segment.prompt.pages for segment in segments])
        own_tables = _padded([segment.own_pages for segment in segments])
        return cls(
            positions=(np.where(is_own, lengths, 0) + shifts + places)[None],
            slots=(written[run, places // PAGE] * PAGE + places % PAGE)[None],
            prompt=Readers.of(counts, prompt_tables, np.where(is_own, lengths, places + 1)[None]),
            own=Readers.of(counts, own_tables, np.where(is_own, places + 1, 0)[None]),
        )

    def in_pool(self, places: Integers, span: Span) -> "Layout":
        """The same for the layers of one span, with the pages' places in its pool instead of their numbers."""
        first = np.maximum(span.first(self.prompt.seen + self.own.seen - 1), 0)
        in_prompt = np.minimum(first, self.prompt.seen)
        return Layout(
            positions=self.positions,
            slots=places[self.slots // PAGE] * PAGE + self.slots % PAGE,
            prompt=self.prompt._replace(tables=places[self.prompt.tables], skipped=in_prompt),
            own=self.own._replace(tables=places[self.own.tables], skipped=first - in_prompt),
        )


class Segment(NamedTuple):
    """Known tokens to be read into the cache: into `own_pages` after their prompt, or if none, into the prompt's."""

    ids: Sequence[int] | Integers
    start: int
    """The place of the first in those pages."""
    prompt: Prompt
    state: int
    """The recurrent state that they advance."""
    own_pages: Sequence[int] = ()


@dataclass(frozen=True)
class Burst:
    """Decoding steps for a set of rows, which the device runs with no word from the host."""

    layout: Layout
    seats: Integers
    states: Integers
    """[steps, rows]: the recurrent state that each step advances."""
    inputs: Integers
    """Each row's first input, or -1 where that is the token last drawn in its seat, which the host may not know yet."""
    settings: NDArray[np.float64]
    """[rows, 4]: temperature, top-p, top-k and min-p."""
    draws: NDArray[np.float64]
    """[steps, rows]"""


def _padded(tables: Sequence[Sequence[int]]) -> Integers:
    padded = np.full((len(tables), max(1, *map(len, tables))), SCRATCH)
    for line, table in zip(padded, tables, strict=True):
        line[: len(table)] = table
    return padded
