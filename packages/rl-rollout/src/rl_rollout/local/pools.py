"""The cache's memory as the scheduler sees it: pools of pages and of recurrent states, which share one budget."""

from collections.abc import Sequence

import numpy as np

from rl_rollout.local.seats import Integers, grown

SCRATCH = 0
"""The page or state that nobody holds, to which idle rows write and with which tables are padded."""


class Numbers:
    """Hands out numbers after `SCRATCH`, first those that were given back. All are below `count`."""

    def __init__(self) -> None:
        self.count, self.free = SCRATCH + 1, list[int]()

    def take(self, wanted: int) -> list[int]:
        staying = max(len(self.free) - wanted, 0)
        reused, first = self.free[staying:], self.count
        del self.free[staying:]
        self.count += wanted - len(reused)
        return [*reused, *range(first, self.count)]


class Pool:
    """Units of one size. A holder knows a unit by a number that stays, while its place in the tensors may change.

    Attributes:
        places: For each number, its place, or `SCRATCH` if it has none.
    """

    def __init__(self, unit_bytes: int) -> None:
        self.unit_bytes, self.places, self._places = unit_bytes, np.zeros(1, np.int64), Numbers()

    @property
    def extent(self) -> int:
        """The places that the tensors must have."""
        return self._places.count

    @property
    def used(self) -> int:
        return self._places.count - len(self._places.free)

    def assign(self, numbers: list[int]) -> None:
        if numbers:
            self.places = grown(self.places, max(numbers) + 1)
            self.places[numbers] = self._places.take(len(numbers))

    def release(self, numbers: Sequence[int] | Integers) -> None:
        """Some may have been released before."""
        places = self.places[numbers]
        self._places.free += places[places != SCRATCH].tolist()
        self.places[numbers] = SCRATCH

    def compact(self) -> tuple[Integers, Integers]:
        """Moves the last units into the gaps, so that `extent` is `used`. Returns their old and their new places."""
        used, gaps = self.used, np.array(self._places.free, np.int64)
        moving = np.flatnonzero(self.places >= used)
        old, new = self.places[moving], gaps[gaps < used]
        self.places[moving], self._places.count, self._places.free = new, used, []
        return old, new


class Memory:
    """A page has a place in the pool of each span, until the tokens in it lie behind that span.

    More than `max_bytes` is used only if one row alone needs that.

    Attributes:
        pools: One for each span, and then that of the recurrent states.
        page_bytes: What a page costs while it has all its places.
        state_bytes: What a state costs. It is 0 for a model without recurrent layers, whose states are all `SCRATCH`.
    """

    def __init__(self, unit_bytes: Sequence[int], max_bytes: int) -> None:
        self.pools, self.max_bytes = [Pool(size) for size in unit_bytes], max_bytes
        *self._page_pools, self.states = self.pools
        self.page_bytes, self.state_bytes = sum(unit_bytes[:-1]), unit_bytes[-1]
        self._pages, self._states = Numbers(), Numbers()
        # Moving memory between pools copies the cache. With an eighth to spare, that is seldom needed.
        self._usable = max_bytes if np.count_nonzero(unit_bytes) == 1 else max_bytes * 7 // 8

    @property
    def available(self) -> int:
        """Bytes."""
        return self._usable - sum(pool.used * pool.unit_bytes for pool in self.pools)

    def take(self, wanted: int) -> list[int]:
        pages = self._pages.take(wanted)
        for pool in self._page_pools:
            pool.assign(pages)
        return pages

    def give_back(self, pages: list[int]) -> None:
        self._pages.free += pages
        for pool in self._page_pools:
            pool.release(pages)

    def take_state(self) -> int:
        if not self.state_bytes:
            return SCRATCH
        numbers = self._states.take(1)
        self.states.assign(numbers)
        return numbers[0]

    def give_back_state(self, state: int) -> None:
        if state != SCRATCH:
            self._states.free.append(state)
            self.states.release([state])

    def bytes_of(self, pages: list[int], state: int) -> int:
        held = (int(np.count_nonzero(pool.places[pages])) * pool.unit_bytes for pool in self._page_pools)
        return sum(held) + (state != SCRATCH) * self.state_bytes
