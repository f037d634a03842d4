"""The page tables of the running rows."""

import numpy as np

from rl_controller.media import shift_of
from rl_controller.models.fast_path import Span, ranges
from rl_rollout.local.layout import Layout, Readers
from rl_rollout.local.pages import PAGE, Prompt, pages_for
from rl_rollout.local.pools import SCRATCH
from rl_rollout.local.seats import Integers, grown


class Tables:
    """Arrays with a line for each seat. A row's own tokens are its prompt's last, its history, and what it has drawn.

    Attributes:
        lengths: How many of those are in the cache, once the steps that were started have ended.
        remaining: How many more steps may be started.
        inputs: The token to read next, or -1 if the device has it.
        states: The row's recurrent state.
    """

    def __init__(self, pools: int) -> None:
        self.prompts: dict[int, Prompt] = {}
        self.lengths, self.remaining, self.inputs, self.states = (np.zeros(0, np.int64) for _ in range(4))
        # For each pool, how many of a row's first pages have been let go.
        self._let_go = np.zeros((0, pools), np.int64)
        self._held, self._offsets, self._prompt_lengths, self._prompt_numbers = (
            np.zeros(0, np.int64) for _ in range(4)
        )
        self._own, self._shared = np.zeros((0, 1), np.int32), np.zeros((0, 1), np.int32)

    def add(self, seat: int, prompt: Prompt, pages: list[int], state: int, own_ids: Integers, remaining: int) -> None:
        """Adds a row whose `pages` hold, or are about to, all of `own_ids` but the last."""
        self._grow(seat + 1, len(pages), len(prompt.pages))
        self.prompts[seat], self.states[seat], self._let_go[seat] = prompt, state, 0
        self.lengths[seat], self.remaining[seat], self.inputs[seat] = len(own_ids) - 1, remaining, own_ids[-1]
        self._held[seat], self._offsets[seat] = len(pages), prompt.length + shift_of(prompt.key)
        self._prompt_lengths[seat], self._prompt_numbers[seat] = prompt.length, prompt.number
        self._own[seat, : len(pages)], self._shared[seat, : len(prompt.pages)] = pages, prompt.pages

    def remove(self, seat: int) -> tuple[Prompt, list[int], int]:
        """Returns the row's prompt, its own pages and its state."""
        pages = self._own[seat, : self._held[seat]].tolist()
        self._own[seat], self._shared[seat], self.remaining[seat] = SCRATCH, SCRATCH, 0
        return self.prompts.pop(seat), pages, int(self.states[seat])

    def slots(self, seat: int, start: int, end: int) -> Integers:
        """Where a row's tokens from `start` to `end` are, counted from its prompt's first."""
        shared = self._prompt_lengths[seat]
        in_prompt, in_own = np.arange(start, min(end, shared)), np.arange(max(start - shared, 0), end - shared)
        pages = np.concatenate([self._shared[seat, in_prompt // PAGE], self._own[seat, in_own // PAGE]])
        slots: Integers = pages * PAGE + np.concatenate([in_prompt, in_own]) % PAGE
        return slots

    def unfinished(self) -> Integers:
        """The seats that have steps to go, with those of a prompt side by side."""
        seats = np.flatnonzero(self.remaining)
        return seats[np.argsort(self._prompt_numbers[seats], kind="stable")]

    def missing(self, seats: Integers, steps: int) -> Integers:
        """How many more pages each of these rows needs for this many steps."""
        lengths = self.lengths[seats] + np.minimum(self.remaining[seats], steps)
        missing: Integers = np.maximum(pages_for(lengths) - self._held[seats], 0)
        return missing

    def extend(self, seats: Integers, counts: Integers, pages: list[int]) -> None:
        """Deals out `pages`, so many to each row."""
        if pages:
            self._grow(0, int((self._held[seats] + counts).max()), 0)
            columns = ranges(self._held[seats], counts)
            self._own[np.repeat(seats, counts), columns] = pages
            self._held[seats] += counts

    def newly_behind(self, seats: Integers, lengths: Integers, pool: int, span: Span) -> Integers:
        """These rows' own pages that no token after the first `lengths` sees. Each is returned once for a pool."""
        prompt_lengths, before = self._prompt_lengths[seats], self._let_go[seats, pool]
        counts = np.maximum((span.first(prompt_lengths + lengths) - prompt_lengths) // PAGE - before, 0)
        self._let_go[seats, pool] += counts
        return self._own[np.repeat(seats, counts), ranges(before, counts)]

    def advance(self, seats: Integers, steps: Integers) -> Layout:
        """Moves each row on by its number of steps, and returns their layout. A row with fewer idles in the last."""
        step = np.arange(steps.max())[:, None]
        active = step < steps
        places = np.where(active, self.lengths[seats] + step, 0)
        _, firsts, counts = np.unique(self._prompt_numbers[seats], return_index=True, return_counts=True)
        prompt_lengths = self._prompt_lengths[seats]
        prompt_tables = self._shared[seats[firsts], : max(pages_for(prompt_lengths.max()), 1)]
        own_tables = self._own[seats, : pages_for(places.max() + 1)]
        self.lengths[seats] += steps
        self.remaining[seats] -= steps
        self.inputs[seats] = -1
        return Layout(
            positions=self._offsets[seats] + places,
            slots=np.where(active, self._own[seats, places // PAGE] * PAGE + places % PAGE, SCRATCH * PAGE),
            prompt=Readers.of(counts, prompt_tables, np.where(active, prompt_lengths, 0)),
            own=Readers.of(np.ones_like(seats), own_tables, np.where(active, places + 1, 0)),
        )

    def _grow(self, seats: int, own_pages: int, prompt_pages: int) -> None:
        if seats > len(self.lengths):
            self.lengths, self.remaining = grown(self.lengths, seats), grown(self.remaining, seats)
            self.inputs, self._held = grown(self.inputs, seats), grown(self._held, seats)
            self._offsets, self._prompt_lengths = grown(self._offsets, seats), grown(self._prompt_lengths, seats)
            self._prompt_numbers, self.states = grown(self._prompt_numbers, seats), grown(self.states, seats)
            self._let_go = grown(self._let_go, seats)
        self._own, self._shared = grown(self._own, seats, own_pages), grown(self._shared, seats, prompt_pages)
